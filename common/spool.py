"""The logs of a run in object storage. An object cannot be appended to, so they grow on this machine's disk."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common import locks
from common.errors import TakeoverError, VerbatimError
from common.locks import Lease
from common.urls import Url, guards

BYTES_PER_S = 100_000  # a log is sent whole, so a long one is sent less often


class Spool:
    """The run's one writer has it, and keeps its lease alive through it."""

    def __init__(self, run: Url, lease: Lease, folder: Path) -> None:
        self.lease, self.folder, self._run = lease, folder, run
        self._sent: dict[Path, tuple[tuple[int, int], float]] = {}  # each file's state then, and when that was
        self._sending, self._ended = threading.Lock(), threading.Event()
        self._failure: TakeoverError | None = None

    @classmethod
    @contextmanager
    def opened(cls, run: Url, lease: Lease, logs: Iterable[str]) -> Iterator["Spool"]:
        with tempfile.TemporaryDirectory(prefix="verbatim-logs-") as folder:
            spool = cls(run, lease, Path(folder))
            guards.add(lease.guard)
            renewing = spool._repeat(lease.renew)
            try:
                for name in logs:
                    with suppress(FileNotFoundError):
                        (spool.folder / name).write_bytes((run / name).read_bytes())
                spool._repeat(lambda: spool.upload(is_paced=True))
                yield spool
            finally:
                try:
                    spool.upload()
                except VerbatimError as error:
                    logging.getLogger(__name__).warning(f"warning: the last lines of the logs are not stored: {error}")
                finally:
                    spool._ended.set()
                    with spool._sending:  # or an upload that is still being tried would go unguarded
                        guards.remove(lease.guard)
                renewing.join()
                with suppress(VerbatimError):  # it expires by itself
                    lease.token.remove()

    def check(self) -> None:
        """Raises if another process has taken over."""
        if self._failure:
            raise self._failure

    def upload(self, is_paced: bool = False) -> None:
        self.check()
        with self._sending:
            if self._ended.is_set():
                return
            for path in filter(Path.is_file, self.folder.rglob("[!.]*")):
                status, (sent, then) = path.stat(), self._sent.get(path, (None, 0))
                is_due = not is_paced or time.monotonic() - then >= status.st_size / BYTES_PER_S
                if is_due and (state := (status.st_size, status.st_mtime_ns)) != sent:
                    (self._run / path.relative_to(self.folder)).write_bytes(path.read_bytes())
                    self._sent[path] = state, time.monotonic()

    def _repeat(self, action: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not (self._ended.wait(locks.RENEW_S) or self._failure):
                try:
                    action()
                except TakeoverError as error:
                    self._failure = error
                except (VerbatimError, FileNotFoundError):  # the store may be back by the next save, which will tell
                    continue

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        return thread
