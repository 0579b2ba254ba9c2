"""The logs of a run in object storage. An object cannot be appended to, so they grow on this machine's disk."""

import logging
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common import locks
from common.errors import VerbatimError
from common.locks import Lease
from common.urls import Url

BYTES_PER_S = 100_000  # a log is sent whole, so a long one is sent less often


class Spool:
    """The run's one writer has it, and keeps its lease alive through it."""

    def __init__(self, run: Url, lease: Lease, folder: Path) -> None:
        self.lease, self.folder, self._run = lease, folder, run
        self._sent: dict[Path, tuple[tuple[int, int], float]] = {}  # each file's state then, and when that was
        self._sending, self._ended = threading.Lock(), threading.Event()
        self._failure: VerbatimError | None = None

    @classmethod
    @contextmanager
    def opened(cls, run: Url, lease: Lease, logs: Iterable[str]) -> Iterator["Spool"]:
        with tempfile.TemporaryDirectory(prefix="verbatim-logs-") as folder:
            spool = cls(run, lease, Path(folder))
            threads = [spool._repeat(lease.renew)]
            try:
                for name in logs:
                    with suppress(FileNotFoundError):
                        (spool.folder / name).write_bytes((run / name).read_bytes())
                threads.append(spool._repeat(lambda: spool.upload(is_paced=True)))
                yield spool
            finally:
                try:
                    spool.upload()
                except VerbatimError as error:
                    logging.getLogger(__name__).warning(f"warning: the last lines of the logs are not stored: {error}")
                finally:
                    spool._ended.set()
                if not spool._failure:
                    threads[0].join()
                    lease.token.remove()

    def check(self) -> None:
        """Raises what went wrong in the background."""
        if self._failure:
            raise self._failure

    def upload(self, is_paced: bool = False) -> None:
        self.check()
        with self._sending:
            for path in filter(Path.is_file, self.folder.rglob("[!.]*")):
                status, (sent, then) = path.stat(), self._sent.get(path, (None, 0))
                is_due = not is_paced or time.monotonic() - then >= status.st_size / BYTES_PER_S
                if is_due and (state := (status.st_size, status.st_mtime_ns)) != sent:
                    self.lease.require_held()
                    (self._run / path.relative_to(self.folder)).write_bytes(path.read_bytes())
                    self._sent[path] = state, time.monotonic()

    def _repeat(self, action: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            try:
                while not self._ended.wait(locks.RENEW_S):
                    with suppress(FileNotFoundError):  # a log that was removed meanwhile
                        action()
            except VerbatimError as error:
                self._failure = error

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        return thread
