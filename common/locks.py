"""One writer for each run: a lock on a file system, and a lease in object storage. See docs/storage.md."""

import fcntl
import logging
import random
import re
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from common.errors import InputError, TakeoverError
from common.urls import Location, Url, is_within

RENEW_S, EXPIRE_S = 5, 30
CLOCK = "clock"

T = TypeVar("T")


@dataclass(frozen=True)
class Lease:
    """An object named GENERATION-RANDOM, which its holder keeps writing. A store may have no conditional write."""

    token: Url

    @classmethod
    def take(cls, folder: Url) -> "Lease | None":
        (folder / CLOCK).write_bytes(b"")  # so that ages do not depend on any node's clock
        files = folder.files()
        now, found = files[folder / CLOCK].modified, {token: files[token] for token in files if _generation(token)}
        if any(now - listed.modified < EXPIRE_S for listed in found.values()):
            return None
        generation = max((_generation(token) for token in found), default=0) + 1
        (lease := cls(folder / f"{generation}-{uuid.uuid4().hex}")).token.write_bytes(b"")
        if set(filter(_generation, folder.iterdir())) - {lease.token, *found}:  # another took it at the same time
            lease.token.remove()
            return None
        for expired in found:
            expired.remove()
        return lease

    def require_held(self) -> None:
        tokens = list(self.token.parent.iterdir())
        if self.token not in tokens or max(map(_generation, tokens)) > _generation(self.token):
            raise TakeoverError(f"run.dir: another process has taken over {self._run}, so this one stops")

    def guard(self, changed: Url) -> None:
        """For `urls.guards`."""
        if is_within(changed, self._run) and not is_within(changed, self.token.parent):
            self.require_held()

    def renew(self) -> None:
        self.require_held()
        self.token.write_bytes(b"")

    @property
    def _run(self) -> Url:
        return self.token.parent.parent


def _generation(token: Url) -> int:
    """It is 0 for an object that is no lease."""
    return int(match[1]) if (match := re.fullmatch(r"(\d+)-[0-9a-f]{32}", token.name)) else 0


@contextmanager
def file_lock(path: Path, timeout_s: float) -> Iterator[None]:
    def take() -> bool:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:  # some network file systems have no locks
            warnings.warn(f"cannot lock {path.parent} ({error.strerror}); start no second run in it", stacklevel=1)
        return True

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise InputError(f"run.dir: cannot use {path.parent} as a folder: {error.strerror}") from None
    with lock:
        wait_for(take, path.parent, timeout_s)
        yield


def wait_for(take: Callable[[], T | None], run: Location, timeout_s: float) -> T:
    end = time.monotonic() + timeout_s
    for attempt in count():
        if held := take():
            return held
        if time.monotonic() >= end:
            break
        if not attempt:
            logging.getLogger(__name__).warning(f"another process holds {run}; waiting up to {timeout_s:g} s for it")
        time.sleep(random.uniform(0.5, 1.5))  # so that two who wait do not keep colliding
    expiry = f", or was until less than {EXPIRE_S} s ago" if isinstance(run, Url) else ""
    raise InputError(f"run.dir: another process is training in {run}{expiry}. Set run.lock_timeout_s to wait for it")
