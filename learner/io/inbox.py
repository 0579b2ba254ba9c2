"""Holds the groups of every step that has been admitted, whatever order they arrive in."""

import threading

import pyarrow as pa

from common.errors import RunError
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group, from_table


class Inbox:
    def __init__(
        self,
        tokenizer: FrozenTokenizer,
        groups_per_step: int,
        step: int,
        max_staleness: int = 0,
        teacher: FrozenTokenizer | None = None,
    ) -> None:
        self._tokenizer, self._teacher = tokenizer, teacher
        self._size, self._step, self._ahead = groups_per_step, step, max_staleness
        self._groups: dict[tuple[int, int], tuple[Group, pa.Table]] = {}  # by step and slot
        self._lock = threading.Lock()

    def put(self, table: pa.Table) -> None:
        """Never waits. A slot holds one group: the last to arrive, which is the one that the run loop hears of."""
        group = from_table(table, self._tokenizer, self._teacher)
        step, slot, _ = group.id
        with self._lock:
            if step > self._step + self._ahead or not 0 <= slot < self._size:
                raise RunError(f"group {group.id} was refused: it is not one of those admitted at step {self._step}")
            if step >= self._step:
                self._groups[step, slot] = group, table

    def take(self) -> tuple[list[Group], pa.Table]:
        """The next step's groups in ID order, and the same as one table."""
        with self._lock:
            keys = [(self._step, slot) for slot in range(self._size)]
            if missing := [str(slot) for step, slot in keys if (step, slot) not in self._groups]:
                raise RunError(f"step {self._step}: the groups of slots {', '.join(missing)} did not arrive")
            groups, tables = zip(*map(self._groups.pop, keys), strict=True)
            self._step += 1
        return list(groups), pa.concat_tables(tables)
