"""Keeps what a run prints in its folder, as a job's own log goes with its cluster."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

from rich.text import Text

from common.errors import VerbatimError
from verbatim.text import printable


@contextmanager
def copied_to(path: Path) -> Iterator[None]:
    """That includes what Ray relays from the actors, and the error that ends the run."""
    is_open = True

    def keep(text: str) -> None:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        lines = "".join(f"{now} {printable(line)}\n" for line in text.split("\n"))
        if is_open:  # a logging handler may hold on to a stream for good
            with suppress(OSError), path.open("a", encoding="utf-8") as file:  # a full disk is reported by what matters
                file.write(lines)

    try:
        with redirect_stdout(_Tee(sys.stdout, keep)), redirect_stderr(_Tee(sys.stderr, keep)):
            yield
    except Exception as error:
        keep(f"error: {error}" if isinstance(error, VerbatimError) else traceback.format_exc().rstrip())
        raise
    finally:
        is_open = False


class _Tee:
    def __init__(self, stream: TextIO, keep: Callable[[str], None]) -> None:
        self._stream, self._keep, self._lock, self._line = stream, keep, threading.RLock(), ""

    def write(self, text: str) -> int:
        with self._lock:  # what a carriage return writes over, such as the live bar, is left out
            *lines, rest = (self._line + text).replace("\r\n", "\n").split("\n")
            self._line = rest.rpartition("\r")[2]
            for line in lines:
                self._keep(Text.from_ansi(line.rpartition("\r")[2]).plain)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
