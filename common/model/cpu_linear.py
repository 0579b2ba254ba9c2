"""fp32 linear layers on a CPU. torch sends them to MKL, which on some AMD processors is much slower than oneDNN."""

import platform
import timeit
from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

PACKED_FOR_ROWS = 32
# They round differently. So that every start on a machine chooses alike, a small lead does not count.
LEAD = 1.3


def suits_onednn(weight: Tensor) -> bool:
    is_there = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
    return is_there and weight.is_cpu and weight.dtype == torch.float32


def use_onednn(model: torch.nn.Module) -> None:
    """If it is the faster of the two here."""
    for module in model.modules():
        if type(module) is torch.nn.Linear and suits_onednn(module.weight) and _onednn_leads():
            module.forward = MethodType(_forward, module)  # type: ignore[method-assign]


@cache
def _onednn_leads() -> bool:
    """On one thread and by the best of many short tries, as other processes are starting too."""
    threads, square = torch.get_num_threads(), torch.ones(384, 384)
    torch.set_num_threads(1)
    products = partial(torch.nn.functional.linear, square, square), partial(_product, square, square)
    mkl, onednn = map(min, zip(*([timeit.timeit(f, number=1) for f in products] for _ in range(30)), strict=True))
    torch.set_num_threads(threads)
    return mkl > LEAD * onednn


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
