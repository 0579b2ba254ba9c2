"""The policy-gradient losses. Like a user's, each gives a value for each token, and the step's loss is their mean.

The ratio is always exp(learner - sampler): the sampler is the old policy, in every minibatch of a step.
Clipping limits how far the policy has moved, so it ignores the part of the ratio that is only rounding.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from learner.objectives.tokens import MAX_LOG_RATIO, Tokens

MAX_ROUNDING_WEIGHT = 3.0  # what no clip bounds is truncated here, as TRL's correction for vLLM is
CENTERING_MASK = 0.5, 5.0

Loss = Callable[[Tokens], Tensor]


def dapo(tokens: Tokens) -> Tensor:
    return clipped(tokens, tokens.log_ratio, tokens.rounding)


def grpo(tokens: Tokens) -> Tensor:
    return dapo(tokens) * tokens.episode_weight


def dr_grpo(tokens: Tokens) -> Tensor:
    return dapo(tokens) * tokens.limit_weight


def gspo(tokens: Tokens) -> Tensor:
    log_ratio, rounding = tokens.episode_mean(tokens.log_ratio), tokens.episode_mean(tokens.rounding)
    return clipped(tokens, log_ratio, rounding) * tokens.episode_weight


def cispo(tokens: Tokens) -> Tensor:
    ratio, clip = tokens.ratio.detach(), tokens.config.clip_high
    cap = 1 + (4.0 if clip is None else clip)
    tokens.log("cispo_clip_ratio", (ratio > cap) & (tokens.advantages > 0))
    return -ratio.clamp(max=cap) * tokens.advantages * tokens.logprobs


def score_centering(tokens: Tokens) -> Tensor:
    """A masked policy gradient, less its expectation under the sampler, which the mask has moved away from 0."""
    assert tokens.top_logprobs is not None and tokens.sampler_top_logprobs is not None
    low, high = tokens.config.ratio_mask or CENTERING_MASK

    def kept(p: Tensor, q: Tensor) -> Tensor:
        return ((p >= low * q) & (p <= high * q)).float()

    ratio, p, q = tokens.ratio.detach(), tokens.top_logprobs.detach().exp(), tokens.sampler_top_logprobs.exp()
    mask, tail = kept(ratio, torch.ones_like(ratio)), kept(*((1 - own.sum(1)).clamp(min=0) for own in (p, q)))
    expected = ((kept(p, q) - tail[:, None]) * p * tokens.top_logprobs).sum(1)
    tokens.log("ratio_mask/masked", 1 - mask)
    return -tokens.advantages * (mask * ratio * tokens.logprobs - expected)


def clipped(tokens: Tokens, log_ratio: Tensor, rounding: Tensor) -> Tensor:
    config, advantages, ratio, centre = tokens.config, tokens.advantages, log_ratio.exp(), rounding.exp()
    low = centre * (1 - config.clip_low)
    high = centre * (1 + (config.clip_low if config.clip_high is None else config.clip_high))
    below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    for side, flags in {"low": below, "high": above, "region": below | above}.items():
        tokens.log(f"clip_ratio/{side}_mean", flags)
    weight = (MAX_ROUNDING_WEIGHT / centre).clamp(max=1)
    return -weight * torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def masked(tokens: Tokens, losses: Tensor) -> Tensor:
    if not (bounds := tokens.config.ratio_mask):
        return losses
    tokens.log("ratio_mask/masked", is_masked := (tokens.ratio < bounds[0]) | (tokens.ratio > bounds[1]))
    return losses.masked_fill(is_masked, 0)


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (dapo, grpo, dr_grpo, gspo, cispo, score_centering)}


def policy_loss(tokens: Tokens, own: Loss | None = None) -> Tensor:
    """A micro-batch's share of the step's loss, with the ratio mask and the KL term. The shares add up."""
    config = tokens.config
    losses = (own or LOSSES[config.loss])(tokens)
    losses = losses if config.loss == "score_centering" else masked(tokens, losses)
    if tokens.reference_logprobs is not None:
        # The k3 estimate of KL(policy || reference). The ratio makes its gradient that of the KL itself.
        difference = (tokens.reference_logprobs - tokens.logprobs).clamp(max=MAX_LOG_RATIO)
        tokens.log("kl", kl := (difference.exp() - difference - 1) * tokens.ratio)
        if not config.divides_by_tokens:
            kl = kl * (tokens.limit_weight if config.loss == "dr_grpo" else tokens.episode_weight)
        losses = losses + config.kl_coef * kl
    return losses.sum() / tokens.totals.tokens
