"""Whole runs, on one shared Ray cluster."""

import json
import shutil
import urllib.request
import uuid

import pyarrow.parquet as pq
import pytest
import ray
from prometheus_client.parser import text_string_to_metric_families

import verbatim
from actors.engines import EngineSettings
from actors.rollout.actor import RolloutActor
from common.config.loading import load_config
from common.errors import FingerprintError, GapError, InputError, RunError
from common.hardware import Hardware
from common.messages import Bucket
from common.store import RunStore
from tests.conftest import make_project
from verbatim.inputs import read_inputs
from verbatim.monitoring.prometheus import Exporter
from verbatim.runtime.placement import bundles
from verbatim.runtime.rollouts import Rollouts

pytestmark = pytest.mark.usefixtures("ray_cluster")

SETTINGS = [
    "train.steps=16",
    "run.checkpoint_every=13",
    "rewards=[{function: 'rewards.py:low_ids', weight: 2}, rewards.py:as_in_trl]",
]


@pytest.fixture(scope="module")
def finished(ray_cluster, tmp_path_factory, model_folder):
    """A config, and the result of its run."""
    config = make_project(tmp_path_factory.mktemp("finished"), model_folder())
    return config, verbatim.train(config, SETTINGS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_learned(result):
    before, after = (evaluation["eval_rewards/low_ids/mean"] for evaluation in result.evaluations)
    assert after > before + 0.15
    assert max(step["sampling/sampling_logp_difference/max"] or 0 for step in result.metrics) < 1e-3


def test_reward_rises(finished):
    _, result = finished
    assert_learned(result)
    assert [step["step"] for step in result.metrics] == list(range(1, 17))
    assert [step["step"] for step in result.metrics if "sampling/probe_logp_difference/max" in step] == [1, 10]


def test_the_archive_holds_what_was_trained_and_what_rewards_saw(finished):
    _, result = finished
    tokenizer = verbatim.load_tokenizer(result.dir)
    rows = pq.read_table(result.dir / "trajectories").to_pylist()
    assert len(rows) == 16 * 3 * 8
    drifted = 0
    for row in rows:
        start = row["loss_mask"].index(1)
        prompt, sampled = row["token_ids"][:start], row["token_ids"][start:]
        seen = json.loads(row["extras"])["seen"]
        assert seen["prompt"] == [{"role": "user", "content": f"hello train {row['prompt_id']}"}]
        assert prompt == tokenizer.apply_chat_template(seen["prompt"], add_generation_prompt=True)["input_ids"]
        shown = sampled[:-1] if row["finish_reason"] == "stop" else sampled
        assert seen["completion"] == [{"role": "assistant", "content": tokenizer.decode(shown)}]
        assert row["policy_versions"][start:] == [row["step"] - 1] * len(sampled)
        assert row["reward"] == 2 * row["rewards/low_ids"] == 2 * sum(t < 128 for t in sampled) / len(sampled)
        drifted += tokenizer.encode(tokenizer.decode(sampled)) != sampled
    assert drifted > 10
    last = result.metrics[-1]
    assert last["num_tokens"] == sum(len(row["token_ids"]) for row in rows)
    assert last["reward"] == pytest.approx(sum(row["reward"] for row in rows[-24:]) / 24)
    assert last["global_step"] == 15


def test_a_crashed_run_resumes_to_the_same_weights(finished, tmp_path, capsys):
    config, unbroken = finished
    run = shutil.copytree(unbroken.dir, tmp_path / "run")
    RunStore(run).checkpoint(16).rename(run / "checkpoints" / ".step-000016.partial")
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-20])
    resumed = verbatim.train(config, [*SETTINGS, f"run.dir={run}"])
    assert "resumed after step 13" in capsys.readouterr().out
    for key in ("step", "reward", "loss", "num_tokens"):
        assert [step[key] for step in resumed.metrics] == [step[key] for step in unbroken.metrics]
    assert resumed.evaluations == unbroken.evaluations
    assert RunStore(run).archive_steps() == list(range(1, 17))
    adapter = "adapter_model.safetensors"
    assert (resumed.checkpoint / adapter).read_bytes() == (unbroken.checkpoint / adapter).read_bytes()


def test_a_failed_last_evaluation_loses_no_training(project, monkeypatch):
    evaluate = Rollouts.evaluate

    def fail_after_training(rollouts, tasks):
        if tasks[0].id.step:
            raise RunError("no answer")
        return evaluate(rollouts, tasks)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="no answer"):
        patch.setattr(Rollouts, "evaluate", fail_after_training)
        verbatim.train(project, ["train.steps=1"])
    saved = contents(RunStore(project.parent / "run").checkpoint(1))
    result = verbatim.train(project, ["train.steps=1"])
    assert [evaluation["step"] for evaluation in result.evaluations] == [0, 1]
    assert contents(result.checkpoint) == saved != {}


