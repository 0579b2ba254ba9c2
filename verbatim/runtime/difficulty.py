"""Remembers whether each prompt's last group was flat, and so was too easy or too hard to teach anything."""

from collections import Counter, deque
from collections.abc import Sequence

from actors.rollout.tasks import GroupReport
from common.data.examples import Example
from common.groups import is_flat
from common.store import RunStore

FLAT_CHANCE = 0.1  # not 0, as the model changes


class Difficulty:
    def __init__(self, store: RunStore, rows: Sequence[Example], steps_done: int) -> None:
        self._store, self._tasks = store, {row.id: row.task for row in rows}
        self._unread = deque(record for record in store.difficulty() if record["step"] <= steps_done)
        self._chances: dict[int, float] = {}  # by the row's ID
        self._seen, self._flat = Counter[str](), Counter[str]()  # rows, by task

    def note(self, step: int, reports: Sequence[GroupReport]) -> None:
        known = [(report.prompt_id, flat) for report in reports if (flat := is_flat(report.rewards)) is not None]
        self._store.record_difficulty(record := {"step": step, "flat": known})
        self._unread.append(record)

    def read_through(self, step: int) -> None:
        """Later steps wait, so that a draw does not depend on how far sampling has run ahead."""
        while self._unread and self._unread[0]["step"] <= step:
            for row, flat in self._unread.popleft()["flat"]:
                if (task := self._tasks.get(row)) is not None:
                    self._seen[task] += row not in self._chances
                    self._flat[task] += flat - (self._chances.get(row) == FLAT_CHANCE)
                    self._chances[row] = FLAT_CHANCE if flat else 1

    def chance(self, row: Example) -> float:
        """That it is taken when it is drawn. A new row is judged by how its task compares with the best one."""
        if row.id in self._chances or row.task not in self._seen:
            return self._chances.get(row.id, 1)
        # One imagined row that is not flat keeps a task's first group from deciding.
        means = {task: 1 - (1 - FLAT_CHANCE) * self._flat[task] / (seen + 1) for task, seen in self._seen.items()}
        return means[row.task] / max(means.values())
