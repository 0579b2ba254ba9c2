"""A teacher: an engine that scores IDs of its own tokenizer, and never samples or changes."""

import asyncio
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

from actors.engines import Context, EngineSettings, serving
from common.config import Config, RolloutConfig
from common.hardware import Hardware
from common.model.source import Source


@dataclass(frozen=True)
class TeacherPool:
    """The teacher's actors, as the rollout actors see them."""

    actors: Sequence[Any]
    max_length: int  # of what they score, in their tokens


@ray.remote
class TeacherActor:
    def __init__(self, config: Config, hardware: Hardware, name: str) -> None:
        assert config.teacher
        self._teacher, self._ranked, self._hardware = config.teacher, config.distill.top_k_needed, hardware
        self._scratch = serving.new_scratch(f"teacher-{name}")
        self._engine: Any = None
        serving.prepare_environment(config.teacher.rollout, hardware)

    async def gpu_bytes(self) -> int:
        return self._hardware.gpu_bytes()

    async def start(self, tokenizer_actor: Any, max_length: int, rollout: RolloutConfig) -> str:
        self._frozen = frozen = await tokenizer_actor.frozen.remote("teacher")
        frozen.verify()
        source = Source.of(Source.of(self._teacher.model).served())
        # vLLM scores only on its way to sampling a token.
        settings = EngineSettings(
            source.base, rollout, self._hardware, frozen.id_count, (), max_length + 1, frozen.rows_needed, self._ranked
        )
        self._engine = await serving.serve_as_it_is(source, settings, frozen, self._scratch)
        self._watch = asyncio.create_task(serving.end_with(self._engine))
        return self._engine.name

    async def score(self, rows: Sequence[Context], fingerprint: str) -> list[np.ndarray]:
        self._frozen.require(fingerprint, "a request to the teacher")
        return await self._engine.score(rows)

    async def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._engine:
            self._watch.cancel()
            self._engine.close()
