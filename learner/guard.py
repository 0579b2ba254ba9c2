"""Stops a run whose sampler and learner disagree about the same weights."""

from collections.abc import Sequence

import numpy as np

from common.errors import GapError

DEFAULT_LIMITS = {"float32": 1e-3, "bfloat16": 0.05}


def judge(gaps: Sequence[np.ndarray], limit: float, where: str) -> dict[str, float | None]:
    """The mean and the largest absolute logprob gap, or None for both if no token was measured."""
    values = np.abs(np.concatenate([np.empty(0), *gaps]))
    if not len(values):
        return {"mean": None, "max": None}
    mean, largest = float(values.mean()), float(values.max())
    if not mean <= limit:  # also when it is NaN
        raise GapError(
            f"{where}: the sampler's and the learner's logprobs differ by {mean:.3g} on average ({largest:.3g} at "
            f"most, over {len(values)} tokens), above the limit of {limit:g}. Nothing was trained on these tokens. "
            "A weight update may not have reached the engine, or the two compute this model differently. If you "
            "know the gap to be rounding, raise guard.max_logprob_gap"
        )
    return {"mean": mean, "max": largest}
