"""Plain LoRA in two products. PEFT's own forward pass makes three more copies of each layer's output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor


def use_lean_lora(model: torch.nn.Module) -> None:
    """The adapter can then no longer be switched off, and has no dropout."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            parts = layer.base_layer.forward, layer.lora_A["default"], layer.lora_B["default"], layer.scaling["default"]
            layer.forward = partial(_forward, *parts)  # type: ignore[method-assign]


def _forward(base: Callable[[Tensor], Tensor], down: Any, up: Any, scale: float, inputs: Tensor) -> Tensor:
    flat = inputs.reshape(-1, inputs.shape[-1])  # first, as the backward pass of a change to a view copies it
    outputs = base(flat)
    narrow = torch.nn.functional.linear(flat, down.weight.to(flat.dtype))
    outputs.addmm_(narrow, up.weight.to(outputs.dtype).T, alpha=scale)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
