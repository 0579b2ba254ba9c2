"""What a loss is given. docs/algorithms.md describes it for those who write their own."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from common.config import TrainConfig

# A ratio of e^20 is far outside every clip range. Beyond e^88 it would be infinite, and its gradient NaN.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Totals:
    """The size of all that one optimiser update trains on, skipped flat groups included."""

    tokens: int  # sampled tokens, less those of masked episodes
    episodes: int
    max_tokens: int


@dataclass(frozen=True)
class Tokens:
    """The sampled tokens of some whole episodes. Every tensor has an entry for each."""

    config: TrainConfig
    totals: Totals
    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    episodes: Tensor  # which episode each token belongs to, from 0
    reference_logprobs: Tensor | None = None
    is_on_policy: Tensor | bool = False  # sampled by the very weights that now train
    ids: Tensor | None = None
    entropy: Tensor | None = None  # it has no gradient
    top_logprobs: Tensor | None = None  # [n, 8], of the sampler's likeliest tokens; for score centering alone
    sampler_top_logprobs: Tensor | None = None
    logged: dict[str, Tensor] = field(default_factory=dict)  # sums over these tokens

    @property
    def log_ratio(self) -> Tensor:
        return (self.logprobs - self.sampler_logprobs).clamp(max=MAX_LOG_RATIO)

    @property
    def ratio(self) -> Tensor:
        return self.log_ratio.exp()

    @property
    def rounding(self) -> Tensor:
        """The log ratio where the weights are the same, and only the sampler's and the learner's kernels differ."""
        return self.log_ratio.detach() * self.is_on_policy

    @property
    def episode_lengths(self) -> Tensor:
        return self.episodes.bincount()[self.episodes]

    @property
    def episode_weight(self) -> Tensor:
        """Turns the mean over tokens into the mean over episodes of each one's own mean."""
        return self.totals.tokens / self.totals.episodes / self.episode_lengths

    @property
    def limit_weight(self) -> float:
        """Turns the mean over tokens into their sum over the most that the episodes could have had."""
        return self.totals.tokens / self.totals.episodes / self.totals.max_tokens

    def episode_mean(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, self.episodes, values / self.episode_lengths)[self.episodes]

    def log(self, name: str, values: Tensor | float) -> None:
        """Reports the mean, over the step's trained tokens, of a value for each or of one for all."""
        total = torch.as_tensor(values, device=self.logprobs.device).detach().float().expand_as(self.logprobs).sum()
        self.logged[name] = self.logged.get(name, 0) + total

    def by_episode(self) -> list["Tokens"]:
        sizes = self.episodes.unique_consecutive(return_counts=True)[1].tolist()
        whole = vars(self) | {"episodes": torch.zeros_like(self.episodes)}
        parts = {name: values.split(sizes) for name, values in whole.items() if isinstance(values, Tensor)}
        return [
            replace(self, logged={}, **dict(zip(parts, own, strict=True))) for own in zip(*parts.values(), strict=True)
        ]
