"""Waits out an outage of object storage, which is never taken for an absent or a damaged file."""

import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from common.errors import InputError, StoreError

PATIENCE_S, LONGEST_PAUSE_S = 600, 5
# Trying again does not mend these. Arrow has one type for every failure, and gives AWS's name for it in the text.
REFUSALS = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|status (301|40[0-7])"
)

T = TypeVar("T")


@dataclass
class Outage:
    """All the requests of a process share one, so that each in a queue does not wait the whole time anew."""

    began: float = math.inf
    last_failure: float = -math.inf
    no_patience_until: float = -math.inf

    def give_up(self) -> None:
        """For a run that must stop at once. It lasts while that winds up, as the program may go on to another."""
        self.no_patience_until = time.monotonic() + 60

    def note_failure(self, sent: float) -> None:
        if sent - self.last_failure > 4 * LONGEST_PAUSE_S:
            self.began = sent
        self.last_failure = time.monotonic()


outage = Outage()


def patiently(request: Callable[[], T], place: object) -> T:
    first, pause = time.monotonic(), 0.5
    while True:
        sent = time.monotonic()
        try:
            answer = request()
        except OSError as error:
            if error.errno:  # there is no such object, or it is this machine's own disk that failed
                raise
            if REFUSALS.search(cause := " ".join(str(error).split())[-300:]):
                raise InputError(f"{place}: the store refused. Check the bucket and AWS_* ({cause})") from None
            outage.note_failure(sent)
            if (waited := time.monotonic() - min(first, outage.began)) > PATIENCE_S or sent < outage.no_patience_until:
                raise StoreError(f"{place}: the store has not answered in {waited:.0f} s ({cause})") from None
            if pause < 1:
                logging.getLogger(__name__).warning(f"warning: {place}: trying again for {PATIENCE_S} s ({cause})")
            time.sleep(pause := min(2 * pause, LONGEST_PAUSE_S))
        else:
            outage.last_failure = -math.inf
            return answer
