"""Small messages between the run loop, the learner and the engines."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

# Below this, a tag is more often missed than written where it belongs.
LOW_TAG_PROBABILITY = 0.5
# In bf16, a logprob gap stops a run only if it was measured on this many tokens.
CONCLUSIVE_TOKENS = 1000


@dataclass(frozen=True)
class Bucket:
    """The next bytes of one version of what trains: a PEFT adapter's folder, or a whole model's."""

    version: int  # the number of steps trained
    fingerprint: str
    pieces: list[tuple[str, np.ndarray]]  # a file's name, and what to append to it
    is_last: bool = True


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float | None]
    skipped: str | None = None  # why the weights were left as they were
    suspicion: str | None = None  # the gap for which the gradient is held back, until the engines have been probed


@dataclass
class Likelihood:
    """How probable a model finds written answers, as sums that can be added up."""

    tokens: int = 0
    loss: float = 0
    tag_counts: dict[str, int] = field(default_factory=dict)
    tag_probabilities: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, targets: np.ndarray, logprobs: np.ndarray, tags: Mapping[str, int]) -> "Likelihood":
        found = {tag: np.exp(logprobs[targets == token]) for tag, token in tags.items()}
        counts, sums = {tag: len(p) for tag, p in found.items()}, {tag: float(p.sum()) for tag, p in found.items()}
        return cls(len(targets), -float(logprobs.sum()), counts, sums)

    def add(self, other: "Likelihood") -> None:
        self.tokens += other.tokens
        self.loss += other.loss
        for tag, count in other.tag_counts.items():
            self.tag_counts[tag] = self.tag_counts.get(tag, 0) + count
            self.tag_probabilities[tag] = self.tag_probabilities.get(tag, 0) + other.tag_probabilities[tag]

    def probability(self, tag: str) -> float | None:
        """The mean where the tag belongs, or None if it is in no answer."""
        return self.tag_probabilities[tag] / self.tag_counts[tag] if self.tag_counts.get(tag) else None

    def metrics(self) -> dict[str, float | None]:
        tags = {f"tags/{tag}/probability": self.probability(tag) for tag in self.tag_counts}
        return {"loss": self.loss / self.tokens, **tags}
