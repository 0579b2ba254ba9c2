"""A rollout actor: an engine and its workers for rewards and tools, pushing finished groups to the learner."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import ray
from ray.actor import ActorHandle

from actors.agents.worker import AgentWorker
from actors.delivery import push
from actors.engines import EngineSettings
from actors.engines.serving import EngineActor
from actors.rewards.pool import RewardPool
from actors.rollout.tasks import GroupReport, GroupSettings, GroupTask, TeacherPool
from actors.tools.pool import ToolPool, WorkerPool
from common.groups import GroupId
from common.messages import Bucket
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Episode, Group, to_sequences, to_table


@ray.remote
class RolloutActor(EngineActor):
    _pools: dict[str, tuple[RewardPool, WorkerPool]] | None = None  # by task
    _adapter: Path | None = None  # the folder that the engine reads
    _arriving: Path | None = None

    async def load_code(self, tasks: Mapping[str, GroupSettings]) -> None:
        """The user's functions, which are quick to load and likely to be wrong."""
        self._replaced: list[str] = []  # workers, since the last report
        self._pools, starts = {}, []
        for name, task in tasks.items():
            columns = [*task.columns, "environments"] if task.toolkit.environments else task.columns
            tools: WorkerPool = ToolPool(task.toolkit, task.episode, self._replaced)
            if task.agent:
                columns = [*columns, "results"]
                tools = WorkerPool(task.episode, AgentWorker, "agent", [task.agent], self._replaced)
            rewards = RewardPool(task.rewards, columns, task.scoring, self._replaced, task.limits)
            self._pools[name] = rewards, tools
            starts += [rewards.start()] if task.rewards else []
            starts += [tools.start()] if task.toolkit or task.agent else []
        await asyncio.gather(*starts)

    async def start(
        self,
        tasks: Mapping[str, GroupSettings],
        engine: EngineSettings,
        source: Source,
        learner: ActorHandle,
        teachers: TeacherPool,
        frozen: FrozenTokenizer,
        teacher_frozen: FrozenTokenizer | None = None,
    ) -> str:
        """Without a learner, it serves the model as it is. Returns the engine's name."""
        # Here, so that the run loop loads no transformers.
        from actors.agents.rollout import AgentRollout
        from actors.rollout.episodes import Rollout, ToolLoop, one_turn
        from actors.rollout.groups import GroupRunner
        from actors.teacher.scorer import TeacherScorer
        from common.chat.parsing import Parser
        from common.tokenizer.tokenizer import Tokenizer

        if not self._pools:
            await self.load_code(tasks)
        tokenizer, teacher = Tokenizer(frozen), None
        self._learner, self._frozen, self._keeps_weights = learner, frozen, bool(engine.model.lora)
        self._teacher_fingerprint = teacher_frozen.fingerprint if teacher_frozen else None
        name = await self._start_engine(engine, frozen, None if learner else source)
        if teacher_frozen:
            teacher = TeacherScorer(tokenizer, Tokenizer(teacher_frozen), teachers)
        self._runners: dict[str, GroupRunner] = {}
        for task, (rewards, tools) in (self._pools or {}).items():
            rollout: Rollout = one_turn
            settings, length = tasks[task], engine.max_length
            if settings.agent:
                rollout = await AgentRollout.serving(settings, Parser(tokenizer), tools)
            elif settings.toolkit and isinstance(tools, ToolPool):
                rollout = ToolLoop(settings.episode, Parser(tokenizer), tools, rewards.reads_environments)
            if rollout is not one_turn:
                length = min(length, settings.episode.max_tokens or length)
            self._runners[task] = GroupRunner(settings, tokenizer, self._engine, length, rewards, rollout, teacher)
        return name

    async def collect(self, tasks: Sequence[GroupTask]) -> AsyncIterator[tuple[GroupId, GroupReport]]:
        """Each group's report, once the learner has the group. One that will be refilled is not sent."""

        async def deliver(task: GroupTask) -> tuple[GroupId, GroupReport]:
            group, report = await self._runners[task.example.task].run(task)
            if not (task.may_refill and report.teaches_nothing):
                await push(self._learner, to_table(group, self._frozen.fingerprint, self._teacher_fingerprint))
            replaced, self._replaced[:] = tuple(self._replaced), []
            return task.id, replace(report, replaced=replaced)

        for delivered in asyncio.as_completed([asyncio.create_task(deliver(task)) for task in tasks]):
            yield await delivered

    async def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        runs = (self._runners[task.example.task].run(task) for task in tasks)
        return [report for _, report in await asyncio.gather(*runs)]

    @ray.method(num_returns=2)
    async def probe(self, tasks: Sequence[GroupTask]) -> tuple[int, list[pa.Table]]:
        """The first value tells the run loop how many tokens were sampled, without the tokens."""
        from actors.rollout.episodes import one_turn

        async def sample(task: GroupTask) -> Group:
            recorders, _ = await self._runners[task.example.task].play(task, one_turn)
            return Group(task.id, task.example.id, tuple(Episode(to_sequences(r.turns)) for r in recorders))

        groups = await asyncio.gather(*map(sample, tasks))
        tokens = sum(episode.sampled_tokens for group in groups for episode in group.episodes)
        return tokens, [to_table(group, self._frozen.fingerprint) for group in groups]

    async def receive(self, bucket: Bucket) -> None:
        """Sampling goes on while the weights gather in a folder on this node, until the engine loads it."""
        self._frozen.require(bucket.fingerprint, f"version {bucket.version} of the weights")
        folder = self._arriving = self._arriving or Path(tempfile.mkdtemp(dir=self._scratch))
        await asyncio.to_thread(_append, folder, bucket)
        if bucket.is_last:
            await self._engine.load(folder, bucket.version)
            unused, self._adapter = (self._adapter, folder) if self._keeps_weights else (folder, None)
            self._arriving = None
            if unused:
                await asyncio.to_thread(shutil.rmtree, unused)


def _append(folder: Path, bucket: Bucket) -> None:
    for name, piece in bucket.pieces:
        with (folder / name).open("ab") as file:
            file.write(piece.data)
