"""What every actor with an engine does, whether it samples or teaches."""

import asyncio
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from actors.engines import Engine, EngineSettings, can_use_vllm, create_engine
from common.hardware import Hardware
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer


class EngineActor:
    _engine: Engine

    def __init__(self, hardware: Hardware, tensor_parallel: int, name: str) -> None:
        self._hardware = hardware
        self._scratch = Path(tempfile.gettempdir(), f"verbatim-{name}")
        shutil.rmtree(self._scratch, ignore_errors=True)  # what the actor that this one replaces left
        self._scratch.mkdir(0o700)
        self._watch: asyncio.Task[None] | None = None
        prepare_environment(hardware, tensor_parallel)

    async def gpu_bytes(self) -> int:
        return self._hardware.gpu_bytes()

    async def has_vllm(self) -> bool:
        return can_use_vllm(self._hardware)

    async def engine(self, method: str, *arguments: object) -> None:
        """Calls a method of the engine that the actor has nothing to add to."""
        await getattr(self._engine, method)(*arguments)

    async def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if self._watch:
            self._watch.cancel()
            self._engine.close()

    async def _start_engine(self, settings: EngineSettings, frozen: FrozenTokenizer, fixed: Source | None) -> str:
        """Returns its name. `fixed` is a model that nobody will send weights for, so it gets its own adapter."""
        from common.model.adapters import Adapter  # here, so that the run loop loads no torch

        if fixed:
            fixed.verify()
        if fixed and fixed.is_adapter:
            Adapter.read(fixed, frozen.row_ids).write_for_engine(self._scratch / "adapter")
        self._engine = create_engine(replace(settings, hardware=self._hardware))
        if fixed and fixed.is_adapter:
            await self._engine.load(self._scratch / "adapter", 0)
        self._watch = asyncio.create_task(self._end_with_the_engine())
        return self._engine.name

    async def _end_with_the_engine(self) -> None:
        """A call into a dead engine may never return. The actor's own death ends them all, and gets it replaced."""
        await self._engine.until_dead()
        os._exit(1)


def prepare_environment(hardware: Hardware, tensor_parallel: int) -> None:
    """vLLM reads these when it is imported. Its defaults suit a server that has the machine to itself."""
    for variable, value in {"NO_USAGE_STATS": "1", "LOGGING_LEVEL": "WARNING", "HOST_IP": "127.0.0.1"}.items():
        os.environ.setdefault(f"VLLM_{variable}", value)
    if hardware.threads:
        os.environ["OMP_NUM_THREADS"] = str(max(1, hardware.threads // tensor_parallel))
