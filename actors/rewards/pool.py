"""A rollout actor's reward workers: hands out calls, enforces the timeout, and replaces a worker that is lost."""

import asyncio
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayTaskError

from actors.rewards.retries import Failure, Limits, Throttle
from actors.rewards.worker import Call, Outcome, RewardWorker, Score
from actors.workers import LOST, start_worker
from common.config import ScoringConfig
from common.user_code import UserCode

ASYNC_GRACE_S = 5  # an async function is timed by its worker, unless it blocks the loop


class RewardPool:
    def __init__(
        self,
        rewards: Mapping[str, UserCode],
        columns: Sequence[str],
        config: ScoringConfig,
        replaced: list[str] | None = None,
        limits: Mapping[str, Limits] | None = None,
    ) -> None:
        self._setup = rewards, columns
        self._config, self._replaced = config, [] if replaced is None else replaced
        self._throttles = {name: Throttle((limits or {}).get(name, Limits())) for name in rewards}
        self._async: set[str] = set()
        self._called_singly: set[str] = set()
        self.reads_environments = False  # if so, each episode's is copied for them, which takes time
        self._waiting: deque[tuple[Call, asyncio.Future[Outcome | Failure]]] = deque()
        self._idle: list[ActorHandle] = []
        self._serving: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._idle = await asyncio.gather(*(self._new_worker() for _ in range(self._config.workers)))

    async def score(self, call: Call) -> Outcome:
        """If a group's call fails, its completions are tried one by one, so that a bad one costs only itself."""
        if call.size == 1 or call.reward not in self._called_singly:
            outcome = await self._throttles[call.reward].run(partial(self._attempt, call))
            if isinstance(outcome, Outcome):
                return outcome
            if call.size == 1:
                return Outcome([Score(error=outcome.cause)])
        parts = await asyncio.gather(*map(self.score, call.singles()))
        return Outcome([part.scores[0] for part in parts], [entry for part in parts for entry in part.logged])

    async def _attempt(self, call: Call) -> Outcome | Failure:
        future: asyncio.Future[Outcome | Failure] = asyncio.get_running_loop().create_future()
        self._waiting.append((call, future))
        if self._idle:
            self._serving.add(task := asyncio.create_task(self._serve(self._idle.pop())))
            task.add_done_callback(self._serving.discard)
        return await future

    async def _serve(self, worker: ActorHandle) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            if batch[0][0].reward in self._async:  # these wait rather than compute, so one worker takes them all
                batch += [job for job in self._waiting if job[0].reward in self._async]
                self._waiting = deque(job for job in self._waiting if job[0].reward not in self._async)
            try:
                worker, outcomes = await self._run(worker, [call for call, _ in batch])
                for (_, future), outcome in zip(batch, outcomes, strict=True):
                    future.set_result(outcome)
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error.cause if isinstance(error, RayTaskError) else error)
        self._idle.append(worker)

    async def _run(self, worker: ActorHandle, calls: list[Call]) -> tuple[ActorHandle, list[Outcome | Failure]]:
        timeout = self._config.timeout_s
        grace = ASYNC_GRACE_S if calls[0].reward in self._async else 0
        try:
            return worker, await asyncio.wait_for(worker.score.remote(calls, timeout), timeout + grace)
        except TimeoutError:
            cause = f"no answer within {timeout:g} s"
        except LOST:
            cause = "its process died"
        ray.kill(worker)
        self._replaced.append("reward")
        worker = await self._new_worker()
        if len(calls) == 1:
            return worker, [Failure(cause)]
        outcomes: list[Outcome | Failure] = []
        for call in calls:  # any of them may have been the cause
            worker, outcome = await self._run(worker, [call])
            outcomes += outcome
        return worker, outcomes

    async def _new_worker(self) -> ActorHandle:
        worker, (self._async, self._called_singly, self.reads_environments) = await start_worker(
            RewardWorker, "reward functions", *self._setup
        )
        return worker
