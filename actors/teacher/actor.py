"""A teacher: an engine that scores IDs of its own tokenizer, and never samples or changes."""

from collections.abc import Sequence

import numpy as np
import ray

from actors.engines import Context, EngineSettings
from actors.engines.serving import EngineActor
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer


@ray.remote
class TeacherActor(EngineActor):
    async def start(self, settings: EngineSettings, source: Source, frozen: FrozenTokenizer) -> str:
        frozen.verify()
        self._frozen = frozen
        return await self._start_engine(settings, frozen, source)

    async def score(self, contexts: Sequence[Context], fingerprint: str) -> list[np.ndarray]:
        self._frozen.require(fingerprint, "a request to the teacher")
        return await self._engine.score(contexts)
