"""The learner as a Ray actor: a shell round the inbox and the trainer."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import ray

from common.config import Config
from common.errors import InputError
from common.files import atomically
from common.frozen import FILE_NAME, FrozenTokenizer
from common.hardware import Hardware
from common.messages import Likelihood, StepResult, WeightUpdate
from common.run_layout import archive_path, checkpoint_path
from common.trajectory import from_table
from learner.inbox import Inbox


@ray.remote(concurrency_groups={"inbox": 1})  # type: ignore[call-overload]  # Ray's annotations lack this option
class LearnerActor:
    def start(
        self, config: Config, tokenizer_actor: Any, hardware: Hardware, max_length: int, step: int, supervised: bool
    ) -> str | None:
        """Loads the weights of `step`. Returns why prefixes cannot be shared, if they cannot."""
        from learner.trainer import Trainer  # here, so that the run loop can name this class without loading torch

        hardware.prepare()
        self._run, self._hardware = config.run, hardware
        self._tokenizer: FrozenTokenizer = ray.get(tokenizer_actor.frozen.remote())
        if step:
            self._require_folder()
        resume = checkpoint_path(config.run.dir, step) if step else None
        self._trainer = Trainer(config, self._tokenizer, hardware.device, max_length, resume, supervised)
        self._inbox = Inbox(self._tokenizer, config.train.groups_per_step, step + 1)
        return self._trainer.policy.why_unshared

    def begin(self) -> None:
        self._require_folder()
        self._trainer.save_start()

    @ray.method(concurrency_group="inbox")
    def push(self, table: Any) -> None:
        """Ray has fetched the table by now, so returning is the acknowledgement."""
        self._inbox.put(table)

    def train_step(self) -> StepResult:
        groups, table = self._inbox.take(self._run.timeout_s)
        started = time.perf_counter()
        result = self._trainer.step(groups)
        self._hardware.release_memory()
        with atomically(archive_path(self._run.dir, self._trainer.version)) as partial:
            pq.write_table(table, partial, compression="zstd")
        return replace(result, metrics=result.metrics | {"time/learner": time.perf_counter() - started})

    def probe(self, table: Any, sampler: str) -> dict[str, float | None]:
        return self._trainer.probe(from_table(table, self._tokenizer), sampler)

    def measure(self, tables: list[Any]) -> Likelihood:
        return self._trainer.measure([from_table(table, self._tokenizer) for table in tables])

    def publish(self) -> WeightUpdate:
        with tempfile.TemporaryDirectory(prefix="verbatim-weights-") as folder:
            self._trainer.export(Path(folder))
            # As arrays, which receivers read from the object store without a copy.
            files = {path.name: ray.put(np.fromfile(path, np.uint8)) for path in Path(folder).iterdir()}
        return WeightUpdate(self._trainer.version, self._tokenizer.fingerprint, files)

    def save(self) -> None:
        self._trainer.save(checkpoint_path(self._run.dir, self._trainer.version))

    def _require_folder(self) -> None:
        if not (self._run.dir / FILE_NAME).exists():
            raise InputError(f"run.dir: the learner's node cannot see {self._run.dir}; put it on a shared volume")
