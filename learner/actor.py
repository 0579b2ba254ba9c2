"""One rank of the learner as a Ray actor: a shell round the inbox and the trainer.

Every rank gets every call. Groups come to the first alone, and its answer is the learner's.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError

from common.config import TrainConfig
from common.errors import InputError, LostError, RunError, SuspectGapError
from common.hardware import GB, Hardware
from common.locks import Lease
from common.messages import Bucket, Gap, Likelihood, StepResult
from common.model.manifest import Manifest
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import from_table
from common.urls import Url, guards
from common.user_code import UserCode
from learner.io.inbox import Inbox
from learner.io.writer import Writer
from learner.settings import LearnerSettings


@ray.remote(concurrency_groups={"inbox": 1, "saving": 1})  # type: ignore[call-overload]  # Ray's annotations lack this option
class LearnerActor:
    """It imports what needs torch in its methods, so that the run loop can name this class without loading that."""

    def __init__(self, hardware: Hardware, rank: int, store: RunStore) -> None:
        self._hardware, self._rank, self._store = hardware, rank, store
        self._buckets: Iterator[tuple[list, bool]] | None = None
        self._nccl: Any = None
        self._table: pa.Table | None = None  # the groups of the step under way, for the archive
        self._unstored: dict[int, pa.Table] = {}  # the steps that the archive still lacks

    def gpu_bytes(self) -> int:
        return self._hardware.gpu_bytes()

    def has_vllm(self) -> bool:
        return bool(find_spec("vllm"))

    def share_lease(self, lease: Lease) -> None:
        """For a run in object storage. That also shows that this node reaches the same store."""
        lease.require_held()
        guards.add(lease.guard)

    def leave_mark(self, token: str) -> Path:
        assert isinstance(self._store.path, Path)
        try:
            (mark := self._store.path / f".{token}-{self._rank}").touch()
        except OSError as error:
            raise InputError(
                f"run.dir: learner rank {self._rank}, on node {ray.util.get_node_ip_address()}, cannot write to "
                f"{self._store.path}: {error.strerror}. It must be on a volume that every learner's node shares"
            ) from None
        return mark

    def try_code(self, code: Mapping[str, UserCode], train: TrainConfig) -> None:
        from learner.objectives.own import require_usable

        self._hardware.prepare()
        require_usable(code, train, self._hardware.device)

    def open_rendezvous(self) -> tuple[str, int]:
        from learner.model.sharding import Rendezvous

        self._rendezvous = Rendezvous.open(ray.util.get_node_ip_address())
        return self._rendezvous.host, self._rendezvous.port

    def start(
        self,
        settings: LearnerSettings,
        step: int,
        address: tuple[str, int] | None,
        tokenizer: FrozenTokenizer,
        teacher: FrozenTokenizer | None = None,
    ) -> list[str]:
        """Loads the weights of `step`. Returns warnings."""
        from learner.model.sharding import Ranks, Rendezvous
        from learner.trainer import Trainer

        train, device, self._tokenizer = settings.train, self._hardware.device, tokenizer
        ranks, settings = Ranks(self._rank, train.ranks), replace(settings, shares_gpu=self._hardware.shares_gpu)
        with self._hardware.starting():
            if address:
                ranks.join(Rendezvous(*address) if self._rank else self._rendezvous, device, settings.run.timeout_s)
            self._trainer = Trainer(settings, tokenizer, device, self._store.checkpoint(step) if step else None, ranks)
        self._writer = Writer(self._buffer_bytes(settings.run.save_buffer_gb))
        self._inbox = Inbox(tokenizer, train.groups_per_step, step + 1, train.max_staleness, teacher)
        self.release_memory()
        return self._trainer.warnings

    def _buffer_bytes(self, gigabytes: float | None) -> float:
        if gigabytes is not None:
            return gigabytes * GB
        here = ray.get_runtime_context().get_node_id()
        memory = next(node["Resources"].get("memory", 0) for node in ray.nodes() if node["NodeID"] == here)
        return memory / 4 / self._trainer.ranks.gather(here).count(here)

    @ray.method(concurrency_group="inbox")
    def push(self, table: pa.Table) -> None:
        """Ray has fetched the table by now, so returning is the acknowledgement."""
        self._inbox.put(table)

    def accumulate(self, slots: Sequence[int]) -> None:
        self._trainer.accumulate([] if self._rank else self._inbox.begin(slots))

    def train_step(self) -> StepResult:
        """After a result with a suspicion, `settle_step` must follow."""
        started = time.perf_counter()
        groups, self._table = ([], None) if self._rank else self._inbox.take()
        return self._finish(self._trainer.step(groups), started)

    def settle_step(self, held: StepResult) -> StepResult:
        started = time.perf_counter() - held.seconds["learner"]
        return self._finish(self._trainer.settle(held), started)

    def _finish(self, result: StepResult, started: float) -> StepResult:
        self.release_memory()
        peak = max(self._trainer.ranks.gather(self._hardware.peak_bytes()))
        if self._table is not None and not result.suspicion:
            known = {(str(id), i): v for id, own in self._trainer.advantages.items() for i, v in enumerate(own)}
            rows = zip(*self._table.select(["group_id", "episode_id"]).to_pydict().values(), strict=True)
            table = self._table.append_column("advantage", pa.array(map(known.get, rows), pa.float64()))
            if isinstance(self._store.path, Url):
                self._unstored[self._trainer.version] = table
                self._writer.submit(partial(self._upload, self._trainer.version), table.nbytes)
            else:
                self._store.write_archive(self._trainer.version, table)
            self._table = None
        return replace(result, seconds={**result.seconds, "learner": time.perf_counter() - started}, peak_bytes=peak)

    def _upload(self, step: int) -> None:
        self._store.write_archive(step, self._unstored[step])
        del self._unstored[step]

    def probe(self, sampler: str, *rounds: Sequence[pa.Table]) -> Gap | None:
        """None if the gap is above the limit, but on too few tokens to say."""
        groups = [from_table(table, self._tokenizer) for tables in rounds for table in tables]
        try:
            return self._trainer.probe(groups, sampler)
        except SuspectGapError:
            return None

    def measure(self, tables: Sequence[pa.Table] = ()) -> Likelihood:
        return self._trainer.measure([from_table(table, self._tokenizer) for table in tables])

    def release_memory(self) -> None:
        self._hardware.release_memory()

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

    def send_by_nccl(self, rollouts: Sequence[ActorHandle], workers_each: int, patience_s: float) -> int:
        """Returns the version that was sent."""

        def call(method: str, arguments: list[tuple[object, ...]]) -> None:
            calls = [a.engine.remote("transfer", method, *own) for a, own in zip(rollouts, arguments, strict=True)]
            try:
                ray.get(calls, timeout=patience_s)
            except GetTimeoutError:
                raise RunError(f"the engines did not answer `{method}` within {patience_s:g} s") from None
            except (RayActorError, OutOfMemoryError, LostError):
                raise LostError("a rollout actor or its engine was lost") from None

        if not self._nccl:
            from learner.io.nccl import Sender

            model, dtype, host = self._trainer.policy.model, self._trainer.dtype, ray.util.get_node_ip_address()
            self._nccl = Sender(model, dtype, self._rank, host, call, len(rollouts), workers_each)
        self._nccl.send()
        return self._trainer.version

    def save_start(self) -> None:
        self._trainer.save_start()

    def snapshot(self, after: int) -> Manifest | None:
        """It copies tensors to the host as they are, a file at a time, so the engines may keep their caches."""
        for _ in self._buckets or ():  # of a weight update that failed, whose end the other ranks are waiting for
            pass
        if self._trainer.version <= after:
            return None
        self._share = self._trainer.snapshot(self._store.checkpoint(self._trainer.version), self._writer)
        self.release_memory()
        return self._share.manifest

    @ray.method(concurrency_group="saving")
    def written(self) -> dict[str, str]:
        """The hashes of this rank's files of the last snapshot, once they are stored, as is the archive before it."""
        hashes = (share := self._share).written()
        for step in sorted(self._unstored):
            if step <= share.manifest.step:  # the writer has tried it by now, and failed
                self._upload(step)
        return hashes
