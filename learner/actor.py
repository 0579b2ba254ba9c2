"""One rank of the learner as a Ray actor: a shell round the inbox and the trainer.

Every rank gets every call. Groups come to the first alone, and its answer is the learner's.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import ray
from ray.exceptions import GetTimeoutError, RayActorError

from common.config import Config
from common.errors import InputError, LostError, RunError, SuspectGapError
from common.files import atomically
from common.hardware import GB, Hardware
from common.messages import Bucket, Likelihood, StepResult
from common.run_layout import archive_path, checkpoint_path
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import from_table
from learner.io.inbox import Inbox


@ray.remote(concurrency_groups={"inbox": 1})  # type: ignore[call-overload]  # Ray's annotations lack this option
class LearnerActor:
    """It imports what needs torch in its methods, so that the run loop can name this class without loading that."""

    def __init__(self, config: Config, hardware: Hardware, rank: int) -> None:
        self._config, self._hardware, self._rank = config, hardware, rank
        self._buckets: Iterator[tuple[list, bool]] | None = None
        self._meeting: Any = None
        self._nccl: Any = None
        self._table: Any = None  # the groups of the step under way, for the archive

    def gpu_bytes(self) -> int:
        return self._hardware.gpu_bytes()

    def leave_mark(self, token: str) -> Path:
        folder = self._config.run.dir
        try:
            (mark := folder / f".{token}-{self._rank}").touch()
        except OSError as error:
            raise InputError(
                f"run.dir: learner rank {self._rank}, on node {ray.util.get_node_ip_address()}, cannot write to "
                f"{folder}: {error.strerror}. It must be on a volume that every learner's node shares"
            ) from None
        return mark

    def open_meeting(self) -> tuple[str, int]:
        from learner.model.sharding import Rendezvous

        self._meeting = Rendezvous.open(ray.util.get_node_ip_address())
        return self._meeting.host, self._meeting.port

    def start(
        self, tokenizer_actor: Any, address: tuple[str, int] | None, max_length: int, step: int, supervised: bool
    ) -> list[str]:
        """Loads the weights of `step`. Returns warnings."""
        from learner.model.sharding import Ranks, Rendezvous
        from learner.trainer import Trainer

        config, device = self._config, self._hardware.device
        self._hardware.prepare()
        self._tokenizer: FrozenTokenizer = ray.get(tokenizer_actor.frozen.remote())
        ranks = Ranks(self._rank, config.train.ranks)
        if address:
            ranks.join(self._meeting or Rendezvous(*address), device, config.run.timeout_s)
        resume = checkpoint_path(config.run.dir, step) if step else None
        self._trainer = Trainer(config, self._tokenizer, device, max_length, resume, supervised, ranks)
        teacher = ray.get(tokenizer_actor.frozen.remote("teacher")) if config.teacher else None
        self._inbox = Inbox(
            self._tokenizer, config.train.groups_per_step, step + 1, config.train.max_staleness, teacher
        )
        self._hardware.release_memory()
        return self._trainer.warnings

    def begin(self) -> None:
        self._trainer.save_start()

    @ray.method(concurrency_group="inbox")
    def push(self, table: Any) -> None:
        """Ray has fetched the table by now, so returning is the acknowledgement."""
        self._inbox.put(table)

    def train_step(self) -> StepResult:
        """After a result with a suspicion, `settle_step` must follow."""
        started = time.perf_counter()
        groups, self._table = ([], None) if self._rank else self._inbox.take()
        return self._finish(self._trainer.step(groups), started)

    def settle_step(self, held: StepResult) -> StepResult:
        started = time.perf_counter() - (held.metrics["time/learner"] or 0)
        return self._finish(self._trainer.settle(held), started)

    def _finish(self, result: StepResult, started: float) -> StepResult:
        self._hardware.release_memory()
        peak = max(self._trainer.ranks.gather(self._hardware.peak_bytes()))
        if not (self._rank or result.suspicion):
            with atomically(archive_path(self._config.run.dir, self._trainer.version)) as partial:
                pq.write_table(self._table, partial, compression="zstd")
            self._table = None
        own = {"time/learner": time.perf_counter() - started, "memory/learner_peak_gb": peak / GB}
        return replace(result, metrics=result.metrics | own)

    def probe(self, sampler: str, *rounds: Sequence[Any]) -> dict[str, float | None] | None:
        """None if the gap is above the limit, but on too few tokens to say."""
        groups = [from_table(table, self._tokenizer) for tables in rounds for table in tables]
        try:
            return self._trainer.probe(groups, sampler)
        except SuspectGapError:
            return None

    def release_memory(self) -> None:
        self._hardware.release_memory()

    def measure(self, tables: Sequence[Any] = ()) -> Likelihood:
        return self._trainer.measure([from_table(table, self._tokenizer) for table in tables])

    @ray.method(num_returns=2)
    def next_bucket(self) -> tuple[bool, Bucket]:
        """Of the first rank. Whether it is the last is returned apart, so that the run loop fetches no weights."""
        from learner.io.weights import in_buckets

        self._buckets = self._buckets or in_buckets(self._trainer.export())
        pieces, is_last = next(self._buckets)
        if is_last:
            self._buckets = None
        return is_last, Bucket(self._trainer.version, self._tokenizer.fingerprint, pieces, is_last)

    def lend_shards(self) -> None:
        """Of the other ranks, while the first makes its buckets."""
        for _ in self._trainer.export():
            pass

    def has_vllm(self) -> bool:
        return bool(find_spec("vllm"))

    def send_by_nccl(self, rollouts: Sequence[Any], patience_s: float) -> int:
        """Returns the version that was sent."""

        def call(method: str, arguments: list[tuple[Any, ...]]) -> None:
            calls = [actor.transfer.remote(method, *own) for actor, own in zip(rollouts, arguments, strict=True)]
            try:
                ray.get(calls, timeout=patience_s)
            except GetTimeoutError:
                raise RunError(f"the engines did not answer `{method}` within {patience_s:g} s") from None
            except (RayActorError, LostError):
                raise LostError("a rollout actor or its engine was lost") from None

        trainer, host, workers = self._trainer, ray.util.get_node_ip_address(), self._config.rollout.tensor_parallel
        if not self._nccl:
            from learner.io.nccl import Sender

            self._nccl = Sender(trainer.policy.model, trainer.dtype, self._rank, host, call, len(rollouts), workers)
        self._nccl.send()
        return trainer.version

    def save(self) -> None:
        """It copies tensors to the host as they are, a file at a time, so the engines may keep their caches."""
        self._trainer.save(checkpoint_path(self._config.run.dir, self._trainer.version))
        self._hardware.release_memory()
