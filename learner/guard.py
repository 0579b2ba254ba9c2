"""Stops a run whose sampler and learner disagree: about which weights sampled, or about the same weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from common.errors import GapError, RunError, SuspectGapError
from common.messages import CONCLUSIVE_TOKENS, Gap
from common.trajectory import Columns, Group


@dataclass(frozen=True)
class Limit:
    mean: float
    # On fewer tokens, a gap above the limit is only a suspicion. In bf16 one rounding of a logit can be 0.125.
    least_tokens: int = 1


def limit_for(precision: str, configured: float | None) -> Limit:
    return Limit(configured or 1e-3) if precision == "float32" else Limit(configured or 0.1, CONCLUSIVE_TOKENS)


def lags(groups: Sequence[Group], version: int, limit: int) -> np.ndarray:
    """By how many steps the weights that sampled each token were behind. It raises if any is over the limit."""
    found = [np.empty(0, np.int32)]
    for group in groups:
        sequences = [sequence for episode in group.episodes for sequence in episode.sequences]
        if not all(sequence.columns for sequence in sequences):
            raise RunError(f"group {group.id} was written and not sampled, so GRPO cannot train on it")
        found.append(lag := version - np.concatenate([sequence.sampled("policy_versions") for sequence in sequences]))
        if len(wrong := lag[(lag < 0) | (lag > limit)]):
            raise RunError(
                f"group {group.id} was sampled with version {version - wrong[0]} of the weights, but the learner is at "
                f"version {version} and allows a lag of {limit}: a weight update did not reach its rollout actor"
            )
    return np.concatenate(found)


def gaps(logprobs: Tensor, sampled: Columns, version: int) -> np.ndarray:
    """On the tokens that these very weights sampled. On older ones a difference is learning, and no fault."""
    return (logprobs.detach().cpu().numpy() - sampled["logprobs"])[sampled["policy_versions"] == version]


def measure(gaps: Sequence[np.ndarray]) -> Gap:
    values = np.abs(np.concatenate([np.empty(0), *gaps]))
    return Gap(float(values.mean()), float(values.max())) if len(values) else Gap()


def judge(gaps: Sequence[np.ndarray], limit: Limit, where: str) -> Gap:
    """Their `measure`, if that is within the limit. The error is a `SuspectGapError` if more tokens must decide."""
    found, tokens = measure(gaps), sum(map(len, gaps))
    if (mean := found.mean) is None or mean <= limit.mean:
        return found
    finding = (
        f"{where}: the sampler's and the learner's logprobs differ by {mean:.3g} on average ({found.max:.3g} at "
        f"most, over {tokens} tokens), above the limit of {limit.mean:g}"
    )
    if mean * tokens <= limit.mean * limit.least_tokens:  # else it would fail even if the rest had no gap at all
        raise SuspectGapError(finding)
    raise GapError(
        f"{finding}. They were not trained on. A weight update may not have reached the engine, or the two compute "
        "this model differently. If you know the gap to be rounding, raise guard.max_logprob_gap"
    )
