"""Holds the groups of the step that trains next, whatever order they arrive in."""

import threading

import pyarrow as pa

from common.errors import RunError
from common.frozen import FrozenTokenizer
from common.groups import GroupId
from common.trajectory import Group, from_table


class Inbox:
    def __init__(self, tokenizer: FrozenTokenizer, groups_per_step: int, step: int) -> None:
        self._tokenizer = tokenizer
        self._size = groups_per_step
        self._step = step
        self._groups: dict[GroupId, tuple[Group, pa.Table]] = {}
        self._arrival = threading.Condition()

    def put(self, table: pa.Table) -> None:
        """Never waits. A group that was delivered before is acknowledged and dropped."""
        group = from_table(table, self._tokenizer)
        with self._arrival:
            if group.id.step < self._step:
                return
            if group.id not in self._expected():
                raise RunError(f"group {group.id} was refused: it is not one of step {self._step}'s")
            self._groups.setdefault(group.id, (group, table))
            self._arrival.notify_all()

    def take(self, timeout: float) -> tuple[list[Group], pa.Table]:
        """The next step's groups in ID order, and the same as one table."""
        with self._arrival:
            if not self._arrival.wait_for(lambda: len(self._groups) == self._size, timeout):
                missing = ", ".join(str(group) for group in self._expected() if group not in self._groups)
                raise RunError(f"step {self._step}: the groups {missing} did not arrive within {timeout:g} s")
            groups, tables = zip(*(self._groups.pop(group) for group in self._expected()), strict=True)
            self._step += 1
        return list(groups), pa.concat_tables(tables)

    def _expected(self) -> list[GroupId]:
        return [GroupId(self._step, slot) for slot in range(self._size)]
