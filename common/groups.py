"""A group's ID and the run's seed decide its prompt and its sampling seeds, so resume needs no other state."""

import hashlib
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np


class GroupId(NamedTuple):
    step: int
    slot: int
    refill: int = 0

    def __str__(self) -> str:
        return f"{self.step}-{self.slot}-{self.refill}"

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, text.split("-")))


def derive_seed(*parts: object) -> int:
    """Hashed, because seeds that merely count up would overlap between neighbouring groups."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8]) >> 1


def prompt_index(group: GroupId, groups_per_step: int, rows: int, seed: int, shuffle: bool) -> int:
    epoch, offset = divmod((group.step - 1) * groups_per_step + group.slot, rows)
    first = int(_order(rows, seed, epoch)[offset]) if shuffle else offset
    if not group.refill or rows == 1:
        return first
    # Any other row. To take the next one in order would make later steps' prompts depend on this step's rewards.
    return (first + 1 + derive_seed(seed, "refill", group) % (rows - 1)) % rows


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, so an upgrade cannot reorder a resumed run.
    return np.random.RandomState(derive_seed(seed, "epoch", epoch) % 2**32).permutation(rows)
