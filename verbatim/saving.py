"""Saves checkpoints, one at a time. The run waits for a copy to host memory, and a thread waits for the files."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from common.config import RunConfig
from common.errors import StoreError, VerbatimError
from common.store import RunStore
from verbatim.best import Best
from verbatim.runtime import stopping

if TYPE_CHECKING:
    from verbatim.runtime.learner import Learner


class Saver:
    def __init__(self, settings: RunConfig, learner: "Learner", best: Best) -> None:
        self._settings, self._learner, self._best, self._store = settings, learner, best, RunStore(settings.dir)
        self._thread, self._last_time, self._last_step = ThreadPoolExecutor(1), time.monotonic(), 0
        self._saving: Future[None] | None = None
        self.saved_step = self._store.saved_step  # known even while the store is away

    def is_due(self, step: int) -> bool:
        seconds = self._settings.checkpoint_every_s
        is_time = seconds is not None and time.monotonic() - self._last_time >= seconds and not self._saving
        return is_time or step % self._settings.checkpoint_every == 0 or self._best.is_at(step, self._last_step)

    @stopping.deferred()
    def begin(self) -> None:
        self.wait()
        if finish := self._learner.snapshot(self._store):
            self._saving = self._thread.submit(self._finish, finish, self._learner.version)
            self._last_time, self._last_step = time.monotonic(), self._learner.version

    def wait(self) -> None:
        """Until the checkpoint under way counts. It raises if that failed."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def check(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def _finish(self, finish: Callable[[], None], step: int) -> None:
        try:
            finish()
        except VerbatimError as error:
            if not isinstance(error, StoreError):
                self._store.prune()  # what was written of it may have filled the disk
            raise
        self.saved_step = step
        self._best.record()  # which keeps it from being pruned
        self._store.prune(self._settings.keep_checkpoints)
