"""Tries a learner and an engine together, as a run uses them but without Ray."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from actors.engines import Engine, EngineSettings, Request, create_engine, serving
from common.config import Config
from common.errors import GapError, RunError
from common.groups import GroupId
from common.hardware import Hardware
from common.messages import Gap
from common.model.source import Source
from common.tokenizer.freezing import freeze
from common.trajectory import Episode, Group, to_sequences
from learner.io.weights import as_bytes
from learner.settings import LearnerSettings
from learner.trainer import Trainer
from verbatim.commands.doctor import random_model
from verbatim.commands.doctor.findings import Finding
from verbatim.commands.doctor.trials import Setup

TAGS = [f"<tag{index}>" for index in range(32)]  # so many that their rows matter to every token's logprob
# Samples and their length. In bf16 the guard judges no fewer than 1,000 tokens.
SAMPLES = {"float32": (2, 8), "bfloat16": (16, 80)}


def try_kernels(setup: Setup, folder: Path) -> Iterator[Finding]:
    with closing(Pair(Setup("torch", setup.device, setup.dtype), folder, lora=True, fused_kernels=True)) as pair:
        pair.send(pair.export())
        gap = pair.step()
        if pair.trainer.warnings:
            remedy = "Runs work, but more slowly. The compiler needs Triton, a C compiler and Python's headers."
            yield Finding("kernels", "warn", "; ".join(pair.trainer.warnings), remedy, gap)
        else:
            yield pair.passed("kernels", "the learner's fused kernels compiled, and took a step", gap)


def try_adapter(setup: Setup, folder: Path) -> Iterator[Finding]:
    with closing(Pair(setup, folder, lora=True)) as pair:
        yield Finding("engine", "pass", f"{pair.engine.name} started on {setup.device} in {setup.dtype}")
        yield _about_vllm(pair.engine, setup)
        pair.send(start := pair.export())
        yield pair.passed("logprob_gap", "the learner scored the engine's samples", pair.gap())
        pair.step()
        if pair.stops_at(start):
            yield Finding("guard", "pass", "it stopped an engine that was left with stale weights on purpose")
        else:
            remedy = "An update that is lost would go unnoticed, and the next check proves nothing. Please report this."
            yield Finding("guard", "fail", "it did not notice an engine with stale weights", remedy)
        pair.send(pair.export())
        yield pair.passed("adapter", "a trained adapter and its tag rows reached the engine", pair.gap())


def try_whole_weights(setup: Setup, folder: Path) -> Iterator[Finding]:
    with closing(Pair(setup, folder, lora=False)) as pair:
        pair.send(start := pair.export())
        pair.step()
        if not pair.stops_at(start):
            raise RunError("the guard did not notice an engine with stale weights")
        pair.send(pair.export())
        yield pair.passed("whole_weights", "all of a trained model's weights reached the engine", pair.gap())


def _about_vllm(engine: Engine, setup: Setup) -> Finding:
    if engine.name == "vllm":
        return Finding("vllm", "pass", "it is the engine in the checks below")
    if setup.engine == "torch":
        return Finding("vllm", "not tried", "the torch engine was asked for", "Leave out --engine.")
    reason = f"this build cannot run on {setup.device}" if find_spec("vllm") else "it is missing"
    return Finding("vllm", "not tried", reason, "On a GPU, install the `vllm` extra, which samples faster.")


class Pair:
    """A learner and an engine on one random model with tags."""

    def __init__(self, setup: Setup, folder: Path, lora: bool, fused_kernels: bool = False) -> None:
        self._folder, self._dtype = folder, setup.dtype
        random_model.write(folder / "model")
        config = _config(setup, folder, lora, fused_kernels)
        hardware, source = Hardware(setup.device), Source.of(config.model)
        frozen, length = freeze(source), random_model.MAX_LENGTH
        self._prompt = (*frozen.tags.values(), 1, 2, 3)
        serving.prepare_environment(hardware, 1)
        self.trainer = Trainer(LearnerSettings.of(config, "train", source, length), frozen, setup.device)
        settings = EngineSettings.of(config.model, config.rollout, frozen, length, lends_cache=True)

        async def start() -> Engine:  # with no stop IDs, every sample has its whole length
            return create_engine(replace(settings, hardware=hardware, stop_ids=()))

        self._runner = asyncio.Runner()
        self.engine = self._runner.run(start())

    def close(self) -> None:
        self.engine.close()
        self._runner.close()

    def export(self) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for name, content in self.trainer.export():
            (folder / name).write_bytes(as_bytes(content))
        return folder

    def send(self, weights: Path) -> None:
        """As on a shared GPU, they arrive while the engine's cache is released."""
        self._runner.run(self.engine.release_cache())
        self._runner.run(self.engine.load(weights, self.trainer.version))
        self._runner.run(self.engine.restore_cache())

    def step(self) -> float | None:
        """Trains on the engine's samples, and returns their gap."""
        return (self.trainer.step([self._sample()]).gap or Gap()).mean

    def gap(self) -> float | None:
        """It raises if the guard would stop a run."""
        return self.trainer.probe([self._sample()], f"the {self.engine.name} engine").mean

    def stops_at(self, stale: Path) -> bool:
        """The control: the engine gets the new version's number with these weights."""
        self.send(stale)
        try:
            self.gap()
        except GapError:
            return True
        return False

    def passed(self, check: str, message: str, gap: float | None) -> Finding:
        return Finding(
            check, "pass", f"{message}: a gap of {gap:.1e}, of {self.trainer.gap_limit.mean:g} allowed", gap=gap
        )

    def _sample(self) -> Group:
        count, length = SAMPLES[self._dtype]
        request = Request(self._prompt, tuple(range(count)), length, self.trainer.settings.temperature)
        samples = self._runner.run(self.engine.generate(request))
        episodes = (Episode(to_sequences([s.as_turn(self._prompt)]), index % 2) for index, s in enumerate(samples))
        return Group(GroupId(self.trainer.version + 1, 0), 0, tuple(episodes))


def _config(setup: Setup, folder: Path, lora: bool, fused_kernels: bool) -> Config:
    count, length = SAMPLES[setup.dtype]
    model = {"name": str(folder / "model"), "tags": TAGS, "dtype": setup.dtype}
    # The temperature is not 1, so that an engine which leaves it out of its logprobs is found.
    rollout = {"engine": setup.engine, "temperature": 0.7, "max_tokens": length, "max_sequences": count}
    small_share = {"cache_gb": 0.05, "vllm": {"gpu_memory_utilization": 0.05}}
    return Config.model_validate(
        {
            "model": model if lora else model | {"lora": None},
            "data": {"train": "unused"},
            "rollout": rollout | small_share,
            # One step must move the weights far beyond rounding.
            "train": {"steps": 1, "lr": 0.1 if lora else 0.02, "tag_lr": 0.15, "fused_kernels": fused_kernels},
            "run": {"dir": folder / "unused"},
        }
    )
