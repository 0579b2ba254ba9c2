"""Holds the groups of every step that has been admitted, whatever order they arrive in."""

import threading
from collections.abc import Sequence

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
        self._begun: set[tuple[int, int]] = set()
        self._lock = threading.Lock()

    def put(self, table: pa.Table) -> None:
        """Never waits. A slot holds one group: the last to arrive, which is the one that the run loop hears of."""
        group = from_table(table, self._tokenizer, self._teacher)
        step, slot, _ = group.id
        with self._lock:
            if step > self._step + self._ahead or not 0 <= slot < self._size:
                raise RunError(f"group {group.id} was refused: it is not one of those admitted at step {self._step}")
            if step >= self._step and (step, slot) not in self._begun:
                self._groups[step, slot] = group, table

    def begin(self, slots: Sequence[int]) -> list[Group]:
        """These groups of the next step, which no later arrival replaces."""
        with self._lock:
            self._begun.update(keys := [(self._step, slot) for slot in slots])
            return [self._groups[key][0] for key in keys]

    def take(self) -> tuple[list[Group], pa.Table]:
        """The next step's groups in ID order, and the same as one table."""
        with self._lock:
            keys = [(self._step, slot) for slot in range(self._size)]
            if missing := [str(slot) for step, slot in keys if (step, slot) not in self._groups]:
                raise RunError(f"step {self._step}: the groups of slots {', '.join(missing)} did not arrive")
            groups, tables = zip(*map(self._groups.pop, keys), strict=True)
            self._step, self._begun = self._step + 1, set()
        return list(groups), pa.concat_tables(tables, promote_options="default")
