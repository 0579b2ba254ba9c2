"""Stops a run whose sampler and learner disagree about the same weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from common.errors import GapError


@dataclass(frozen=True)
class Limit:
    mean: float
    # Fewer tokens than this are allowed the same total gap as this many. In bf16 one rounding of a logit is
    # 0.125, which would stop a healthy run whose answers are a token or two long.
    least_tokens: int = 1


def limit_for(precision: str, configured: float | None) -> Limit:
    return Limit(configured or 1e-3) if precision == "float32" else Limit(configured or 0.05, least_tokens=32)


def judge(gaps: Sequence[np.ndarray], limit: Limit, where: str) -> dict[str, float | None]:
    """The mean and the largest absolute logprob gap, or None for both if no token was measured."""
    values = np.abs(np.concatenate([np.empty(0), *gaps]))
    if not len(values):
        return {"mean": None, "max": None}
    mean, largest = float(values.mean()), float(values.max())
    if not values.sum() <= limit.mean * max(len(values), limit.least_tokens):  # also when it is NaN
        raise GapError(
            f"{where}: the sampler's and the learner's logprobs differ by {mean:.3g} on average ({largest:.3g} at "
            f"most, over {len(values)} tokens), above the limit of {limit.mean:g}. They were not trained on. "
            "A weight update may not have reached the engine, or the two compute this model differently. If you "
            "know the gap to be rounding, raise guard.max_logprob_gap"
        )
    return {"mean": mean, "max": largest}
