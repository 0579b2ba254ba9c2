"""A prefix and its branches on a CPU, with no mask over the prefix and no copy of its keys.

All branches attend to the prefix in one call, and each to itself in another. The two softmaxes are then joined by their
log-sum-exps. Given the joined output and sum, each part's backward kernel yields that part's exact gradient.
"""

from typing import Any

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend_branches(
    query: Tensor,
    prefix: tuple[Tensor, Tensor],
    own: tuple[Tensor, Tensor],
    lengths: tuple[int, ...],
    scale: float | None,
) -> Tensor:
    """Tensors are [1, heads, tokens, dim]. `prefix` and `own` are keys and values."""
    return _Branches.apply(query, *prefix, *own, lengths, scale)


class _Branches(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        query, prefix_key, prefix_value, key, value, lengths, scale = arguments
        far, far_sum = _forward(query, prefix_key, prefix_value, scale=scale)
        parts = [_forward(*own, is_causal=True, scale=scale) for own in _each(lengths, query, key, value)]
        near, near_sum = map(_joined, zip(*parts, strict=True))
        total = torch.logaddexp(far_sum, near_sum)
        output = far.lerp_(near, (near_sum - total).exp_()[..., None].to(far.dtype))
        context.save_for_backward(query, prefix_key, prefix_value, key, value, output, total)
        context.options = lengths, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, prefix_key, prefix_value, key, value, output, total = context.saved_tensors
        lengths, scale = context.options
        by_query, *by_prefix = _backward(
            gradient, query, prefix_key, prefix_value, output, total, 0, False, scale=scale
        )
        branches = _each(lengths, gradient, query, key, value, output, total)
        near, *by_own = map(_joined, zip(*(_backward(*own, 0, True, scale=scale) for own in branches), strict=True))
        return by_query.add_(near), *by_prefix, *by_own, None, None


def _each(lengths: tuple[int, ...], *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.split(lengths, 2) for tensor in tensors), strict=True))


def _joined(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat(parts, 2)
