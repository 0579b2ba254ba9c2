"""On a shared GPU, the engines' caches and the learner's activations take turns in the same memory."""

from common.config import Config
from verbatim.runtime.calls import Actors, Wait, each
from verbatim.runtime.placement import Slots


def lends_cache(config: Config, slots: Slots) -> bool:
    sides = slots.learners, slots.rollouts
    return config.takes_turns and all(any(slot.hardware.shares_gpu for slot in side) for side in sides)


class CacheLoan:
    """Whoever needs the memory asks for it first. It stays with that side until the other asks."""

    def __init__(self, is_used: bool, ranks: Actors, rollouts: Actors, wait: Wait) -> None:
        """`rollouts` are the living ones, and change as they are lost and replaced."""
        self.is_used, self._ranks, self._rollouts, self._wait = is_used, ranks, rollouts, wait
        self._is_lent = False

    def to_learner(self) -> None:
        if self.is_used and not self._is_lent:
            self._is_lent = True
            self._wait("releasing the cache", each(self._rollouts, "release_cache"))

    def to_engines(self) -> None:
        if self._is_lent:
            self._wait("releasing the learner's memory", each(self._ranks, "release_memory"))
            self._wait("restoring the cache", each(self._rollouts, "restore_cache"))
            self._is_lent = False
