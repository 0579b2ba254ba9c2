"""A rollout actor's tool or agent workers: passes calls on, and replaces one that dies, blocks or cannot stop."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from actors.tools.worker import Failure, Toolkit, ToolWorker
from actors.workers import LOST, start_worker
from common.config import EpisodeConfig
from common.user_code import Host

MAX_CALLS = 100_000  # at once; Ray's default of 1,000 would make one episode wait for others
GRACE_S = 5  # the worker times each function itself, unless one blocks its loop


@dataclass(eq=False)
class _Worker:
    actor: ActorHandle
    episodes: int = 0
    is_lost: bool = False


class WorkerPool:
    def __init__(
        self, config: EpisodeConfig, kind: type[Host], what: str, setup: Sequence[object], replaced: list[str] | None
    ) -> None:
        """`setup` is what each worker loads. `replaced` gets an entry for each that had to be."""
        self._config, self._start = config, partial(start_worker, kind, what, *setup, max_concurrency=MAX_CALLS)
        self._what = what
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

    async def ask(self, worker: _Worker, method: str, *arguments: object, is_timed: bool = True) -> Any:
        # `open` and `close` each run two of the user's functions.
        patience = 2 * self._config.timeout_s + GRACE_S if is_timed else None
        try:
            return await asyncio.wait_for(getattr(worker.actor, method).remote(*arguments), patience)
        except RayTaskError as error:
            return Failure("the tool failed", f"the tool worker failed: {error.cause!r:.300}")
        except (TimeoutError, *LOST):
            worker.is_lost = True
            ray.kill(worker.actor)
            await self._replace(worker)
            return Failure("the tool's process was lost", f"the process of the {self._what} died, or was blocked")

    async def _replace(self, worker: _Worker) -> None:
        async with self._replacing:
            if worker in self._workers:
                self._replaced.append("tool")
                self._workers[self._workers.index(worker)] = await self._new_worker()

    async def _new_worker(self) -> _Worker:
        return _Worker((await self._start())[0])


class ToolPool(WorkerPool):
    def __init__(self, toolkit: Toolkit, config: EpisodeConfig, replaced: list[str] | None = None) -> None:
        super().__init__(config, ToolWorker, "tools", (toolkit, config.timeout_s), replaced)
        self.toolkit = toolkit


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
