"""A user's own loss, minibatches, ratio masks and score centering."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from common.config import TrainConfig
from common.errors import GapError, GradientError, InputError
from learner.objectives import losses, own
from learner.objectives.losses import policy_loss
from learner.objectives.tokens import Tokens, Totals
from tests.tiny import LOSSES, gradient, honest_group
from verbatim.sending import CodeFinder

COMPLETIONS = [[1], [2, 3, 4], [9, 9]]
REWARDS = [[0, 1, 0.5], [1, 0, 0], [0.3, 0.3, 2], [1, 1, 1]]


def groups_of(trainer):
    return [honest_group(trainer, COMPLETIONS, own, slot, (5, 6, 7, slot)) for slot, own in enumerate(REWARDS)]


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.policy.parameters() if weight.requires_grad])


def centred_on_its_own_mean(tokens):
    """On a whole micro-batch, this would depend on what else is in it."""
    tokens.log("first", tokens.ids[0])
    return (tokens.logprobs - tokens.logprobs.mean().detach() + 1) ** 2 / len(tokens.logprobs)


def test_a_users_loss_does_not_depend_on_the_micro_batches_and_shares_prefixes(make_trainer):
    found = []
    for budget in (1000, 1):
        trainer = make_trainer(train={"loss": centred_on_its_own_mean, "micro_batch_tokens": budget})
        trainer.backward(groups_of(trainer), Totals(24, 12, 16))
        found.append(gradient(trainer.policy.model))
    assert found[0].norm() > 1e-3
    torch.testing.assert_close(*found)
    trainer = make_trainer(train={"loss": centred_on_its_own_mean})
    metrics = trainer.step(groups_of(trainer)).metrics
    assert metrics["loss/first"] == pytest.approx((1 + 3 * 2 + 2 * 9) / 6)
    assert (metrics["trained_tokens"], metrics["computed_tokens"]) == (24, 3 + 4 * (1 + 2 + 1))


@pytest.mark.parametrize("name", LOSSES)
def test_a_built_in_loss_is_the_same_when_given_as_a_users(make_trainer, name):
    found = []
    for loss in (name, getattr(losses, name)):
        trainer = make_trainer(train={"loss": loss, "scale_rewards": "group"})
        trainer.backward(groups_of(trainer), Totals(24, 12, 16))
        found.append(gradient(trainer.policy.model))
    torch.testing.assert_close(*found)


def test_the_manuals_loss_and_advantage(make_trainer, tmp_path):
    from tests.test_docs import blocks_of  # here, as the ranks of another test import this file

    for block in blocks_of("docs/algorithms.md"):
        if block.file:
            assert len(block.text.splitlines()) < 15
            (tmp_path / block.file).write_text(block.text)
    chosen = {"advantage": f"{tmp_path}/best.py:only_the_best"}
    found = []
    for loss in ("grpo", f"{tmp_path}/sapo.py:sapo"):  # where the ratio is 1, the gate's slope is 1 too
        trainer = make_trainer(train={"loss": loss} | chosen)
        result = trainer.backward(groups_of(trainer), Totals(24, 12, 16))
        found.append(gradient(trainer.policy.model))
    assert found[0].norm() > 1e-3
    torch.testing.assert_close(*found, atol=1e-5, rtol=1e-4)
    assert result.metrics["loss/gate"] == pytest.approx((6 * 2 + 18 * 2 / 1.05) / 24, rel=1e-4)


@pytest.mark.parametrize(
    ("key", "function", "message"),
    [
        ("loss", lambda logprobs, advantages: 0, "missing 1 required"),
        ("loss", lambda tokens: tokens.logprobs.mean(), r"a value for each token, but gave a tensor of shape \[\]"),
        ("loss", lambda tokens: tokens.sampler_logprobs, "no gradient"),
        ("loss", lambda tokens: tokens.logits, "no attribute 'logits'.*test_algorithms.py"),
        ("advantage", lambda rewards, baseline: 0, "missing a required argument: 'baseline'"),
    ],
)
def test_an_unusable_function_is_refused_before_any_model(key, function, message):
    code = {key: CodeFinder(Path(), {"<python>:f": function})("<python>:f")}
    with pytest.raises(InputError, match=f"train.{key}: .*{message}"):
        own.require_usable(code, TrainConfig(steps=1, lr=1), "cpu")


def test_minibatches_are_updates_on_shares_of_the_groups(make_trainer):
    train = {"kl_coef": 0.1, "groups_per_step": 4, "lr": 0.05, "clip_low": 0.01}
    trainer, by_hand = make_trainer(train=train | {"minibatches": 2}), make_trainer(train=train | {"max_staleness": 1})
    metrics = trainer.step(groups := groups_of(trainer)).metrics
    first, second = (by_hand.step(groups[start : start + 2]).metrics for start in (0, 2))
    torch.testing.assert_close(weights(trainer), weights(by_hand))
    assert trainer.version == 1
    assert metrics["trained_tokens"] == 24
    assert metrics["clip_ratio/region_mean"] == pytest.approx(second["clip_ratio/region_mean"] / 2) != 0
    for name in ("loss", "grad_norm"):
        assert metrics[name] == pytest.approx((first[name] + second[name]) / 2, rel=1e-4)
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


def test_with_minibatches_a_gap_still_stops_the_step_before_any_update(make_trainer):
    trainer, other = make_trainer(train={"minibatches": 2}), make_trainer(rollout={"temperature": 0.5})
    before = weights(trainer)
    with pytest.raises(GapError):
        trainer.step(groups_of(other))
    assert torch.equal(weights(trainer), before)


def test_a_failure_in_a_later_minibatch_says_what_the_weights_hold(make_trainer):
    def fails_once_moved(tokens):
        return tokens.logprobs / (1 if tokens.is_on_policy.all() else 0)

    trainer = make_trainer(train={"minibatches": 2, "loss": fails_once_moved})
    with pytest.raises(GradientError, match="include this step's earlier minibatches"):
        trainer.step(groups_of(trainer))


def test_a_masked_token_has_no_loss_and_stays_in_the_divisor():
    logprobs = torch.tensor([0.4, 0.6, 4.0, 6.0]).log().requires_grad_()
    config = TrainConfig(steps=1, lr=1, clip_low=1, clip_high=10, ratio_mask=(0.5, 5))
    tokens = Tokens(
        config, Totals(4, 1, 4), logprobs, torch.zeros(4), torch.tensor([1, 1, -1, -1]), torch.zeros(4).long()
    )
    [found] = torch.autograd.grad(policy_loss(tokens), logprobs)
    assert found.tolist() == pytest.approx([0, -0.6 / 4, 4 / 4, 0])
    assert tokens.logged["ratio_mask/masked"] == 2


def test_score_centering_removes_the_bias_of_the_mask():
    """With one advantage for all, the expected gradient should be 0. The two tails are proportional, so it is exact."""
    logits = torch.linspace(0, -3, 12).requires_grad_()
    sampler = (logits.detach() + torch.tensor([2.0, -2, 1, 0, -3, 0, 2, 0, 0, 0, 0, 0])).log_softmax(0)
    config, logprobs = TrainConfig(steps=1, lr=1, loss="score_centering"), logits.log_softmax(0)
    tokens = Tokens(config, Totals(12, 12, 1), logprobs, sampler, torch.ones(12), torch.arange(12))

    def expected_gradient(top):
        given = replace(tokens, top_logprobs=top.expand(12, 8), sampler_top_logprobs=sampler[:8].expand(12, 8))
        return torch.autograd.grad(losses.score_centering(given) @ sampler.exp(), logits, retain_graph=True)[0].norm()

    assert expected_gradient(logprobs[:8].detach()) > 0.05
    assert expected_gradient(logprobs[:8]) < 1e-6
