"""A rollout actor: an engine and its reward workers, pushing finished groups to the learner."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from actors.engines import EngineSettings, create_engine
from actors.reward_pool import RewardPool
from actors.tasks import GroupReport, GroupTask
from actors.tool_pool import ToolPool
from actors.tool_worker import Toolkit
from actors.user_code import UserCode
from common.config import Config
from common.hardware import Hardware
from common.messages import WeightUpdate
from common.source import Source
from common.trajectory import Episode, Group, to_table


@ray.remote
class RolloutActor:
    def __init__(self, config: Config, hardware: Hardware) -> None:
        self._config, self._hardware = config, hardware
        self._scratch = Path(tempfile.mkdtemp(prefix="verbatim-rollout-"))
        self._weights: Path | None = None
        self._engine: Any = None
        # vLLM reads these when it is imported. Its defaults suit a server that has the machine to itself.
        for name, value in {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_LEVEL": "WARNING",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_CPU_KVCACHE_SPACE": "2",
        }.items():
            os.environ.setdefault(name, value)
        if hardware.threads:
            os.environ["OMP_NUM_THREADS"] = str(hardware.threads)

    async def load_code(self, rewards: Mapping[str, UserCode], toolkit: Toolkit, columns: Sequence[str]) -> None:
        # Copying an environment takes time, so it is done only if a reward may read it.
        may_read = any("environments" in code.text() for code in rewards.values() if code.files) or any(
            not (code.files or code.source.startswith("actors.")) for code in rewards.values()
        )
        self._copies_environment = bool(toolkit.environments) and may_read
        columns = [*columns, *["environments"] * self._copies_environment]
        self._rewards = RewardPool(rewards, columns, self._config.scoring, self._scratch / "code")
        self._tools = ToolPool(toolkit, self._config.episode.timeout_s, self._scratch / "code")
        await asyncio.gather(
            *(pool.start() for pool, used in ((self._rewards, rewards), (self._tools, toolkit)) if used)
        )

    async def start(self, tokenizer_actor: Any, learner: Any, max_length: int) -> str:
        """Returns the engine's name."""
        from actors.dialogue import Dialogue  # here, so that the run loop loads no transformers
        from actors.episodes import Player
        from common.adapters import Adapter
        from common.parsing import Parser
        from common.tokenizer import Tokenizer
        from common.weight_files import digest

        self._learner = learner
        self._tokenizer = tokenizer = Tokenizer(await tokenizer_actor.frozen.remote())
        config, frozen, source = self._config, tokenizer.frozen, Source.of(self._config.model)
        adapter = None
        if not learner:  # nobody will send weights, so the model's own adapter is served
            source.verify(digest(source.base))
            adapter = Adapter.read(source, frozen.row_ids) if source.adapter else None
        self._engine = create_engine(
            EngineSettings(
                source.base,
                config.rollout,
                self._hardware,
                frozen.id_count,
                tokenizer.stop_ids,
                max_length,
                frozen.rows_needed,
            )
        )
        if adapter:
            adapter.write_for_engine(self._scratch / "adapter")
            await self._engine.load(self._scratch / "adapter", 0)
        dialogue = None
        if config.has_turns:
            dialogue = Dialogue(
                config.episode, tokenizer, Parser(tokenizer), self._tools, max_length, self._copies_environment
            )
        self._player = Player(config, tokenizer, self._engine, self._rewards, dialogue)
        return self._engine.name

    async def collect(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        async def deliver(task: GroupTask) -> GroupReport:
            group, report = await self._player.play(task)
            table = self._put(group)  # held until the learner answers, as the object dies with its last reference
            await self._learner.push.remote(table)
            return report

        return await asyncio.gather(*map(deliver, tasks))

    async def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        return [report for _, report in await asyncio.gather(*map(self._player.play, tasks))]

    async def probe(self, task: GroupTask, name: str) -> dict[str, float | None]:
        from actors.episodes import to_row

        prompt, samples = await self._player.sample(task)
        group = Group(task.id, task.row.id, tuple(Episode((to_row(prompt, sample),)) for sample in samples))
        return await self._learner.probe.remote(self._put(group), name)

    async def update(self, weights: WeightUpdate) -> None:
        self._tokenizer.frozen.require(weights.fingerprint, f"version {weights.version} of the weights")
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for name, reference in weights.files.items():
            (folder / name).write_bytes(await reference)
        await self._engine.load(folder, weights.version)
        if self._weights:
            shutil.rmtree(self._weights)
        self._weights = folder

    async def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._engine:
            self._engine.close()

    def _put(self, group: Group) -> "ray.ObjectRef[pa.Table]":
        return ray.put(to_table(group, self._tokenizer.frozen.fingerprint))
