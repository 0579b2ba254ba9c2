"""On a shared GPU, the engines' caches and the learner's activations take turns in the same memory."""

from dataclasses import dataclass

from common.config import Config
from verbatim.runtime.placement import Slots
from verbatim.runtime.supervisor import Supervisor


def lends_cache(config: Config, slots: Slots) -> bool:
    return config.takes_turns and 0 < slots.gpu_shares.learner < 1 and 0 < slots.gpu_shares.engine < 1


@dataclass
class CacheLoan:
    """Whoever needs the memory asks for it first. It stays with that side until the other asks."""

    supervisor: Supervisor
    is_used: bool
    is_lent: bool = False

    def to_learner(self) -> None:
        if self.is_used and not self.is_lent:
            self.is_lent = True
            self.supervisor.call("releasing the cache", self.supervisor.rollouts, "engine", "release_cache")

    def to_engines(self) -> None:
        if self.is_lent:
            self.supervisor.call("releasing the learner's memory", self.supervisor.ranks, "release_memory")
            self.supervisor.call("restoring the cache", self.supervisor.rollouts, "engine", "restore_cache")
            self.is_lent = False
