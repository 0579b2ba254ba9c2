"""A rollout actor's tool workers: passes calls on, and replaces a process that dies, blocks or cannot stop a call."""

import asyncio
import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from actors.tools.worker import Failure, Toolkit, ToolWorker
from actors.workers import LOST, start_worker
from common.config import EpisodeConfig

MAX_CALLS = 100_000  # at once; Ray's default of 1,000 would make one episode wait for others
GRACE_S = 5  # the worker times each function itself, unless one blocks its loop


@dataclass(eq=False)
class _Worker:
    actor: ActorHandle
    episodes: int = 0
    is_lost: bool = False


class ToolPool:
    def __init__(self, toolkit: Toolkit, config: EpisodeConfig, replaced: list[str] | None = None) -> None:
        self.toolkit, self._config = toolkit, config
        self._replaced = [] if replaced is None else replaced
        self._replacing = asyncio.Lock()
        self._workers: list[_Worker] = []  # those that take new episodes

    async def start(self) -> None:
        self._workers = await asyncio.gather(*(self._new_worker() for _ in range(self._config.workers)))

    async def join(self) -> _Worker:
        async with self._replacing:
            worker = min(self._workers, key=lambda worker: worker.episodes)
        worker.episodes += 1
        return worker

    async def leave(self, worker: _Worker, is_stuck: bool) -> None:
        """A worker with a call that cannot be stopped takes no more episodes, and ends with the last that it has."""
        if is_stuck:
            await self._replace(worker)
        worker.episodes -= 1
        if not worker.episodes and worker not in self._workers:
            ray.kill(worker.actor)

    async def ask(self, worker: _Worker, method: str, *arguments: object) -> Any:
        patience = 2 * self._config.timeout_s + GRACE_S  # `open` and `close` each run two of the user's functions
        try:
            return await asyncio.wait_for(getattr(worker.actor, method).remote(*arguments), patience)
        except RayTaskError as error:
            return Failure("the tool failed", f"the tool worker failed: {error.cause!r:.300}")
        except (TimeoutError, *LOST):
            worker.is_lost = True
            ray.kill(worker.actor)
            await self._replace(worker)
            return Failure("the tool's process was lost", "the tools' process died, or was blocked")

    async def _replace(self, worker: _Worker) -> None:
        async with self._replacing:
            if worker in self._workers:
                self._replaced.append("tool")
                self._workers[self._workers.index(worker)] = await self._new_worker()

    async def _new_worker(self) -> _Worker:
        setup = self.toolkit, self._config.timeout_s
        actor, _ = await start_worker(ToolWorker, "tools", *setup, max_concurrency=MAX_CALLS)
        return _Worker(actor)


class Session:
    """One episode's view of the pool. It stays in one process, and its environment is lost with that process."""

    def __init__(self, pool: ToolPool) -> None:
        self._pool, self._id = pool, uuid.uuid4().hex
        self._home: _Worker | None = None

    @property
    def is_lost(self) -> bool:
        return bool(self._home and self._home.is_lost and self._pool.toolkit.environments)

    async def ask(self, method: str, *arguments: object) -> Any:
        if not self._home or (self._home.is_lost and not self.is_lost):
            self._home = await self._pool.join()
        return await self._pool.ask(self._home, method, self._id, *arguments)

    async def close(self, wants_copy: bool) -> tuple[float | Failure | None, bytes | None]:
        """The environment's own reward, and a copy of it for reward functions."""
        if not self._home:
            return None, None
        closed = await self.ask("close", wants_copy)
        reward, copy, is_stuck = (closed, None, False) if isinstance(closed, Failure) else closed
        await self._pool.leave(self._home, is_stuck)
        return reward, copy
