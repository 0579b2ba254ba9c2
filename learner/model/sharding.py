"""The learner's processes, and the FSDP2 shards that each holds. With one process, nothing here communicates."""

import mmap
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook

T = TypeVar("T")


@dataclass(frozen=True)
class Rendezvous:
    """Where ranks find each other. The first has the listener."""

    host: str
    port: int
    listener: socket.socket | None = None

    @classmethod
    def open(cls, host: str) -> Self:
        listener = socket.create_server((host, 0))  # torch's own would listen on every interface
        return cls(host, listener.getsockname()[1], listener)


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    def join(self, meeting: Rendezvous, device: str, timeout_s: float) -> None:
        timeout, listener = timedelta(seconds=timeout_s), meeting.listener.detach() if meeting.listener else None
        store = dist.TCPStore(
            meeting.host, meeting.port, self.count, not self.index, timeout, master_listen_fd=listener
        )
        if device == "cuda":
            torch.cuda.set_device(0)  # Ray shows each rank its own GPU alone
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=self.index, world_size=self.count, timeout=timeout)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. It is also a barrier."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def scatter(self, parts: list[T]) -> T:
        """The first rank's parts, one to each rank."""
        if self.count == 1:
            return parts[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, None if self.index else parts)
        return received[0]

    @contextmanager
    def keeping_own_experts(self) -> Iterator[None]:
        """A model that loads within this is good only for `shard`, as the other ranks' experts may be zeros.

        Most weights are mappings of their files, which a node's ranks share. But transformers makes a copy when it
        fuses a layer's experts, and this exchanges each such copy before the next is made.
        """

        def keep_own(module: torch.nn.Module, name: str, parameter: Tensor) -> None:
            is_copy = parameter.is_cpu and parameter.untyped_storage().resizable()  # a mapping cannot be resized
            if parameter.ndim == 3 and is_copy:
                pages = mmap.mmap(-1, parameter.nbytes, mmap.MAP_PRIVATE)  # which take no memory until they are written
                kept, own = torch.frombuffer(pages, dtype=parameter.dtype).view_as(parameter), self.span(len(parameter))
                kept[own] = parameter.data[own]
                parameter.data = kept

        if self.count == 1:
            yield
            return
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would cast all experts ahead of the fusing
        with register_module_parameter_registration_hook(keep_own):
            yield

    def shard(self, root: torch.nn.Module, layers: Sequence[torch.nn.Module], device: str, dtype: torch.dtype) -> None:
        """Moves the model to the device a layer at a time, keeping only this rank's part of each."""
        mesh = init_device_mesh(device, (self.count,))
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for unit in [*reversed(layers), root]:
            for parameter in unit.parameters():
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.float()
            # The root too, or a pass without gradients would leave whole weights where shards are expected.
            sharded = fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # Each loss is already a share of the whole step's, so gradients are added and not averaged.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def span(self, rows: int) -> slice:
        """The rows of a tensor that this rank holds."""
        size = -(-rows // self.count)
        return slice(min(rows, self.index * size), min(rows, (self.index + 1) * size))


ALONE = Ranks()


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, not copied."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def laid_out_like(parameter: Tensor, part: Tensor) -> Tensor:
    """The tensor of which `part` is this rank's rows. They stay where they are, even if that is the host."""
    if not isinstance(parameter, DTensor):
        return part
    return DTensor(part, parameter._spec, requires_grad=False)  # `from_local` would move them to the GPU


def whole(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Every rank must ask for the same tensors in the same order."""
    tensor = tensor.detach().to(dtype or tensor.dtype)
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # NCCL cannot read the host's
