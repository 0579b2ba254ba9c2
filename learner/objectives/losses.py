"""The policy-gradient losses. Each gives a micro-batch's share of the step's loss, so the shares add up.

The ratio is always exp(learner - sampler): with one optimiser step per batch, the sampler is the old policy.
Clipping limits how far the policy has moved, so it ignores the part of the ratio that is only rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from common.config import LossName, TrainConfig

# A ratio of e^20 is far outside every clip range. Beyond e^88 it would be infinite, and its gradient NaN.
MAX_LOG_RATIO = 20.0
MAX_ROUNDING_WEIGHT = 3.0  # what no clip bounds is truncated here, as TRL's correction for vLLM is


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's sampled tokens. Every tensor is [n]."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    episodes: Tensor  # which episode each token belongs to, from 0
    reference_logprobs: Tensor | None = None
    is_on_policy: Tensor | bool = False  # sampled by the very weights that now train

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.sampler_logprobs).clamp(max=MAX_LOG_RATIO)

    @property
    def rounding(self) -> Tensor:
        """The log ratio where the weights are the same, and only the sampler's and the learner's kernels differ."""
        return self.log_ratio.detach() * self.is_on_policy

    @property
    def episode_lengths(self) -> Tensor:
        return self.episodes.bincount()[self.episodes]


@dataclass(frozen=True)
class Totals:
    """The size of the whole step, skipped flat groups included."""

    tokens: int  # sampled tokens, less those of masked episodes
    episodes: int
    max_tokens: int


Statistics = dict[str, Tensor]  # a value per token, reported as its mean
Objective = Callable[[Tokens, TrainConfig], tuple[Tensor, Statistics]]
Divisor = Callable[[Tokens, Totals], Tensor | int]


def token_clip(tokens: Tokens, config: TrainConfig) -> tuple[Tensor, Statistics]:
    return _clip(tokens.log_ratio, tokens.rounding, tokens.advantages, config)


def sequence_clip(tokens: Tokens, config: TrainConfig) -> tuple[Tensor, Statistics]:
    def episode_mean(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, tokens.episodes, values / tokens.episode_lengths)[tokens.episodes]

    return _clip(episode_mean(tokens.log_ratio), episode_mean(tokens.rounding), tokens.advantages, config)


def capped_weight(tokens: Tokens, config: TrainConfig) -> tuple[Tensor, Statistics]:
    ratio = tokens.log_ratio.detach().exp()
    cap = 1 + (4.0 if config.clip_high is None else config.clip_high)
    capped = (ratio > cap) & (tokens.advantages > 0)
    return -ratio.clamp(max=cap) * tokens.advantages * tokens.logprobs, {"cispo_clip_ratio": capped}


def _clip(log_ratio: Tensor, rounding: Tensor, advantages: Tensor, config: TrainConfig) -> tuple[Tensor, Statistics]:
    ratio, centre = log_ratio.exp(), rounding.exp()
    low = centre * (1 - config.clip_low)
    high = centre * (1 + (config.clip_low if config.clip_high is None else config.clip_high))
    weight = (MAX_ROUNDING_WEIGHT / centre).clamp(max=1)
    below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    clipped = {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}
    return -weight * torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages), clipped


def by_token(tokens: Tokens, totals: Totals) -> int:
    return totals.tokens


def by_episode(tokens: Tokens, totals: Totals) -> Tensor:
    return tokens.episode_lengths * totals.episodes


def by_token_limit(tokens: Tokens, totals: Totals) -> int:
    return totals.max_tokens * totals.episodes


LOSSES: dict[LossName, tuple[Objective, Divisor]] = {
    "dapo": (token_clip, by_token),
    "grpo": (token_clip, by_episode),
    "dr_grpo": (token_clip, by_token_limit),
    "gspo": (sequence_clip, by_episode),
    "cispo": (capped_weight, by_token),
}


def policy_loss(tokens: Tokens, totals: Totals, config: TrainConfig) -> tuple[Tensor, Statistics]:
    objective, divisor = LOSSES[config.loss]
    losses, statistics = objective(tokens, config)
    if tokens.reference_logprobs is not None:
        # The k3 estimate of KL(policy || reference). The ratio makes its gradient that of the KL itself.
        difference = (tokens.reference_logprobs - tokens.logprobs).clamp(max=MAX_LOG_RATIO)
        kl = (difference.exp() - difference - 1) * tokens.log_ratio.exp()
        losses = losses + config.kl_coef * kl
        statistics["kl"] = kl.detach()
    return (losses / divisor(tokens, totals)).sum(), statistics
