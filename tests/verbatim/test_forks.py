"""Forks. Those that train nothing are of the released runs, and need no Ray."""

import shutil

import pytest
import torch

import verbatim
from common import files
from common.config.loading import load_config
from common.errors import InputError, RunError
from common.store import RunStore
from tests.conftest import make_project
from tests.test_released import (  # noqa: F401  # `home` is a fixture
    COMMANDS,
    MEASURED,
    RELEASED,
    assert_same_figures,
    home,
    moved_base,
    weights,
)
from verbatim import identity
from verbatim.inputs import read_inputs
from verbatim.monitoring.held_out import comparable

SETTINGS = ["train.kl_coef=0.5", "model.tags=['<answer>']"]
OWN = *MEASURED, "prefilled_tokens"  # a new engine has an empty cache


@pytest.fixture(scope="module")
def parent(ray_cluster, tmp_path_factory, model_folder):
    config = make_project(tmp_path_factory.mktemp("parent"), model_folder())
    return config, verbatim.train(config, SETTINGS)


def figures(records):
    return [{name: value for name, value in record.items() if not name.startswith(OWN)} for record in records]


@pytest.mark.cluster
def test_with_no_change_it_repeats_its_parent_even_once_that_is_gone(parent, tmp_path, capsys):
    config, first = parent
    copy = shutil.copytree(first.dir, tmp_path / "a")
    settings = [*SETTINGS, f"run.fork={RunStore(copy).checkpoint(2)}", f"run.dir={tmp_path / 'b'}"]
    assert len(verbatim.train(config, [*settings, "train.steps=3"]).metrics) == 3
    assert f"forked    from {copy} after step 2, with the same settings" in capsys.readouterr().out
    shutil.rmtree(copy)
    fork = verbatim.train(config, settings)
    assert fork.metrics[:2] == first.metrics[:2]
    assert first.metrics[3]["kl"] > 0
    third = {name: value for name, value in fork.metrics[2].items() if not name.startswith("eval_")}
    assert figures([third, fork.metrics[3]]) == figures(first.metrics[2:])
    assert [fork.evaluations[index] for index in (0, 2)] == first.evaluations
    assert torch.equal(weights(fork.dir, 4), weights(first.dir, 4))


@pytest.mark.cluster
def test_with_another_rate_it_takes_the_same_samples_elsewhere(parent, tmp_path, capsys):
    config, first = parent
    settings = [f"run.fork={RunStore(first.dir).checkpoint(2)}", f"run.dir={tmp_path}", "train.lr=1e-3"]
    fork = verbatim.train(config, [*SETTINGS, *settings])
    assert "changed   train.lr: was 0.02, is now 0.001\n" in capsys.readouterr().out
    assert [step["learning_rate"] for step in fork.metrics] == [0.02, 0.02, 0.001, 0.001]
    assert all(fork.metrics[2][name] == first.metrics[2][name] for name in ("reward", "kl", "grad_norm"))
    before = weights(first.dir, 2)
    assert 0 < (weights(fork.dir, 4) - before).norm() < 0.1 * (weights(first.dir, 4) - before).norm()


@pytest.fixture
def released(home):  # noqa: F811
    return home


def arguments(folder, run, *overrides):
    fork = [f"run.fork={RunStore(folder / run).checkpoint(2)}", f"run.dir={folder / 'fork'}"]
    return folder / run / "config.yaml", [*moved_base(folder, run), *fork, *overrides]


def claim(folder, run, *overrides, kind=None):
    """Makes the fork, and returns the step that it would go on after, with what it would print."""
    path, overrides = arguments(folder, run, *overrides)
    inputs = read_inputs(load_config(path, overrides, kind := kind or COMMANDS[run]), path.parent, kind)
    with identity.claimed(inputs) as step:
        return step, "\n".join(identity.describe_fork(inputs.config))


@pytest.mark.parametrize("run", ["grpo", pytest.param("distill", marks=pytest.mark.cluster)])
@pytest.mark.cluster
def test_a_released_run_s_fork_takes_the_release_s_own_step(released, run, ray_cluster):
    """GRPO's inherited tags keep the rate that they had in that release, though the default is now another."""
    claim(released, run)
    config = shutil.copy(released / run / "config.yaml", released)
    overrides = arguments(released, run)[1]
    for gone in (run, "sft"):  # the fork has its own copy of the earlier stage too
        shutil.rmtree(released / gone)
    result = getattr(verbatim, COMMANDS[run])(config, overrides)
    *kept, last = RunStore(RELEASED / run).metrics()
    assert result.metrics[:-1] == kept
    assert_same_figures(result.metrics[-1], last)
    before, expected = weights(RELEASED / run, 2), weights(RELEASED / run, 3)
    assert (weights(result.dir, 3) - expected).norm() < 0.01 * (expected - before).norm()


