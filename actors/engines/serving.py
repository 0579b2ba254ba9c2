"""What an actor with an engine does at its start, whether it samples or teaches."""

import os
import shutil
import tempfile
from pathlib import Path

from actors.engines import Engine, EngineSettings, create_engine
from common.config import RolloutConfig
from common.hardware import Hardware
from common.model.source import Source
from common.tokenizer.frozen import FrozenTokenizer


def new_scratch(name: str) -> Path:
    scratch = Path(tempfile.gettempdir(), f"verbatim-{name}")
    shutil.rmtree(scratch, ignore_errors=True)  # what the actor that this one replaces left
    scratch.mkdir(0o700)
    return scratch


def prepare_environment(rollout: RolloutConfig, hardware: Hardware) -> None:
    """vLLM reads these when it is imported. Its defaults suit a server that has the machine to itself."""
    for variable, value in {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "WARNING",
        "VLLM_HOST_IP": "127.0.0.1",
    }.items():
        os.environ.setdefault(variable, value)
    if hardware.threads:
        os.environ["OMP_NUM_THREADS"] = str(max(1, hardware.threads // rollout.tensor_parallel))


async def serve_as_it_is(source: Source, settings: EngineSettings, frozen: FrozenTokenizer, scratch: Path) -> Engine:
    """For a model that nobody will send weights for: it gets its own adapter, if it has one."""
    from common.model.adapters import Adapter  # here, so that the run loop loads no torch
    from common.model.weight_files import digest

    if source.adapter:
        source.verify(digest(source.base))
        Adapter.read(source, frozen.row_ids).write_for_engine(scratch / "adapter")
    else:
        source.verify(None)
    engine = create_engine(settings)
    if source.adapter:
        await engine.load(scratch / "adapter", 0)
    return engine


async def end_with(engine: Engine) -> None:
    """A call into a dead engine may never return. The actor's own death ends them all, and gets it replaced."""
    await engine.until_dead()
    os._exit(1)
