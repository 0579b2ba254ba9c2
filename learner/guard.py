"""Stops a run whose sampler and learner disagree about the same weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.errors import GapError, SuspectGapError
from common.messages import CONCLUSIVE_TOKENS


@dataclass(frozen=True)
class Limit:
    mean: float
    # On fewer tokens, a gap above the limit is only a suspicion. In bf16 one rounding of a logit can be 0.125.
    least_tokens: int = 1


def limit_for(precision: str, configured: float | None) -> Limit:
    return Limit(configured or 1e-3) if precision == "float32" else Limit(configured or 0.1, CONCLUSIVE_TOKENS)


def measure(gaps: Sequence[np.ndarray]) -> dict[str, float | None]:
    """The mean and the largest absolute logprob gap, or None for both if no token was measured."""
    values = np.abs(np.concatenate([np.empty(0), *gaps]))
    return {"mean": float(values.mean()), "max": float(values.max())} if len(values) else {"mean": None, "max": None}


def judge(gaps: Sequence[np.ndarray], limit: Limit, where: str) -> dict[str, float | None]:
    """Their `measure`, if that is within the limit. The error is a `SuspectGapError` if more tokens must decide."""
    found, tokens = measure(gaps), sum(map(len, gaps))
    if (mean := found["mean"]) is None or mean <= limit.mean:
        return found
    finding = (
        f"{where}: the sampler's and the learner's logprobs differ by {mean:.3g} on average ({found['max']:.3g} at "
        f"most, over {tokens} tokens), above the limit of {limit.mean:g}"
    )
    if mean * tokens <= limit.mean * limit.least_tokens:  # else it would fail even if the rest had no gap at all
        raise SuspectGapError(finding)
    raise GapError(
        f"{finding}. They were not trained on. A weight update may not have reached the engine, or the two compute "
        "this model differently. If you know the gap to be rounding, raise guard.max_logprob_gap"
    )
