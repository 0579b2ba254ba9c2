"""In bf16, only a gap on 1,000 tokens or more stops a run."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import ray
import torch

import verbatim
from actors.engines import Request
from common.errors import GapError, SuspectGapError
from common.groups import GroupId
from common.run_layout import archive_steps
from common.trajectory import Episode, Group
from learner import guard
from tests.test_engines import Pair
from tests.test_faults import after
from tests.test_trainer import COMPLETIONS, weights
from tests.tiny import gradient, honest_group
from verbatim.run_folder import RunFolder
from verbatim.runtime.rollouts import Fleet

BF16 = ["model.dtype=bfloat16", "data.eval=null", "data.chat=false", "guard.probe_every=1"]


def tokens_judged(error):
    return int(re.search(r"over (\d+) tokens", str(error))[1])


@pytest.mark.parametrize(
    ("precision", "gaps", "verdict"),
    [
        ("bfloat16", [0.11] * 900, SuspectGapError),
        ("bfloat16", [2.0] * 60, GapError),  # 940 more tokens could not make up for it
        ("bfloat16", [0.11] * 1000, GapError),
        ("bfloat16", [0, np.nan], GapError),
        ("bfloat16", [0, -np.inf], GapError),
        ("float32", [0.002], GapError),
    ],
)
def test_a_gap_above_the_limit_is_a_suspicion_or_a_verdict(precision, gaps, verdict):
    with pytest.raises(GapError) as caught:
        guard.judge([np.array(gaps)], guard.limit_for(precision, None), "step 1")
    assert caught.type is verdict


def test_a_suspect_gradient_is_held_until_it_is_applied_or_dropped(make_trainer):
    lenient, applying, dropping = (
        make_trainer(model={"dtype": "bfloat16"}, guard={"max_logprob_gap": limit}) for limit in (100, None, None)
    )
    noisy = honest_group(make_trainer(rollout={"temperature": 0.5}), COMPLETIONS, [0, 1, 0.5])
    before = weights(lenient)
    assert not lenient.step([noisy]).suspicion

    held = applying.step([noisy])
    assert "over 4 tokens" in held.suspicion
    assert (applying.version, torch.equal(weights(applying), before)) == (0, True)
    applying.probe([honest_group(applying, COMPLETIONS, [0, 0, 0])], "it")
    assert applying.settle(held).metrics["grad_norm"] > 0
    assert torch.equal(weights(applying), weights(lenient))

    dropping.settle(replace(dropping.step([noisy]), skipped="nobody could vouch for it"))
    assert (dropping.version, torch.equal(weights(dropping), before)) == (1, True)
    assert not gradient(dropping.policy.model).any()


@pytest.mark.parametrize("fault", ["stale adapter", "stale head", "wrong temperature"])
def test_a_fault_stops_a_run_in_bf16_and_health_does_not(model_folder, frozen, tmp_path, fault):
    lora = None if fault == "stale head" else {"rank": 4}
    with closing(Pair("torch", model_folder(), frozen, tmp_path, lora=lora, dtype="bfloat16")) as pair:

        def probe(temperature=0.5):
            [samples] = pair.generate(Request((5, 6, 7, 8), tuple(range(80)), 16, temperature))
            episodes = tuple(Episode((sample.as_row((5, 6, 7, 8)),)) for sample in samples)
            return pair.trainer.probe([Group(GroupId(0, 0), 0, episodes)], "it")

        old, head = pair.export(), pair.engine._model.lm_head.weight.detach().clone()
        for _ in range(3):
            pair.learn()
        pair.update()
        assert probe()["mean"] < 0.05
        if fault == "stale adapter":
            pair.update(old)
        if fault == "stale head":
            pair.engine._model.lm_head.weight = torch.nn.Parameter(head)
        with pytest.raises(GapError, match=r"above the limit of 0\.1\.") as caught:
            probe(0.7 if fault == "wrong temperature" else 0.5)
    assert tokens_judged(caught.value) >= 1000


def add_noise(team, to_conclusive_probes=False):
    """The engines misreport their logprobs in a step's groups and in brief probes, as rounding may."""

    def patch(actor):
        player, sample = actor._player, actor._player.sample

        async def noisy(task):
            prompt, samples = await sample(task)
            if to_conclusive_probes or len(task.seeds) == 8 or not task.id.slot:
                samples = [replace(s, logprobs=[value - 0.15 for value in s.logprobs]) for s in samples]
            return prompt, samples

        object.__setattr__(player, "sample", noisy)

    ray.get([actor.__ray_call__.remote(patch) for actor in team.fleet.actors.values()])


@pytest.mark.usefixtures("ray_cluster")
def test_noise_on_few_tokens_does_not_stop_several_ranks_that_run_behind(project, monkeypatch, capsys):
    after(monkeypatch, "bring_engines_up", {1: add_noise})
    result = verbatim.train(project, [*BF16, "train.steps=2", "train.ranks=2", "train.max_staleness=1"])
    first = result.metrics[0]
    assert first["sampling/sampling_logp_difference/mean"] > first["sampling/logp_difference_limit"] == 0.1
    assert first["grad_norm"] > 0
    assert max(step["sampling/probe_logp_difference/mean"] for step in result.metrics) < 0.05
    assert "the engines are probed before it is applied" in capsys.readouterr().out


@pytest.mark.usefixtures("ray_cluster")
def test_a_suspect_step_is_applied_only_if_its_engine_passes_the_second_probe(project, monkeypatch):
    """Answers are one token long. Step 1 is noisy, step 2's engine dies too, and at step 4 its successor is wrong."""
    probe = Fleet.probe

    def spoil_after_step_three(fleet, groups):
        gaps = probe(fleet, groups)
        if groups(0).id.step == 3:
            add_noise(teams[0], to_conclusive_probes=True)
        return gaps

    teams, steps = [], []
    monkeypatch.setattr(Fleet, "probe", spoil_after_step_three)
    monkeypatch.setattr(RunFolder, "record_step", lambda folder, metrics: steps.append(metrics))
    after(monkeypatch, "bring_engines_up", {1: add_noise})
    after(monkeypatch, "train_step", {1: teams.append, 2: lambda team: ray.kill(*team.fleet.actors.values())})
    with pytest.raises(GapError, match="the probe of rollout actor 0 after step 3") as caught:
        verbatim.train(project, [*BF16, "rollout.max_tokens=1", "run.checkpoint_every=9"])
    assert tokens_judged(caught.value) >= 1000
    assert ["grad_norm" in step for step in steps] == [True, False, True]
    assert "an engine was lost before it was probed" in steps[1]["skipped"]
    assert archive_steps(project.parent / "run") == [1, 2, 3]
