"""Counts and announces restarts, and ends a run in which they lead nowhere."""

from collections import Counter
from collections.abc import Iterable

from common.errors import LostError, RunError
from verbatim.monitoring.console import Console

COMPONENTS = ("run", "rollout", "tokenizer", "reward", "tool")


class Restarts:
    def __init__(self, limit: int, console: Console) -> None:
        self.counts = dict.fromkeys(COMPONENTS, 0)
        self._limit, self._console = limit, console
        self._in_a_row: Counter[str] = Counter()

    def allow(self, component: str, who: str, error: LostError, plan: str) -> None:
        """Raises if `who` has used its restarts up since it last made progress."""
        if self._in_a_row[who] == self._limit:
            raise RunError(
                f"{error}\n{who} was restarted {self._limit} time(s) with no progress in between (run.max_restarts). "
                "The same command resumes from the last checkpoint"
            ) from None
        self._in_a_row[who] += 1
        self.counts[component] += 1
        self.announce(str(error), plan)

    def announce(self, cause: str, plan: str) -> None:
        self._console.warn(f"{cause}\n{plan}")

    def forgive(self, names: Iterable[str]) -> None:
        for name in names:
            del self._in_a_row[name]
