"""Ctrl-C, SIGTERM and SIGHUP ask a run to stop. It does so at its next wait that can be left without losing a step."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from common.outages import outage

_received: list[int] = []
_postponed: ContextVar[list[Exception] | None] = ContextVar("postponed", default=None)  # a list while deferred


class Stopped(BaseException):
    """Not an `Exception`, so that nothing takes it for a failure to recover from."""


@contextmanager
def on_signals() -> Iterator[None]:
    """Ends as the signal would have: with `KeyboardInterrupt`, or a status of 128 and its number."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def note(number: int, frame: object) -> None:
        if number == signal.SIGHUP and _received:  # a terminal and its shell each send one
            return
        _received.append(number)
        if is_urgent():
            outage.give_up()
            raise _ending()
        with suppress(OSError):  # the terminal may be gone
            os.write(2, b"stopping: a step that is training will finish and be saved. Signal again to stop at once\n")

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers}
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
    """A request to stop, and any failure given to `fail`, waits until the outermost of these blocks is over."""
    if _postponed.get() is not None:
        yield
        return
    failures: list[Exception] = []
    token = _postponed.set(failures)
    try:
        yield
    finally:
        _postponed.reset(token)
    if failures:
        raise failures[0]


def fail(error: Exception) -> None:
    if (failures := _postponed.get()) is None:
        raise error
    failures.append(error)


def check() -> None:
    if _received and _postponed.get() is None:
        raise Stopped


def is_urgent() -> bool:
    """A second signal does not wait for anything."""
    return len(_received) > 1


def _ending() -> BaseException:
    return KeyboardInterrupt() if _received[-1] == signal.SIGINT else SystemExit(128 + _received[-1])
