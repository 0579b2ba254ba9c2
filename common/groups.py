"""A group's ID and the run's seed decide its prompt and its sampling seeds, so resume needs no other state."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np

REWARD_ROUNDING = 1e-8


class GroupId(NamedTuple):
    step: int
    slot: int
    refill: int = 0

    def __str__(self) -> str:
        return f"{self.step}-{self.slot}-{self.refill}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split("-")))


def is_flat(rewards: Iterable[float | None]) -> bool | None:
    """Whether a group's rewards are all equal, so that it teaches nothing. None if fewer than two are known."""
    known = [reward for reward in rewards if reward is not None]
    return max(known) - min(known) <= REWARD_ROUNDING if len(known) > 1 else None


def derive_seed(*parts: object) -> int:
    """Hashed, because seeds that merely count up would overlap between neighbouring groups."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]) >> 1


def whose_turn(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """The task of the run's nth group, and how many that task has had before. Each task's are evenly spaced."""
    shares, half = [Fraction(weight) / sum(map(Fraction, weights)) for weight in weights], Fraction(1, 2)
    had = [max(0, math.ceil((position - len(shares)) * share - half)) for share in shares]
    while True:
        task = min(range(len(shares)), key=lambda task: (had[task] + half) / shares[task])
        if sum(had) == position:
            return task, had[task]
        had[task] += 1


def prompt_index(group: GroupId, position: int, rows: int, seed: int, shuffle: bool) -> int:
    """`position` counts the groups that have been drawn from these rows before, less refills."""
    epoch, offset = divmod(position, rows)
    first = int(_order(rows, seed, epoch)[offset]) if shuffle else offset
    if not group.refill or rows == 1:
        return first
    # Any other row. To take the next one in order would make later steps' prompts depend on this step's rewards.
    return (first + 1 + derive_seed(seed, "refill", group) % (rows - 1)) % rows


@lru_cache(maxsize=64)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, so an upgrade cannot reorder a resumed run.
    return np.random.RandomState(derive_seed(seed, "epoch", epoch) % 2**32).permutation(rows)
