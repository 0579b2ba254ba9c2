"""Writes files in a thread, in the order in which they were given, while the learner trains on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


class Writer:
    def __init__(self, buffer_bytes: float = 0) -> None:
        self._buffer_bytes, self._thread = buffer_bytes, ThreadPoolExecutor(1)
        self._queue: deque[tuple[Future, int]] = deque()

    def submit(self, write: Callable[[], T], size: int) -> "Future[T]":
        """It returns once what is still to be written fits the buffer."""
        self._queue.append((future := self._thread.submit(write), size))
        while self._queue and (self._queue[0][0].done() or sum(own for _, own in self._queue) > self._buffer_bytes):
            wait([self._queue.popleft()[0]])
        return future
