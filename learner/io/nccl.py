"""Sends all weights straight into vLLM's workers, with vLLM's own NCCL transfer. NCCL itself has never run."""

import socket
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightSource,
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

from common.errors import RunError, VerbatimError
from common.model.loading import Model
from learner.io.weights import BUCKET_BYTES, model_tensors

# Calls a method of every engine at once, each with its own arguments, and waits for all.
Engines = Callable[[str, list[tuple[object, ...]]], None]


class _Source(WeightSource):
    """Reading it gathers shards, so every rank must read each pass to its end."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._pass = self._tensors()

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self._tensors()]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._pass

    def end_pass(self) -> None:
        for _ in self._pass:
            pass
        self._pass = self._tensors()

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for _, tensors in model_tensors(self._model, self._dtype):
            yield from tensors.items()


class Sender:
    """Every rank has one, and calls `send` while the engines are paused.

    It is also the client by which vLLM's sender reaches the engines. vLLM's own gives all of them the same ranks.
    """

    def __init__(
        self, model: Model, dtype: torch.dtype, rank: int, host: str, call: Engines, engines: int, workers_each: int
    ) -> None:
        self._source, self._rank, self._host = _Source(model, dtype), rank, host
        self._call, self._engines, self._workers_each = call, engines, workers_each
        self._sender: NCCLTrainerWeightTransferEngine | None = None

    def send(self) -> None:
        """If the first rank cannot send, it still keeps in step with the others, so that training can go on."""
        try:
            self._sender = self._sender or self._connect()
            self._sender.send_weights()
        except VerbatimError:
            raise
        except Exception as error:
            raise RunError(f"sending the weights by NCCL failed with {type(error).__name__}: {error}") from error
        finally:
            self._source.end_pass()

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        offsets = [init_info["rank_offset"] + index * self._workers_each for index in range(self._engines)]
        requests = [WeightTransferInitRequest(init_info | {"rank_offset": offset}) for offset in offsets]
        self._call("init_weight_transfer_engine", [(request,) for request in requests])

    def start_weight_update(self) -> None:
        self._call("start_weight_update", [()] * self._engines)

    def update_weights(self, update_info: Any) -> None:
        """It runs beside the broadcast, which would wait for ever for an engine that has failed."""
        try:
            self._call("update_weights", [(WeightTransferUpdateRequest(update_info),)] * self._engines)
        except Exception:
            assert self._sender
            self._sender.shutdown()  # which aborts the broadcast
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("finish_weight_update", [()] * self._engines)

    def _connect(self) -> NCCLTrainerWeightTransferEngine:
        with socket.create_server((self._host, 0)) as probe:
            port = probe.getsockname()[1]
        info = NCCLTrainerInitInfo(
            master_address=self._host,
            master_port=port,
            world_size=1 + self._engines * self._workers_each,
            packed_buffer_size_bytes=BUCKET_BYTES,  # each side has two, and by default they take 1 GiB each
            rank=self._rank,
        )
        return NCCLTrainerWeightTransferEngine.trainer_init(info, client=self, source=self._source)
