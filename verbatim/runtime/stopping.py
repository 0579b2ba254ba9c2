"""SIGTERM and Ctrl-C ask a run to stop. It does so at its next wait that can be left without losing anything."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_received: list[int] = []
_is_deferred = ContextVar("deferred", default=False)


class Stopped(BaseException):
    """Not an `Exception`, so that nothing takes it for a failure to recover from."""


@contextmanager
def on_signals() -> Iterator[None]:
    """Ends as the signal would have: with `KeyboardInterrupt`, or status 143. A second signal does not wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: object) -> None:
        _received.append(number)
        if len(_received) > 1:
            raise _ending()
        os.write(2, b"stopping: a step that is training will finish and be saved. Signal again to stop at once\n")

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except Stopped:
        raise _ending() from None
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def deferred() -> Iterator[None]:
    token = _is_deferred.set(True)
    try:
        yield
    finally:
        _is_deferred.reset(token)


def check() -> None:
    if _received and not _is_deferred.get():
        raise Stopped


def _ending() -> BaseException:
    return KeyboardInterrupt() if _received[-1] == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
