"""fp32 linear layers through oneDNN. torch sends them to MKL, which is much slower on AMD processors."""

import platform
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

PACKED_FOR_ROWS = 32


def use_onednn(model: torch.nn.Module) -> None:
    if platform.machine() == "x86_64" and torch.backends.mkldnn.is_available():
        for module in model.modules():
            if type(module) is torch.nn.Linear:
                module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


def uses_onednn(layer: torch.nn.Module) -> bool:
    return getattr(layer.forward, "__func__", None) is _forward


def packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """With a copy of the weight in oneDNN's own order, which it would otherwise make anew for each product."""
    return partial(_product, weight=torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS), bias=bias)


def _forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (_Product.apply if torch.is_grad_enabled() else _product)(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _product(inputs, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        for_inputs, for_weight = context.needs_input_grad
        return (
            _product(gradient, weight.T) if for_inputs else None,
            gradient.flatten(0, -2).T @ inputs.flatten(0, -2) if for_weight else None,
        )
