"""The GPU's kernels: one FlexAttention call for a whole packed micro-batch, and a compiled softmax for the head."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

from common.attention import Layer, PackedLayout, Segment
from common.distribution import Distribution
from common.models import attention_shape

BLOCK = 128  # FlexAttention skips the blocks of this size in which no query sees any key
RECOMPILATIONS = 64  # torch allows 8, and one model takes 5


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Every micro-batch has another length. It fails rather than fall back to a form that needs quadratic memory."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILATIONS)
    return torch.compile(function, dynamic=True, fullgraph=True)


class FlexLayout:
    """It computes what `PackedLayout` does, with no copy of a prefix's keys and no mask in memory."""

    def __init__(self, segments: Sequence[Segment], device: torch.device | str) -> None:
        # For each token: where its segment begins, where its branch does, and its position. A prefix is a branch too.
        starts, prefix_ends, branch_starts, offsets, lengths = [], [], [], [], []
        end = 0
        for segment in segments:
            start = end
            for index, length in enumerate([segment.prefix, *segment.branches]):
                starts.append(start)
                prefix_ends.append(start + segment.prefix)
                branch_starts.append(end)
                offsets.append(end - segment.prefix * bool(index))
                lengths.append(length)
                end += length
        lengths[-1] += -end % BLOCK  # so that a kernel's last block reads nothing out of bounds
        table = torch.tensor([starts, prefix_ends, branch_starts, offsets], device=device)
        columns = table.repeat_interleave(torch.tensor(lengths, device=device), 1)
        self._start, self._prefix_end, self._branch_start, offset = (column.clone() for column in columns)
        self._position = torch.arange(len(offset), device=device) - offset
        self.positions = self._position[None, :end]
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap = layer.softcap
        output, extra = compiled(flex_attention)(
            query,
            key,
            value,
            score_mod=(lambda score, *_: torch.tanh(score / cap) * cap) if cap else None,
            block_mask=self.mask(layer.window),
            scale=layer.scale,
            enable_gqa=True,
            # For short batches torch would take its decoding kernel, which fails on many grouped heads.
            kernel_options={"BACKEND": "TRITON"},
            return_aux=AuxRequest(lse=layer.sinks is not None),
        )
        if layer.sinks is None:
            return output
        # A sink is one more term in the softmax's sum, and has no value.
        return (output * torch.sigmoid(extra.lse - layer.sinks.float().view(1, -1, 1))[..., None]).to(output.dtype)

    def mask(self, window: int | None) -> BlockMask:
        if window in self._masks:
            return self._masks[window]
        start, prefix_end, branch_start, position = self._start, self._prefix_end, self._branch_start, self._position
        reach = torch.tensor(window or 2**30, device=start.device)  # a tensor, so that one kernel serves every window

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_its_own = (key >= branch_start[query]) | ((key >= start[query]) & (key < prefix_end[query]))
            return is_its_own & (key <= query) & (position[query] - position[key] < reach)

        size = self.positions.shape[1]
        self._masks[window] = compiled(create_block_mask)(sees, None, None, size, size, start.device, BLOCK)
        return self._masks[window]


def why_unusable(config: Any, distribution: Distribution, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compiles both kernels for the model's shapes, and compares their results and gradients with the plain ones."""
    heads, groups, width = attention_shape(config)
    segments = [Segment(150, (40, 1, 70)), Segment(30, (50, 20))]
    layer = Layer(torch.nn.Module(), None, None, getattr(config, "attn_logit_softcapping", None), None)
    random = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random, device=device, dtype=dtype, requires_grad=True)

    def agree(plain: Tensor, fused: Tensor, inputs: list[Tensor]) -> bool:
        weights = normal(*plain.shape).detach().to(plain.dtype)
        ours, theirs = ([out, *torch.autograd.grad(out, inputs, weights)] for out in (plain, fused))
        return all((a - b).float().norm() < 0.03 * a.float().norm() for a, b in zip(ours, theirs, strict=True))

    try:
        layouts = PackedLayout(segments, device), FlexLayout(segments, device)
        inputs = [normal(1, layouts[0].positions.shape[1], count, width) for count in (heads, groups, groups)]
        plain, fused = (layout.attend(layer, *(part.transpose(1, 2) for part in inputs)) for layout in layouts)
        if not agree(plain, fused, inputs):
            return "FlexAttention differs from plain attention"
        logits, targets = normal(16, config.vocab_size), torch.arange(16, device=device)
        scores = distribution.score(logits, targets), compiled(Distribution.score)(distribution, logits, targets)
        return None if agree(scores[0][0], scores[1][0], [logits]) else "the compiled head differs from the plain one"
    except Exception as error:  # compilers fail in many ways, and the plain kernels need none
        return described(error)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
