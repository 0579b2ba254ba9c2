"""Attention over a prefix tree on a CPU, with no mask and no copy of any keys.

One causal call for each segment lets it and all of its descendants attend to its keys. A query's softmaxes are then
joined by their log-sum-exps. Given the joined output and sum, each call's backward kernel yields its exact gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from common.model.trees import Tree

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class TreeAttention(torch.autograd.Function):
    """Tensors are [1, heads, tokens, dim]."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, scale: float | None) -> Tensor:
        batch, heads, tokens, width = query.shape
        output = torch.empty(batch, tokens, heads, width).transpose(1, 2)  # in the order that the model wants
        total = torch.empty(batch, tokens, heads).transpose(1, 2)
        for segment, (own, below) in zip(tree.segments, _spans(tree), strict=True):
            part, part_sum = _forward(query[below], key[own], value[own], is_causal=True, scale=scale)
            if segment.parent is None:
                output[below], total[below] = part, part_sum
            else:
                total[below] = joined = torch.logaddexp(total[below], part_sum)
                output[below].lerp_(part.float(), (part_sum - joined).exp_()[..., None])
        context.save_for_backward(query, key, value, output := output.to(query.dtype), total)
        context.options = tree, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total = context.saved_tensors
        tree, scale = context.options
        by_query, by_key, by_value = torch.zeros_like(query), torch.empty_like(key), torch.empty_like(value)
        for own, below in _spans(tree):
            part, by_key[own], by_value[own] = _backward(
                gradient[below], query[below], key[own], value[own], output[below], total[below], 0, True, scale=scale
            )
            by_query[below].add_(part)
        return by_query, by_key, by_value, None, None


def decode_after(shared: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """One query for each row. All rows have the same first `shared` keys, so those are read from one row, and once."""
    folded = query.reshape(len(key), key.shape[1], -1, key.shape[3])  # [rows, key heads, their query heads, dim]
    together = folded.transpose(0, 1).flatten(1, 2)[None]
    found = _forward(together, key[:1, :, :shared], value[:1, :, :shared], scale=scale)
    far, far_sum = (part[0].unflatten(1, (len(key), -1)).transpose(0, 1) for part in found)
    bias = torch.where(mask[..., shared:], 0, -torch.inf).to(query.dtype)
    near, near_sum = _forward(folded, key[:, :, shared:], value[:, :, shared:], attn_mask=bias, scale=scale)
    return near.lerp_(far, (far_sum - near_sum).sigmoid_()[..., None].to(far.dtype)).reshape(query.shape)


def _spans(tree: Tree) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Indices of each segment's own tokens, and of those together with its descendants'."""
    for start, stop, end in zip(tree.starts, tree.stops, tree.subtree_stops, strict=True):
        yield (slice(None), slice(None), slice(start, stop)), (slice(None), slice(None), slice(start, end))
