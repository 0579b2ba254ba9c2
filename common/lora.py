"""Plain LoRA in two products. PEFT's own forward pass makes three more copies of each layer's output."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from peft.tuners.lora import Linear
from torch import Tensor

from common.cpu_linear import packed_product, uses_onednn


def use_lean_lora(model: torch.nn.Module) -> None:
    """The adapter can then no longer be switched off, and has no dropout."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            parts = layer.base_layer.forward, layer.lora_A["default"], layer.lora_B["default"], layer.scaling["default"]
            layer.forward = partial(_forward, *parts)  # type: ignore[method-assign]


@torch.no_grad()
def pack_for_sampling(model: torch.nn.Module) -> None:
    """In fp32 on a CPU, each layer computes with a packed copy that has the adapter added. The weights stay apart.

    It must be called again after each change. In bf16 the sum would round small updates away.
    """
    for layer in model.modules():
        if isinstance(layer, Linear) and uses_onednn(base := cast(Any, layer.base_layer)):
            down, up = (cast(Any, part["default"]).weight for part in (layer.lora_A, layer.lora_B))
            weight = base.weight.addmm(up, down, alpha=layer.scaling["default"])
            layer.forward = packed_product(weight, base.bias)  # type: ignore[assignment]


def _forward(base: Callable[[Tensor], Tensor], down: Any, up: Any, scale: float, inputs: Tensor) -> Tensor:
    flat = inputs.reshape(-1, inputs.shape[-1])  # first, as the backward pass of a change to a view copies it
    outputs = base(flat)
    narrow = torch.nn.functional.linear(flat, down.weight.to(flat.dtype))
    outputs.addmm_(narrow, up.weight.to(outputs.dtype).T, alpha=scale)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