@pytest.mark.parametrize(
    ("run", "overrides", "message"),
    [
        ("sft", ["model.lora.rank=4"], r"cannot change these settings\.\n  model\.lora\.rank: was 2, is now 4"),
        ("sft", ["model.lora=null"], r"\n  model\.lora: was set, is now None"),
        ("grpo", ["model.tags=['<new>']"], r"\n  model\.tags: was \[\], is now \['<new>'\]"),
        ("grpo", ["model.template_options={think: false}"], r"\n  model\.template_options\.think: was not set"),
        ("grpo", ["model.name={home}/base"], r"\n  model\.name: was 'adapter (.|\n)*add model\.name=.*/grpo/start"),
        ("distill", ["teacher.name={home}/base"], r"\n  teacher\.name: was"),
        ("distill", ["train.kl_coef=0.1"], "no reference for a KL term"),
        ("grpo", ["run.fork={home}/grpo/checkpoints/step-000001"], "the run has step-000002, step-000003"),
        ("grpo", ["run.fork={home}/grpo/start"], "is not a run, or a checkpoint"),
        ("grpo", ["run.fork={home}/nothing"], "is not a run, or a checkpoint"),
        ("grpo", ["run.dir={home}/grpo"], "Choose a new run.dir for the fork"),
    ],
)
def test_what_cannot_be_forked_is_refused_by_name_and_nothing_is_made(released, run, overrides, message):
    with pytest.raises(InputError, match=message):
        claim(released, run, *(override.replace("{home}", str(released)) for override in overrides))
    assert not (released / "fork").exists()


def test_the_kind_of_run_cannot_change(released):
    with pytest.raises(InputError, match="command: was 'sft', is now 'train'"):
        claim(released, "sft", "rewards=[f1]", "data.columns={answer: prompt}", kind="train")


def test_a_run_stands_for_its_last_checkpoint_and_the_fork_stays_where_it_began(released):
    assert claim(released, "sft", f"run.fork={released / 'sft'}")[0] == 3
    (store := RunStore(released / "sft")).checkpoint(3).rename(store.checkpoint(4))
    assert claim(released, "sft", f"run.fork={released / 'sft'}")[0] == 3
    with pytest.raises(InputError, match=r"was not forked from .*step-000002"):
        claim(released, "sft")


def test_a_parent_s_start_stands_in_for_its_earlier_stage(released):
    shutil.rmtree(released / "sft")
    assert claim(released, "grpo", f"model.name={released / 'grpo/start'}")[1].endswith("with the same settings")


def test_its_settings_may_be_mended_until_it_has_trained(released):
    claim(released, "sft", "train.lr=5")
    step, printed = claim(released, "sft", "train.lr=0.5", "run.seed=1")
    assert step == 2
    assert "is now 0.5\nchanged   run.seed: was 0, is now 1\ndata      with another run.seed, the prompts" in printed
    shutil.copytree(released / "sft/trajectories", released / "fork/trajectories")
    with pytest.raises(InputError, match=r"other settings\.\n  train\.lr: was 0\.5, is now 5"):
        claim(released, "sft", "train.lr=5", "run.seed=1")


@pytest.mark.parametrize("failing", ["start", "step-000002"])
def test_one_that_was_cut_short_is_absent_and_is_made_again(released, monkeypatch, failing):
    write, store = files.write_atomically, RunStore(released / "fork")

    def fill_the_disk(path, data):
        if path.match(f".{failing}.partial/manifest.json"):
            raise OSError(28, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", fill_the_disk)
        with pytest.raises(RunError, match=r"cannot copy .*No space left"):
            claim(released, "grpo")
    assert (store.saved_step, store.has_begun, store.origin()) == (0, False, None)
    assert claim(released, "distill")[0] == 2
    assert (store.metrics(), store.start.exists()) == (RunStore(released / "distill").metrics()[:2], False)


def test_a_damaged_checkpoint_is_not_forked(released):
    (RunStore(released / "sft").checkpoint(2) / "optimizer.state").write_bytes(b"")
    with pytest.raises(InputError, match=r"sft/checkpoints/step-000002/optimizer\.state is damaged"):
        claim(released, "sft")
    assert not RunStore(released / "fork").saved_step


def test_remembered_difficulty_is_carried_and_holds_the_fork_to_its_rows(released):
    for step in (1, 2, 3):
        RunStore(released / "grpo").record_difficulty({"step": step})
    claim(released, "grpo", "train.remember_difficulty=true")
    assert RunStore(released / "fork").difficulty() == [{"step": 1}, {"step": 2}]
    with pytest.raises(InputError, match=r"\n  data\.train: was"):
        claim(released, "grpo", "train.remember_difficulty=true", f"data.train={released / 'answers.jsonl'}")


@pytest.mark.parametrize(("change", "steps"), [("train.lr=1", [0, 3]), ("rollout.stop=[x]", [3])])
def test_the_parent_s_evaluations_are_compared_only_if_they_scored_alike(released, change, steps):
    claim(released, "grpo", change)
    records = [*RunStore(released / "fork").evaluations(), {"step": 3, "rows": 4, "basis": "its own"}]
    assert [record["step"] for record in comparable(records)] == steps
