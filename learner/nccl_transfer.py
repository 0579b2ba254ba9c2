"""Sends all weights straight into vLLM's workers, with vLLM's own NCCL transfer. It has never run."""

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

from common.models import Model
from learner.export import model_tensors

# Calls a method of every engine at once, each with its own arguments, and waits for all.
Engines = Callable[[str, list[tuple[Any, ...]]], None]


class _Source(WeightSource):
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in self.iter_full()]

    def iter_full(self) -> Iterator[tuple[str, torch.Tensor]]:
        for _, tensors in model_tensors(self._model, self._dtype):
            yield from tensors.items()


class _Client:
    """vLLM's own client gives every engine the same ranks in the transfer group."""

    def __init__(self, call: Engines, engines: int, workers_each: int) -> None:
        self._call, self._engines, self._workers_each = call, engines, workers_each

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        offsets = [init_info["rank_offset"] + index * self._workers_each for index in range(self._engines)]
        requests = [WeightTransferInitRequest(init_info | {"rank_offset": offset}) for offset in offsets]
        self._call("init_weight_transfer_engine", [(request,) for request in requests])

    def start_weight_update(self) -> None:
        self._call("start_weight_update", [()] * self._engines)

    def update_weights(self, update_info: Any) -> None:
        self._call("update_weights", [(WeightTransferUpdateRequest(update_info),)] * self._engines)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("finish_weight_update", [()] * self._engines)


def connect(
    model: Model, dtype: torch.dtype, rank: int, host: str, call: Engines, engines: int, workers_each: int
) -> NCCLTrainerWeightTransferEngine:
    """Every rank calls this, and then `send_weights` while the engines are paused."""
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    info = NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=1 + engines * workers_each, rank=rank)
    client = _Client(call, engines, workers_each)
    return NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=_Source(model, dtype))
