"""AdamW whose moments stay in the host's memory, and visit the device a piece at a time."""

import mmap
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from common.errors import RunError
from common.hardware import GB

# Values of one moment. As a power of two, it cuts no vector of the kernel in half, which could change the rounding.
PIECE = 2**24


class OffloadedAdamW(torch.optim.AdamW):
    """It runs the same fused kernel on the same values, so the weights get the same bits."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                tensors = weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]
                for weights, gradients, *moments in zip(*(t.view(-1).split(PIECE) for t in tensors), strict=True):
                    _update(weights, gradients, moments, state["step"], group)
                state["step"] += 1
        if any(weight.is_cuda for weight in self.state):
            torch.cuda.synchronize()  # the last moments are still on their way back


def _update(weights: Tensor, gradients: Tensor, moments: list[Tensor], step: Tensor, group: dict[str, Any]) -> None:
    first, second = (moment.to(weights.device, non_blocking=True, copy=True) for moment in moments)
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
    beta1, beta2 = group["betas"]
    adamw([weights], [gradients], [first], [second], [], [step.clone()], beta1=beta1, beta2=beta2, **options)
    for moment, updated in zip(moments, (first, second), strict=True):
        moment.copy_(updated, non_blocking=True)


def zeros_on_host(like: Sequence[Tensor], owner: object) -> list[Tensor]:
    """In fp32. For tensors on a GPU they are pinned, for as long as `owner` lives.

    They are parts of one mapping, as torch's own pinned memory would round each up to a power of two.
    """
    sizes = [tensor.numel() for tensor in like]
    mapping = mmap.mmap(-1, 4 * max(sum(sizes), 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    values = torch.frombuffer(mapping, dtype=torch.float32)
    if like[0].is_cuda:
        _pin(values, owner)
    return [values[end - t.numel() : end].view(t.shape) for t, end in zip(like, accumulate(sizes), strict=True)]


def _pin(values: Tensor, owner: object) -> None:
    runtime = torch.cuda.cudart()
    if int(status := runtime.cudaHostRegister(values.data_ptr(), values.nbytes, 0)):
        raise RunError(
            f"train.offload_optimizer: {values.nbytes / GB:.1f} GB of this node's memory could not be pinned "
            f"({runtime.cudaGetErrorString(status)}). Give the node or its container more memory, or raise train.ranks"
        )
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(values.data_ptr())).atexit = False
