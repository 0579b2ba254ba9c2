"""Attention that follows a layout, plugged into transformers' models.

A model that is switched to this attention runs inside `using(layout)`; the layout says which token sees which.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from common.model.context import setter

NAME = "verbatim"


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    module: torch.nn.Module
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [heads]

    @property
    def is_unfused(self) -> bool:
        """No fused kernel of torch has a soft cap or sinks."""
        return bool(self.softcap) or self.sinks is not None


# From a state, or None at the start, and inputs of [batch, tokens, ...], to the outputs and the state after them.
Mixer = Callable[..., tuple[Tensor, Tensor]]


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are [batch, heads, tokens, dim]."""

    def recur(self, mix: Mixer, *inputs: Tensor) -> Tensor:
        """Runs a convolution or a scan: common/model/recurrence.py."""


# Not a keyword of the model's forward, because some architectures (Nemotron) do not pass those on.
current_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)
using = setter(current_layout)


@torch.compiler.disable  # a compiled layer calls it as it is, whatever the layout
def _forward(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    layout = current_layout.get()
    assert layout, "this model's attention needs a layout"
    layer = Layer(module, *(options.get(name) for name in ("scaling", "sliding_window", "softcap", "s_aux")))
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    output = layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _forward)


def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """With no mask, attention is causal and the queries are the last of the keys."""
    queries, keys, group = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    if layer.is_unfused:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        scores = (query @ key.mT).float() * (layer.scale or query.shape[-1] ** -0.5)
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        if mask is None:
            mask = _causal(queries, keys, key.device)
        scores = scores.masked_fill(~mask, -torch.inf)
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return scores.softmax(-1)[..., :keys].to(value.dtype) @ value
    if queries == 1 and mask is not None:  # decoding: the heads that share a key read it once
        folded = query.reshape(len(query), -1, group, query.shape[-1])
        output = scaled_dot_product_attention(folded, key, value, mask, scale=layer.scale)
        return output.reshape(*query.shape[:3], -1)
    if key.is_cuda and group > 1:  # on CUDA, the kernel that takes a mask takes no grouped heads
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    bias: Tensor | CausalBias | None = mask
    if mask is None and queries < keys:  # `is_causal` would align the queries with the first keys
        bias = causal_lower_right(queries, keys) if key.is_cuda else _causal(queries, keys, key.device)
    return scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=layer.scale, enable_gqa=group > 1
    )


def _causal(queries: int, keys: int, device: torch.device) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
