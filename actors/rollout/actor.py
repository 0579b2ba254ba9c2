"""A rollout actor: an engine and its reward workers, pushing finished groups to the learner."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from actors.delivery import push
from actors.engines import EngineSettings, can_use_vllm, create_engine, serving
from actors.rewards.pool import RewardPool
from actors.rollout.tasks import GroupReport, GroupTask
from actors.teacher.actor import TeacherPool
from actors.tools.pool import ToolPool
from actors.tools.worker import Toolkit
from actors.user_code import UserCode
from common.config import Config, RolloutConfig
from common.groups import GroupId
from common.hardware import Hardware
from common.messages import Bucket
from common.model.source import Source
from common.trajectory import Episode, Group, to_table


@ray.remote
class RolloutActor:
    def __init__(self, config: Config, hardware: Hardware, name: str) -> None:
        self._config, self._hardware = config, hardware
        self._scratch = serving.new_scratch(f"rollout-{name}")
        self._replaced: list[str] = []  # workers, since the last report
        self._adapter: Path | None = None
        self._arriving: Path | None = None
        self._engine: Any = None
        self._teacher: str | None = None  # its tokenizer's fingerprint
        serving.prepare_environment(config.rollout, hardware)

    async def gpu_bytes(self) -> int:
        return self._hardware.gpu_bytes()

    async def has_vllm(self) -> bool:
        return can_use_vllm(self._hardware)

    async def load_code(self, rewards: Mapping[str, UserCode], toolkit: Toolkit, columns: Sequence[str]) -> None:
        # Copying an environment takes time, so it is done only if a reward may read it.
        may_read = any("environments" in code.text() for code in rewards.values() if code.files) or any(
            not (code.files or code.source.startswith("actors.")) for code in rewards.values()
        )
        self._copies_environment = bool(toolkit.environments) and may_read
        columns = [*columns, *["environments"] * self._copies_environment]
        self._rewards = RewardPool(rewards, columns, self._config.scoring, self._scratch / "code", self._replaced)
        self._tools = ToolPool(toolkit, self._config.episode.timeout_s, self._scratch / "code", self._replaced)
        await asyncio.gather(
            *(pool.start() for pool, used in ((self._rewards, rewards), (self._tools, toolkit)) if used)
        )

    async def start(
        self,
        tokenizer_actor: Any,
        learner: Any,
        max_length: int,
        rollout: RolloutConfig,
        faculty: TeacherPool | None = None,
        lends_cache: bool = False,
    ) -> str:
        """`rollout` has the cache's size, if that had to be planned. Returns the engine's name."""
        from actors.rollout.groups import Player
        from actors.rollout.rollouts import Dialogue  # here, so that the run loop loads no transformers
        from actors.teacher.scorer import Grader
        from common.chat.parsing import Parser
        from common.tokenizer.tokenizer import Tokenizer

        self._learner = learner
        self._tokenizer = tokenizer = Tokenizer(await tokenizer_actor.frozen.remote())
        config, frozen, source = self._config, tokenizer.frozen, Source.of(self._config.model)
        settings = EngineSettings(
            source.base, rollout, self._hardware, frozen.id_count, tokenizer.stop_ids, max_length, frozen.rows_needed
        )
        if learner:
            self._engine = create_engine(replace(settings, lends_cache=lends_cache))
        else:
            self._engine = await serving.serve_as_it_is(source, settings, frozen, self._scratch)
        self._watch = asyncio.create_task(serving.end_with(self._engine))
        grader = None
        if faculty:
            teacher = Tokenizer(await tokenizer_actor.frozen.remote("teacher"))
            grader, self._teacher = Grader(config, tokenizer, teacher, faculty), teacher.frozen.fingerprint
        dialogue = None
        if config.has_turns:
            dialogue = Dialogue(
                config.episode, tokenizer, Parser(tokenizer), self._tools, max_length, self._copies_environment
            )
        self._player = Player(config, tokenizer, self._engine, self._rewards, dialogue, grader)
        return self._engine.name

    async def start_over(self, code: tuple[Any, ...], *arguments: Any) -> None:
        await self.load_code(*code)
        await self.start(*arguments)

    async def collect(self, tasks: Sequence[GroupTask]) -> AsyncIterator[tuple[GroupId, GroupReport]]:
        """Each group's report, once the learner has the group. One that will be refilled is not sent."""

        async def deliver(task: GroupTask) -> tuple[GroupId, GroupReport]:
            group, report = await self._player.play(task)
            if not (task.may_refill and report.is_flat):
                await push(self._learner, to_table(group, self._tokenizer.frozen.fingerprint, self._teacher))
            replaced, self._replaced[:] = tuple(self._replaced), []
            return task.id, replace(report, replaced=replaced)

        for delivered in asyncio.as_completed([asyncio.create_task(deliver(task)) for task in tasks]):
            yield await delivered

    async def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        return [report for _, report in await asyncio.gather(*map(self._player.play, tasks))]

    @ray.method(num_returns=2)
    async def probe(self, tasks: Sequence[GroupTask]) -> tuple[int, list[pa.Table]]:
        """The first value tells the run loop how many tokens were sampled, without the tokens."""
        tokens, tables = 0, []
        for task, (prompt, samples) in zip(tasks, await asyncio.gather(*map(self._player.sample, tasks)), strict=True):
            episodes = tuple(Episode((sample.as_row(prompt),)) for sample in samples)
            tables.append(to_table(Group(task.id, task.row.id, episodes), self._tokenizer.frozen.fingerprint))
            tokens += sum(episode.sampled_tokens for episode in episodes)
        return tokens, tables

    async def receive(self, bucket: Bucket) -> None:
        """Sampling goes on while the weights gather in a folder on this node, until the engine loads it."""
        self._tokenizer.frozen.require(bucket.fingerprint, f"version {bucket.version} of the weights")
        folder = self._arriving = self._arriving or Path(tempfile.mkdtemp(dir=self._scratch))
        await asyncio.to_thread(_append, folder, bucket)
        if bucket.is_last:
            await self._engine.load(folder, bucket.version)
            unused, self._adapter = (self._adapter, folder) if self._config.model.lora else (folder, None)
            self._arriving = None
            if unused:
                await asyncio.to_thread(shutil.rmtree, unused)

    async def release_cache(self) -> None:
        await self._engine.release_cache()

    async def restore_cache(self) -> None:
        await self._engine.restore_cache()

    async def forget_weights(self) -> None:
        await self._engine.forget_weights()

    async def pause(self) -> None:
        await self._engine.pause()

    async def transfer(self, method: str, *arguments: Any) -> None:
        await self._engine.transfer(method, *arguments)

    async def resume(self, version: int) -> None:
        await self._engine.resume(version)

    async def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._engine:
            self._watch.cancel()
            self._engine.close()


def _append(folder: Path, bucket: Bucket) -> None:
    for name, piece in bucket.pieces:
        with (folder / name).open("ab") as file:
            file.write(piece.data)
