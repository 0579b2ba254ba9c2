"""Small messages between the run loop, the learner and the engines."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from common.hardware import GB

# Below this, a tag is more often missed than written where it belongs.
LOW_TAG_PROBABILITY = 0.5
# In bf16, a logprob gap stops a run only if it was measured on this many tokens.
CONCLUSIVE_TOKENS = 1000
GAP, PROBE_GAP = "sampling/sampling_logp_difference", "sampling/probe_logp_difference"  # names of metrics


@dataclass(frozen=True)
class Bucket:
    """The next bytes of one version of what trains: a PEFT adapter's folder, or a whole model's."""

    version: int  # the number of steps trained
    fingerprint: str
    pieces: list[tuple[str, np.ndarray]]  # a file's name, and what to append to it
    is_last: bool = True


class Gap(NamedTuple):
    """The absolute difference between the sampler's and the learner's logprobs. None if no token was measured."""

    mean: float | None = None
    max: float | None = None

    def metrics(self, prefix: str) -> dict[str, float | None]:
        return {f"{prefix}/mean": self.mean, f"{prefix}/max": self.max}


@dataclass(frozen=True)
class StepResult:
    loss: float
    trained_tokens: int
    figures: Mapping[str, float | None]  # those that the objective and the optimiser report, by their names in the log
    tokens: int = 0  # in all of its sequences; in SFT alone, where no rollout actor counts them
    gap: Gap | None = None  # None in SFT
    skipped: str | None = None  # why the weights were left as they were
    suspicion: str | None = None  # the gap for which the gradient is held back, until the engines have been probed
    seconds: Mapping[str, float] = field(default_factory=dict)  # by phase
    peak_bytes: int = 0

    @property
    def metrics(self) -> dict[str, float | None]:
        gap = self.gap.metrics(GAP) if self.gap else {}
        times = {f"time/{phase}": seconds for phase, seconds in self.seconds.items()}
        own = {"loss": self.loss, "trained_tokens": self.trained_tokens, "memory/learner_peak_gb": self.peak_bytes / GB}
        return {**own, **self.figures, **gap, **times}


class Sums:
    """A base for statistics whose fields add up."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class Likelihood(Sums):
    """How probable a model finds written answers."""

    tokens: int = 0
    loss: float = 0
    tag_counts: Counter[str] = field(default_factory=Counter)
    tag_probabilities: Mapping[str, float] = field(default_factory=Counter)

    @classmethod
    def of(cls, targets: np.ndarray, logprobs: np.ndarray, tags: Mapping[str, int]) -> Self:
        found = {tag: np.exp(logprobs[targets == token]) for tag, token in tags.items()}
        counts, sums = {tag: len(p) for tag, p in found.items()}, {tag: float(p.sum()) for tag, p in found.items()}
        return cls(len(targets), -float(logprobs.sum()), Counter(counts), Counter(sums))

    def probability(self, tag: str) -> float | None:
        """The mean where the tag belongs, or None if it is in no answer."""
        return self.tag_probabilities[tag] / self.tag_counts[tag] if self.tag_counts[tag] else None

    def metrics(self, tags: Iterable[str]) -> dict[str, float | None]:
        return {"loss": self.loss / self.tokens} | {f"tags/{tag}/probability": self.probability(tag) for tag in tags}
