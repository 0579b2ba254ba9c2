"""A group's ID and the run's seed decide its prompt and its sampling seeds, so resume needs no other state."""

import hashlib
from collections.abc import Iterable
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
