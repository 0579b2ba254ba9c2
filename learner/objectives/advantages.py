"""Turns each group's rewards into advantages, one per episode."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

EPSILON = 1e-4


def advantages(groups: Sequence[Sequence[float | None]], scale: Literal["group", "batch", "none"]) -> list[list[float]]:
    """An unscored episode stays out of the baseline and gets 0."""
    scored = [[reward for reward in rewards if reward is not None] for rewards in groups]
    everything = [reward for rewards in scored for reward in rewards]
    batch_spread = stdev(everything) if scale == "batch" and len(everything) > 1 else 0.0
    result = []
    for rewards, known in zip(groups, scored, strict=True):
        if len(set(known)) < 2:  # a mean can be off in its last bit, and dividing by the spread would magnify that
            result.append([0.0] * len(rewards))
            continue
        mean = fmean(known)
        divisor = 1.0 if scale == "none" else (stdev(known) if scale == "group" else batch_spread) + EPSILON
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in rewards])
    return result
