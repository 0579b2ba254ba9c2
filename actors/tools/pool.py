"""A rollout actor's tool worker: passes calls on, and replaces the process if it dies or stops answering."""

import asyncio
import uuid
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayTaskError

from actors.tools.worker import Failure, Toolkit, ToolWorker
from actors.workers import start_worker

MAX_CALLS = 100_000  # at once; Ray's default of 1,000 would make one episode wait for others
GRACE_S = 5  # the worker times each function itself, unless one blocks its loop


class ToolPool:
    def __init__(self, toolkit: Toolkit, timeout: float, scratch: Path, replaced: list[str] | None = None) -> None:
        self.toolkit, self._timeout, self._scratch = toolkit, timeout, scratch
        self._replaced = [] if replaced is None else replaced
        self._replacing = asyncio.Lock()
        self.worker: Any = None

    async def start(self) -> None:
        setup = self.toolkit, self._scratch, self._timeout
        self.worker, _ = await start_worker(ToolWorker, "tools", *setup, max_concurrency=MAX_CALLS)

    async def ask(self, worker: ActorHandle, method: str, *arguments: object) -> Any:
        try:  # `open` and `close` each run two of the user's functions
            return await asyncio.wait_for(getattr(worker, method).remote(*arguments), 2 * self._timeout + GRACE_S)
        except RayTaskError as error:
            return Failure("the tool failed", f"the tool worker failed: {error.cause!r:.300}")
        except (TimeoutError, RayActorError):
            async with self._replacing:
                if worker is self.worker:
                    ray.kill(worker)
                    self._replaced.append("tool")
                    await self.start()
            return Failure("the tool's process was lost", "the tools' process died, or was blocked")


class Session:
    """One episode's view of the pool. An environment lives in one process, and is lost with it."""

    def __init__(self, pool: ToolPool) -> None:
        self._pool, self._id = pool, uuid.uuid4().hex
        self._home = pool.worker if pool.toolkit.environments else None

    @property
    def is_lost(self) -> bool:
        return self._home is not None and self._home is not self._pool.worker

    async def ask(self, method: str, *arguments: object) -> Any:
        return await self._pool.ask(self._home or self._pool.worker, method, self._id, *arguments)
