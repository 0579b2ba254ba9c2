"""Rollouts that run ahead of the learner, refills, and the choice of actor."""

import json
from collections import Counter
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import verbatim
from common.config.loading import load_config
from common.groups import GroupId, prompt_index
from common.hardware import Hardware
from tests.hooks import kill_rollouts
from tests.tiny import write_rows
from verbatim.runtime.dispatch import Dispatcher
from verbatim.runtime.learner import Learner
from verbatim.runtime.placement import Slot, Slots
from verbatim.runtime.prompts import Prompts
from verbatim.runtime.rollouts import Rollouts

pytestmark = pytest.mark.usefixtures("ray_cluster")


def archive(result):
    return pq.read_table(result.dir / "trajectories").to_pylist()


@pytest.mark.cluster
def test_reward_rises_within_the_bound_on_staleness(project):
    result = verbatim.train(project, ["train.steps=20", "train.max_staleness=2", "train.lr=1e-2"])
    before, after = (evaluation["eval_reward"] for evaluation in result.evaluations)
    assert after > before + 0.1
    rows = archive(result)
    assert Counter(row["group_id"] for row in rows) == {f"{s}-{slot}-0": 8 for s in range(1, 21) for slot in range(3)}
    lags = Counter(row["step"] - 1 - version for row in rows for version in row["policy_versions"] if version >= 0)
    assert {0, 2} <= lags.keys() <= {0, 1, 2}
    assert max(step["staleness/max"] for step in result.metrics) == 2
    assert result.metrics[9]["sampling/probe_logp_difference/max"] < 1e-3
    for step in result.metrics:
        parts = [step[f"time/{name}"] for name in ("waiting", "forward_backward", "optimizer", "weight_update")]
        assert 0 < sum(parts) < step["step_time"]
        assert min(step["time/generation"], step["time/rewards"]) > 0


def test_a_slow_group_is_waited_for_while_later_steps_are_sampled(project):
    """The first group cannot end before one of step 3 has been played, and it still trains in step 1."""
    flag = str(project.with_name("flag"))
    orders = [f"await {flag}", *["say x"] * 6, f"touch {flag}", "say x"]
    write_rows(project.with_name("train.jsonl"), [{"prompt": "hi", "limit": 128, "order": order} for order in orders])
    settings = ["environment=world.py:Obedient", "data.eval=null", "data.shuffle=false", "train.steps=3"]
    result = verbatim.train(project, [*settings, "train.max_staleness=2", "rollout.group_size=2"])
    assert [(row["step"], row["prompt_id"]) for row in archive(result)[::2]] == [(1 + n // 3, n) for n in range(9)]
    assert result.metrics[0]["frac_unscored"] == 0


@pytest.mark.cluster
def test_flat_groups_are_refilled_up_to_the_bound(project):
    """A limit of 0 gives every sample the reward 0."""
    limits = [0, 128, 0, 0, 128, 0, 0, 0]
    write_rows(project.with_name("train.jsonl"), [{"prompt": "hi", "limit": limit} for limit in limits])
    settings = ["data.eval=null", "train.max_refills=2", "train.steps=6"]
    result = verbatim.train(project, settings)

    def last_drawn(step, slot):
        drawn = [
            (group, prompt_index(group, 3 * (step - 1) + slot, 8, 0, True))
            for group in (GroupId(step, slot, n) for n in range(3))
        ]
        return next(((group, row) for group, row in drawn if limits[row]), drawn[-1])

    expected = [last_drawn(step, slot) for step in range(1, 7) for slot in range(3)]
    assert [(GroupId.parse(row["group_id"]), row["prompt_id"]) for row in archive(result)[::8]] == expected
    assert {(group.refill, bool(limits[row])) for group, row in expected} >= {(0, True), (1, True), (2, False)}
    assert sum(step["refilled_groups"] for step in result.metrics) == sum(group.refill for group, _ in expected)


@pytest.mark.cluster
def test_an_actor_that_is_held_up_gets_no_more_work(project):
    """The first group's reward waits for the last group, which must therefore not queue behind it."""
    flag = str(project.with_name("flag"))
    orders = [f"await {flag}", *["say x"] * 10, f"touch {flag}"]
    write_rows(project.with_name("train.jsonl"), [{"prompt": "hi", "order": order} for order in orders])
    settings = ["rewards=[rewards.py:ordered]", "data.eval=null", "data.shuffle=false", "train.steps=1"]
    result = verbatim.train(
        project, [*settings, "train.groups_per_step=12", "rollout.actors=2", "rollout.max_sequences=8"]
    )
    workers = [json.loads(row["extras"])["process"] for row in archive(result)[::8]]
    assert workers.count(workers[0]) == 2
    assert result.metrics[0]["frac_unscored"] == 0


@pytest.mark.cluster
def test_a_streaming_learner_trains_while_an_episode_waits_and_gets_the_same_gradient(project, monkeypatch):
    """The first group cannot end before the learner has been through another. Then its actor is lost."""
    flag, accumulate, early = project.with_name("flag"), Learner.accumulate, []
    orders = [f"await {flag}", "say x", "say y"]
    write_rows(project.with_name("train.jsonl"), [{"prompt": "hi", "limit": 128, "order": order} for order in orders])

    def release_the_first(learner, slots):
        accumulate(learner, slots)
        early.extend(slots)
        if len(early) == 2:
            kill_rollouts(learner.supervisor)
            flag.touch()

    monkeypatch.setattr(Learner, "accumulate", release_the_first)
    settings = ["environment=world.py:Obedient", "data.eval=null", "data.shuffle=false", "train.steps=1"]
    [streamed] = verbatim.train(project, [*settings, "train.streaming=true"]).metrics
    [whole] = verbatim.train(project, [*settings, f"run.dir={project.with_name('whole')}"]).metrics
    assert sorted(early) == [1, 2]
    for name in ("reward", "loss", "grad_norm", "trained_tokens", "entropy"):
        assert streamed[name] == pytest.approx(whole[name], rel=1e-4, abs=1e-6)
    assert 0 < whole["prefilled_tokens"] < 30
    assert whole["computed_tokens"] < whole["sampled_tokens"] + whole["prefilled_tokens"]


@pytest.mark.parametrize(
    ("gpus", "engine", "settings", "streams"),
    [
        (1, "vllm", [], True),
        (1, "torch", [], False),  # it repeats bit for bit
        (1, "torch", ["rollout.actors=2"], True),
        (1, "torch", ["tools=[world.py:add]"], True),
        (0.5, "vllm", [], False),
        (0, "torch", ["rollout.actors=2"], False),
        (1, "vllm", ["train.scale_rewards=batch"], False),
        (1, "vllm", ["train.streaming=false"], False),
    ],
)
def test_streaming_is_chosen_for_a_learner_with_its_own_gpu(project, gpus, engine, settings, streams):
    config = load_config(project, settings)
    slots = Slots([Slot({}, Hardware(gpu_share=gpus))], [], [], id)
    supervisor = SimpleNamespace(slots=slots, dispatcher=Dispatcher(config.rollout, config.train, False, {}))
    (rollouts := Rollouts(supervisor, Prompts(config, [], []), None, None)).choose_streaming(engine)
    assert rollouts.streams is streams
