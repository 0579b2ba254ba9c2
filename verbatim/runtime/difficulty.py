"""Remembers whether each prompt's last group was flat, and so was too easy or too hard to teach anything."""

from collections import Counter, deque
from collections.abc import Sequence

from actors.rollout.tasks import GroupReport
from common.data.examples import Example
from common.groups import is_flat
from common.store import RunStore

LEAST_CHANCE = 0.05  # not 0, as the model changes


class Difficulty:
    def __init__(self, store: RunStore, rows: Sequence[Example], steps_done: int) -> None:
        self._store, self._tasks = store, {row.id: row.task for row in rows}
        self._unread = deque(record for record in store.difficulty() if record["step"] <= steps_done)
        self._taught: dict[int, bool] = {}  # by the row's ID, whether its last group had a signal
        self._seen, self._useful = Counter[str](), Counter[str]()  # rows, by task

    def note(self, step: int, reports: Sequence[GroupReport]) -> None:
        known = [(report.prompt_id, flat) for report in reports if (flat := is_flat(report.rewards)) is not None]
        self._store.record_difficulty(record := {"step": step, "flat": known})
        self._unread.append(record)

    def read_through(self, step: int) -> None:
        """Later steps wait, so that a draw does not depend on how far sampling has run ahead."""
        while self._unread and self._unread[0]["step"] <= step:
            for row, flat in self._unread.popleft()["flat"]:
                if (task := self._tasks.get(row)) is not None:
                    self._seen[task] += row not in self._taught
                    self._useful[task] += (not flat) - self._taught.get(row, False)
                    self._taught[row] = not flat

    def chance(self, row: Example) -> float:
        """That it is taken when it is drawn. One group can be a fluke, so its task's record counts as much."""
        if row.task not in self._seen:
            return 1
        # One imagined useful row keeps a task's first group from deciding.
        rates = {task: (self._useful[task] + 1) / (seen + 1) for task, seen in self._seen.items()}
        own, best = rates[row.task], max(rates.values())
        if row.id in self._taught:
            own, best = own + self._taught[row.id], best + 1
        return max(LEAST_CHANCE, (own / best) ** 2)
