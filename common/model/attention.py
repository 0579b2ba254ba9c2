"""Attention over packed sequences, plugged into transformers' models.

A model that is switched to this attention runs inside `using(layout)`; the layout says which token sees which.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from common.model.cpu_attention import attend_branches
from common.model.loading import Model

NAME = "verbatim"
# Short branches share one kernel call, up to this many tokens. More would waste work on masked pairs.
BUNDLE_TOKENS = 256
# On a CPU, branches of this mean length or more are worth a call each.
SHORTEST_APART = 16


@dataclass(frozen=True)
class Layer:
    """What one layer asks of attention."""

    module: torch.nn.Module
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [heads]


class Layout(Protocol):
    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All tensors are [batch, heads, tokens, dim]."""


# Not a keyword of the model's forward, because some architectures (Nemotron) do not pass those on.
current_layout: ContextVar[Layout | None] = ContextVar("layout", default=None)


@contextmanager
def using(layout: Layout | None) -> Iterator[None]:
    token = current_layout.set(layout)
    try:
        yield
    finally:
        current_layout.reset(token)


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
    if layer.softcap or layer.sinks is not None:  # no fused kernel of torch has these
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


@dataclass(frozen=True)
class Segment:
    """A prefix, followed in the packed sequence by branches that each continue it."""

    prefix: int
    branches: tuple[int, ...] = ()


@dataclass(frozen=True)
class _Block:
    """The queries of one kernel call: a prefix, or a few branches."""

    lengths: tuple[int, ...]
    context: int | None = None  # the block of the prefix that these continue
    start: int = 0  # their first position


class PackedLayout:
    """Segments laid end to end in a batch of one. The cost is the sum of theirs."""

    def __init__(self, segments: Sequence[Segment], device: torch.device | str) -> None:
        self._blocks: list[_Block] = []
        for segment in segments:
            context = len(self._blocks) if segment.prefix else None
            if segment.prefix:
                self._blocks.append(_Block((segment.prefix,)))
            self._blocks += [_Block(bundle, context, segment.prefix) for bundle in _bundles(segment.branches)]
        self._device = device
        self._masks: dict[tuple[_Block, int | None], Tensor] = {}
        self.windows_seen: set[int | None] = set()
        self.positions = torch.cat([self._positions(block) for block in self._blocks])[None]  # [1, tokens]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows_seen.add(layer.window)
        # One split, as the backward pass of each slice would fill a tensor of the whole length.
        sizes = [sum(block.lengths) for block in self._blocks]
        queries, keys, values = (tensor.split(sizes, 2) for tensor in (query, key, value))
        is_plain_cpu = not (query.is_cuda or layer.window or layer.softcap or layer.sinks is not None)
        is_plain_cpu &= key.shape == value.shape
        outputs = []
        for block, q, k, v in zip(self._blocks, queries, keys, values, strict=True):
            if block.context is not None:
                if is_plain_cpu and len(block.lengths) * SHORTEST_APART <= q.shape[2]:
                    prefix = keys[block.context], values[block.context]
                    outputs.append(attend_branches(q, prefix, (k, v), block.lengths, layer.scale))
                    continue
                k, v = torch.cat([keys[block.context], k], 2), torch.cat([values[block.context], v], 2)
            outputs.append(attend(layer, q, k, v, self._mask(block, layer.window)))
        return torch.cat(outputs, 2)

    def _positions(self, block: _Block) -> Tensor:
        return torch.cat([torch.arange(length) for length in block.lengths]).to(self._device) + block.start

    def _mask(self, block: _Block, window: int | None) -> Tensor | None:
        if window and block.start + max(block.lengths) <= window:
            window = None
        if len(block.lengths) == 1 and not window:
            return None
        if (block, window) not in self._masks:
            positions = self._positions(block)
            key_positions = torch.cat([torch.arange(block.start, device=self._device), positions])
            mask = key_positions <= positions[:, None]  # [queries, prefix + queries]
            if window:
                mask &= key_positions > positions[:, None] - window
            branch = torch.repeat_interleave(torch.tensor(block.lengths)).to(self._device)
            mask[:, block.start :] &= branch == branch[:, None]
            self._masks[block, window] = mask
        return self._masks[block, window]


def _bundles(branches: Sequence[int]) -> list[tuple[int, ...]]:
    bundles: list[tuple[int, ...]] = []
    for length in filter(None, branches):
        if bundles and sum(bundles[-1]) + length <= BUNDLE_TOKENS:
            bundles[-1] += (length,)
        else:
            bundles.append((length,))
    return bundles


def adopt_layouts(model: Model, agrees: Callable[[], bool]) -> str | None:
    """Switches the model to this attention if that is right for it. Otherwise returns why it is not.

    `agrees` runs on the switched model, and compares it with what the model's own forward gave.
    """
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    # A short comparison can miss state that leaks slowly, so what the config admits to is ruled out first.
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention"}:
        return "it has layers other than full and sliding attention"
    if not model._supports_attention_backend and not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds or not kinds else None

    own = model.config._attn_implementation
    reason: str | None
    model.set_attn_implementation(NAME)
    try:
        layout = PackedLayout([Segment(2)], model.device)
        with torch.no_grad(), using(layout):
            model(torch.zeros_like(layout.positions), position_ids=layout.positions, use_cache=False)
        if not layout.windows_seen or (window and layout.windows_seen == {None}):
            reason = "its attention depends on a mask of its own"
        else:
            reason = None if agrees() else "the result differs from its own forward pass"
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        reason = f"its forward pass failed ({error})"
    if reason:
        model.set_attn_implementation(own)
    return reason


def same_logprobs(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two ways of computing logprobs differ by rounding alone.

    On random tokens in bf16, SmolLM2's rounding comes to 0.06, and logits that are a tenth too large to 0.9.
    """
    return bool((ours - theirs).abs().mean() < (2e-4 if dtype == torch.float32 else 0.3))
