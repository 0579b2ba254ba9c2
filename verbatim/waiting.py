"""Waits for actors' answers: each wait has a deadline, and each failure becomes a message."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from common.errors import RunError, VerbatimError


class Deadline:
    def __init__(self, doing: str, timeout_s: float) -> None:
        self._doing, self._timeout_s, self._end = doing, timeout_s, time.monotonic() + timeout_s

    def first_of(self, awaited: list[Any], names: str) -> Any:
        """The first of these references or streams that has something."""
        done, _ = ray.wait(awaited, timeout=max(0, self._end - time.monotonic()), fetch_local=False)
        if not done:
            raise RunError(f"{self._doing}: no answer from {names} within run.timeout_s ({self._timeout_s:g} s)")
        return done[0]


Calls = Mapping[str, Any]  # object references, by who was called


@contextmanager
def explained(who: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, VerbatimError):
            raise cause from None
        if "OutOfMemory" in type(cause).__name__:
            raise RunError(
                f"{who} ran out of memory. For the learner, lower train.micro_batch_tokens, keep "
                "train.gradient_checkpointing on, or raise train.ranks; for a rollout actor, or if they share a GPU, "
                f"lower rollout.cache_gb.\n{cause}"
            ) from error
        if isinstance(cause, OSError):
            raise RunError(f"{who} failed: {cause}") from error
        details = re.sub(r"\x1b\[\d+m", "", str(error))  # Ray colours its tracebacks
        raise RunError(f"{who} failed. The same command resumes from the last checkpoint.\n{details}") from error