def test_another_run_is_never_overwritten(finished):
    config, result = finished
    before = contents(result.dir)
    assert verbatim.train(config, [*SETTINGS, "model.lora.alpha=16"]) == result  # the default, spelt out
    assert verbatim.train(result.dir / "config.yaml") == result
    with pytest.raises(InputError, match=r"train\.lr: was 0\.02, is now 0\.5"):
        verbatim.train(config, [*SETTINGS, "train.lr=0.5"])
    with pytest.raises(InputError, match=r"data\.train: was"):
        verbatim.train(config, [*SETTINGS, "data.train=eval.jsonl"])
    with pytest.raises(InputError, match="not a run's"):
        verbatim.train(config, [f"run.dir={config.parent}"])
    with RunStore(result.dir).locked(), pytest.raises(InputError, match="another process"):
        verbatim.train(config, SETTINGS)
    assert contents(result.dir) == before


def test_the_endpoint_serves_a_steps_metrics(finished):
    step = finished[1].metrics[0] | {"sampling/sampling_logp_difference/max": None}
    with Exporter(load_config(finished[0], [*SETTINGS, "metrics.port=0"])) as exporter:
        exporter.publish(step)
        with urllib.request.urlopen(exporter.url) as response:
            families = text_string_to_metric_families(response.read().decode())
    served = {sample.name: sample.value for family in families for sample in family.samples}
    assert served["verbatim_reward_mean"] == step["reward"]
    assert served["verbatim_reward_variance_within_groups"] == step["reward_variance_within_groups"] > 0
    assert served["verbatim_frac_reward_zero_std"] == step["frac_reward_zero_std"]
    assert served["verbatim_logprob_gap_mean"] == step["sampling/sampling_logp_difference/mean"]
    assert served["verbatim_sampled_tokens_per_second"] > 0
    assert "verbatim_logprob_gap_max" not in served


def test_a_lost_weight_update_stops_the_run(project, monkeypatch):
    def mislabel(rollouts):  # the engines get the first weights for ever, under each new version number
        weights = ray.get(rollouts.supervisor.ranks["the learner"].next_bucket.remote()[1])
        first = rollouts.__dict__.setdefault("first", weights)
        update = Bucket(weights.version, weights.fingerprint, first.pieces)
        ray.get([actor.receive.remote(update) for actor in rollouts.supervisor.rollouts.values()])

    monkeypatch.setattr(Rollouts, "load_weights", mislabel)
    with pytest.raises(GapError, match="step 3"):
        verbatim.train(project, ["model.lora=null", "rollout.actors=2", "data.eval=null"])
    assert RunStore(project.parent / "run").archive_steps() == [1, 2]
    assert RunStore(project.parent / "run").checkpoint_steps() == [2]


def test_weights_with_another_fingerprint_are_refused(project, frozen):
    inputs = read_inputs(config := load_config(project), project.parent, "train")
    rollout, engine = (
        RolloutActor.remote(Hardware(), 1, uuid.uuid4().hex),
        EngineSettings.of(config.model, config.rollout, frozen, 64),
    )
    ray.get(rollout.start.remote(inputs.tasks, engine, inputs.models["student"], None, None, frozen))
    with pytest.raises(FingerprintError, match="version 1 of the weights"):
        ray.get(rollout.receive.remote(Bucket(1, "0" * 64, [])))
    ray.get(rollout.close.remote())


def test_a_reward_that_always_fails_is_shown_and_stops_the_run(project, capsys):
    with pytest.raises(RunError, match="5 steps in a row trained nothing: no completion got a reward"):
        verbatim.train(project, ["rewards=[rewards.py:broken]", "train.steps=50", "data.eval=null"])
    shown = capsys.readouterr().out
    assert "reward broken left 24 completion(s) unscored: KeyError" in shown
    assert "\x1b[31mred" not in shown
    step = json.loads((project.parent / "run" / "metrics.jsonl").read_text().splitlines()[0])
    assert (step["reward"], step["rewards/broken/errors"], step["frac_reward_zero_std"]) == (None, 24, 0)


def test_a_run_without_signal_fails_and_long_prompts_are_counted(project, capsys):
    with (project.parent / "train.jsonl").open("a") as file:
        file.write(json.dumps({"prompt": "x" * 600}))
    for _ in range(2):  # running it again must not turn failure into success
        with pytest.raises(RunError, match="learned nothing in 2 step"):
            verbatim.train(project, ["rewards=[rewards.py:constant]", "train.steps=2"])
    assert "skipped 1 of 7 prompts as over the limit of 504 tokens" in capsys.readouterr().out
    steps = RunStore(project.parent / "run").metrics()
    assert [(step["trained_tokens"], "sampling/probe_logp_difference/max" in step) for step in steps] == [(0, True)] * 2


def test_resources_that_cannot_be_met_fail_after_the_deadline(project):
    with pytest.raises(RunError, match=r"(?s)within 1 s.*learner rank\(s\) needs 4096 CPU.*node 127.0.0.1 has"):
        verbatim.train(project, ["resources.learner.cpus=4096", "resources.timeout_s=1"])


@pytest.mark.parametrize(("gpus", "share"), [(0, None), (1, 0.33), (2, 0.5), (3, 1), (8, 1)])
def test_actors_share_gpus_only_when_there_are_too_few(project, gpus, share):
    learners, rollouts, _ = bundles(load_config(project, ["rollout.actors=2"]), "train", cpus=2, gpus=gpus)
    assert [(bundle["CPU"], bundle.get("GPU")) for bundle in learners + rollouts] == [(0.66, share)] * 3
