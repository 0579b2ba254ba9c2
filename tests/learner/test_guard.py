"""In bf16, only a gap on 1,000 tokens or more stops a run."""

import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from actors.engines import Request
from common.errors import GapError, SuspectGapError
from common.groups import GroupId
from common.trajectory import Episode, Group
from learner import guard
from tests.actors.test_engines import Pair
from tests.learner.test_trainer import COMPLETIONS, weights
from tests.tiny import as_sequence, gradient, honest_group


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
            episodes = tuple(Episode((as_sequence(sample, (5, 6, 7, 8)),)) for sample in samples)
            return pair.trainer.probe([Group(GroupId(0, 0), 0, episodes)], "it")

        old, head = pair.export(), pair.engine._model.lm_head.weight.detach().clone()
        for _ in range(3):
            pair.learn()
        pair.update()
        assert probe().mean < 0.05
        if fault == "stale adapter":
            pair.update(old)
        if fault == "stale head":
            pair.engine._model.lm_head.weight = torch.nn.Parameter(head)
        with pytest.raises(GapError, match=r"above the limit of 0\.1\.") as caught:
            probe(0.7 if fault == "wrong temperature" else 0.5)
    assert tokens_judged(caught.value) >= 1000


def test_suspect_steps_in_a_row_add_up_to_a_verdict(make_trainer):
    trainer = make_trainer(model={"dtype": "bfloat16"}, train={"lr": 1e-9})

    def step(error):
        group = honest_group(trainer, [[1] * 100, [2] * 100], [0, 1])
        for episode in group.episodes:
            episode.sequences[0].columns["logprobs"][4:] -= error
        return trainer.settle(held) and held.suspicion if (held := trainer.step([group])).suspicion else None

    assert [bool(step(error)) for error in (0.2, 0.2, 0, 0.2, 0.2)] == [True, True, False, True, True]
    with pytest.raises(GapError, match=r"the steps up to 6: .* over 600 tokens"):
        step(0.2)
