"""Limits how many calls of a reward run at once, and tries a failed one again."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Self, TypeVar

from common.user_code import describe

TRANSIENT_RETRIES = 5
LONGEST_WAIT_S = 300
# The base classes in Python and requests, httpx, aiohttp and openai. They go by name, as a client may not be installed.
NO_CONNECTION = {
    *("ConnectionError", "NetworkError", "ConnectTimeout", "RemoteProtocolError"),
    *("ClientConnectionError", "APIConnectionError"),
}

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    """One rollout actor's, for one reward. `RewardConfig` describes them."""

    max_concurrency: int | None = None
    retries: int | None = None
    backoff_s: float = 1


@dataclass(frozen=True)
class Failure:
    cause: str
    is_transient: bool = False
    is_rate_limit: bool = False
    retry_after_s: float = 0

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """It reads the HTTP errors of aiohttp, httpx, requests and urllib, and of the clients built on them."""
        response = getattr(error, "response", error)
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if not isinstance(status, int):
            return cls(describe(error), _is_connection_error(error))
        is_rate_limit = status == HTTPStatus.TOO_MANY_REQUESTS
        wait = _seconds((getattr(response, "headers", None) or {}).get("Retry-After", "0"))
        return cls(describe(error), is_rate_limit or status >= HTTPStatus.INTERNAL_SERVER_ERROR, is_rate_limit, wait)


class Throttle:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._successes = limits, 0
        self._slots = asyncio.Semaphore(limits.max_concurrency) if limits.max_concurrency else nullcontext()

    async def run(self, attempt: Callable[[], Awaitable[T | Failure]]) -> T | Failure:
        limits, failures = self._limits, 0
        while True:
            async with self._slots:
                seen = self._successes
                if not isinstance(result := await attempt(), Failure):
                    self._successes += 1
                    return result
                usual = TRANSIENT_RETRIES if result.is_transient else 0
                if failures >= (usual if limits.retries is None else limits.retries):
                    return result
                backoff = limits.backoff_s * 2**failures * random.uniform(0.5, 1.5)
                wait = min(max(backoff, result.retry_after_s), LONGEST_WAIT_S)
                if result.is_rate_limit:  # it keeps its slot, so that fewer calls reach the server
                    await asyncio.sleep(wait)
            if not result.is_rate_limit:
                await asyncio.sleep(wait)
            # To lose a place at a server that answers our other calls is no failure.
            failures = 0 if result.is_rate_limit and self._successes > seen else failures + 1


def _is_connection_error(error: object) -> bool:
    """It or one of its causes, which urllib calls the reason."""
    chain: list[object] = []
    while isinstance(error, BaseException) and error not in chain:
        chain.append(error)
        error = error.__cause__ or getattr(error, "reason", None)
    return any(kind.__name__ in NO_CONNECTION for link in chain for kind in type(link).__mro__)


def _seconds(retry_after: str) -> float:
    """The header has a number of seconds, or a date."""
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0
