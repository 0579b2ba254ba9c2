"""In bf16, a gap on few tokens has the engines probed at length before it is believed."""

import pytest

import verbatim
from common.errors import GapError
from common.store import RunStore
from tests.hooks import after, in_each, kill_rollouts
from tests.learner.test_guard import tokens_judged
from verbatim.runtime.weight_transfer import WeightTransfer

pytestmark = pytest.mark.usefixtures("ray_cluster")

BF16 = ["model.dtype=bfloat16", "data.eval=null", "data.chat=false", "guard.probe_every=1"]


def add_noise(supervisor, to_conclusive_probes=False):
    """The engines misreport their logprobs in a step's groups and in brief probes, as rounding may."""

    def patch(actor):
        play = actor._runners[""].play

        async def noisy(task, rollout):
            recorders, results = await play(task, rollout)
            if to_conclusive_probes or len(task.seeds) == 8 or not task.id.slot:
                for recorder in recorders:
                    recorder.turns[0].columns["logprobs"][:] -= 0.15
            return recorders, results

        object.__setattr__(actor._runners[""], "play", noisy)

    in_each(supervisor.rollouts, patch)


@pytest.mark.cluster
def test_noise_on_few_tokens_does_not_stop_several_ranks_that_run_behind(project, monkeypatch, capsys):
    after(monkeypatch, "load_weights", {1: add_noise})
    result = verbatim.train(project, [*BF16, "train.steps=2", "train.ranks=2", "train.max_staleness=1"])
    first = result.metrics[0]
    assert first["sampling/sampling_logp_difference/mean"] > first["sampling/logp_difference_limit"] == 0.1
    assert first["grad_norm"] > 0
    assert max(step["sampling/probe_logp_difference/mean"] for step in result.metrics) < 0.05
    assert "the engines are probed before it is applied" in capsys.readouterr().out


@pytest.mark.cluster
def test_a_suspect_step_is_applied_only_if_its_engine_passes_the_second_probe(project, monkeypatch):
    """Answers are one token long. Step 1 is noisy, step 2's engine dies too, and at step 4 its successor is wrong."""
    after(monkeypatch, "load_weights", {1: add_noise})
    after(monkeypatch, "train", {2: kill_rollouts})
    after(monkeypatch, "probe", {4: lambda supervisor: add_noise(supervisor, to_conclusive_probes=True)})
    with pytest.raises(GapError, match="the probe of rollout actor 0 after step 3") as caught:
        verbatim.train(project, [*BF16, "rollout.max_tokens=1", "run.checkpoint_every=9"])
    store = RunStore(project.parent / "run")
    assert tokens_judged(caught.value) >= 1000
    assert ["grad_norm" in step for step in store.metrics()] == [True, False, True]
    assert "an engine was lost before it was probed" in store.metrics()[1]["skipped"]
    assert (store.archive_steps(), store.checkpoint_steps()) == ([1, 2, 3], [3])


@pytest.mark.cluster
def test_a_replacement_is_probed_before_it_samples(project, monkeypatch):
    send = WeightTransfer.through_object_store

    def spoil_replacements(transfer, names):
        send(transfer, names)
        if transfer._supervisor.losses:
            add_noise(transfer._supervisor)

    monkeypatch.setattr(WeightTransfer, "through_object_store", spoil_replacements)
    after(monkeypatch, "train", {1: kill_rollouts})
    with pytest.raises(GapError, match="the probe of rollout actor 0 after step 1"):
        verbatim.train(project, ["data.eval=null"])
