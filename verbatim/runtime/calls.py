"""Calls actors and waits for their answers: each wait has a deadline, and each failure becomes a message."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError, RayTaskError
from rich.text import Text

from common.errors import LostError, RunError, StallError, VerbatimError
from verbatim.runtime import stopping

POLL_S = 0.5  # for a request to stop
DEATH_NOTICE_S = 5

Actors = dict[str, ActorHandle]  # by the name that messages call them
Calls = Mapping[str, ObjectRef]  # by who was called


def spawn(remote: Any, options: Mapping[str, object], *arguments: object) -> Any:
    """Starts an actor or a task."""
    # Ray's head would keep a record of each call, and grow with every step.
    return remote.options(**options, enable_task_events=False).remote(*arguments)


def each(actors: Actors, method: str, *arguments: object, first: Sequence[object] = ()) -> dict[str, Any]:
    """`first` are further arguments for the first actor alone."""
    return {
        name: getattr(actor, method).remote(*arguments, *(() if index else first))
        for index, (name, actor) in enumerate(actors.items())
    }


class Deadline:
    def __init__(self, doing: str, timeout_s: float) -> None:
        self._doing, self._timeout_s, self._end = doing, timeout_s, time.monotonic() + timeout_s

    def first_of(self, awaited: list[Any], names: str) -> Any:
        """The first of these references or streams that has something."""
        while (left := self._end - time.monotonic()) > 0:
            stopping.check()
            if done := ray.wait(awaited, timeout=min(left, POLL_S), fetch_local=False)[0]:
                return done[0]
        raise StallError(f"{self._doing}: no answer from {names} within run.timeout_s ({self._timeout_s:g} s)")


@contextmanager
def explained(who: str, peers: Calls | None = None) -> Iterator[None]:
    """`peers` are open calls to processes whose death could have caused a failure here."""
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if type(cause) is LostError:
            raise LostError(f"{who}: {cause}") from None
        if isinstance(cause, VerbatimError):
            raise cause from None
        if isinstance(cause, OutOfMemoryError):
            raise LostError(f"{who} was killed, as its node ran out of memory") from error
        if isinstance(cause, RayActorError | ObjectLostError):
            raise LostError(f"{who} was lost. Ray says: {' '.join(str(cause).split())[:500]}") from error
        if "OutOfMemory" in type(cause).__name__:
            raise RunError(
                f"{who} ran out of memory. For the learner, lower train.micro_batch_tokens, keep "
                "train.gradient_checkpointing on, or raise train.ranks; for a rollout actor, or if they share a GPU, "
                f"lower rollout.cache_gb.\n{cause}"
            ) from error
        if isinstance(cause, OSError):
            raise RunError(f"{who} failed: {cause}. The same command resumes from the last checkpoint") from error
        # A rank finds its connection closed before Ray knows that the other end has died.
        if peers and type(cause).__name__ in ("RuntimeError", "DistBackendError", "DistNetworkError"):
            done, _ = ray.wait(list(peers.values()), num_returns=len(peers), timeout=DEATH_NOTICE_S)
            for name in (name for name, reference in peers.items() if reference in done and _has_died(reference)):
                raise LostError(f"{name} was lost") from error
        details = Text.from_ansi(str(error)).plain  # Ray colours its tracebacks
        raise RunError(f"{who} failed. The same command resumes from the last checkpoint.\n{details}") from error


def _has_died(reference: ObjectRef) -> bool:
    try:
        ray.get(reference)
    except RayError as error:
        return isinstance(error, RayActorError | OutOfMemoryError)
    return False
