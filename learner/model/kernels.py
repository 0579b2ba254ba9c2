"""The GPU's kernels: compiled layers, one FlexAttention call for a packed micro-batch, and a compiled softmax."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from common.model.attention import Layer
from common.model.distribution import Distribution
from common.model.layouts import PackedLayout
from common.model.loading import attention_shape
from common.model.trees import Segment

BLOCK = 128  # FlexAttention skips the blocks of this size in which no query sees any key
RECOMPILATIONS = 64  # torch allows 8, and one model takes 5
TRIAL_ROWS = 256  # kernels are tuned for the size that they first see


@cache
def compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Every micro-batch has another length. It fails rather than fall back to a form that needs quadratic memory."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, RECOMPILATIONS)
    torch._dynamo.config.specialize_float = True  # a model's floats never vary, and as variables they are traced twice
    # Padding is tried for a LoRA rank that is no multiple of 8, and fails on a varying length once a timing is cached.
    torch._inductor.config.shape_padding = False
    return torch.compile(function, **{"dynamic": True, "fullgraph": True, **options})


def compiled_layer(layer: torch.nn.Module) -> Callable[..., Any]:
    """Fuses the norms, rotations and activations. Attention stays outside, so one compilation serves every layer."""
    forward = compiled(type(layer).forward, fullgraph=False)

    def call(hidden: Tensor, *args: object, **kwargs: object) -> Any:
        if torch.is_grad_enabled() and not hidden.requires_grad:  # or the first layer is compiled for itself
            hidden = hidden.detach().requires_grad_()
        return forward(layer, hidden, *args, **kwargs)

    return call


def compiled_score(distribution: Distribution, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """Only the rows vary. Kernels that know the vocabulary's size can read it in aligned vectors."""
    for tensor in (outputs, targets):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(Distribution.score, dynamic=None)(distribution, outputs, targets)


def _attend_in_blocks(*inputs: Tensor, block_mask: BlockMask, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The kernels are far faster when the compiler can see that the length is a whole number of blocks."""
    length = inputs[0].shape[2]
    padding = 0, 0, 0, 0, 0, block_mask.kv_num_blocks.shape[-1] * BLOCK - length
    # The output takes the query's order in memory, and the layer wants tokens before heads.
    query, key, value = (torch.nn.functional.pad(own.transpose(1, 2), padding).transpose(1, 2) for own in inputs)
    output, extra = flex_attention(query, key, value, block_mask=block_mask, **options)
    return output[:, :, :length], None if extra.lse is None else extra.lse[:, :, :length]


class FlexLayout(PackedLayout):
    """It computes what `PackedLayout` does, with no copy of a prefix's keys and no mask in memory."""

    def __init__(self, segments: Sequence[Segment], device: torch.device | str) -> None:
        super().__init__(segments, device)
        # To whole blocks, and never by nothing, which would be compiled apart. No token sees the padding.
        self._position, self._end = (
            np.pad(array, (0, BLOCK - len(array) % BLOCK), "edge").astype(np.int32)
            for array in (self.tree.positions, self.tree.ends)
        )
        self._block_masks: dict[int | None, BlockMask] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        cap = torch.full((), layer.softcap or 0.0, device=query.device)  # compiled, it has no gradient with a float
        output, lse = compiled(_attend_in_blocks)(
            query,
            key,
            value,
            score_mod=(lambda score, *_: torch.tanh(score / cap) * cap) if layer.softcap else None,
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
        return (output * torch.sigmoid(lse - layer.sinks.float().view(1, -1, 1))[..., None]).to(output.dtype)

    def mask(self, window: int | None) -> BlockMask:
        if window in self._block_masks:
            return self._block_masks[window]
        on_device = partial(torch.as_tensor, dtype=torch.int32, device=self.positions.device)
        position, end = on_device(self._position), on_device(self._end)
        reach = on_device(window or 2**30)  # a tensor, so that one kernel serves every window

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < end[key]) & (position[query] - position[key] < reach)

        # The kernel wants each row of blocks as a count, and the columns with the counted ones first.
        lists = (
            part for blocks in self._blocks(window or 2**30) for part in (blocks.sum(1), (~blocks).argsort(1, "stable"))
        )
        counts, columns, full_counts, full_columns = (on_device(part[None, None]) for part in lists)
        size = len(self._end)
        self._block_masks[window] = BlockMask.from_kv_blocks(
            counts, columns, full_counts, full_columns, BLOCK, sees, seq_lengths=(size, size)
        )
        return self._block_masks[window]

    def _blocks(self, reach: int) -> tuple[np.ndarray, np.ndarray]:
        """[query blocks, key blocks]: those that need the mask, and those in which every query sees every key."""
        positions, ends = self._position.reshape(-1, BLOCK), self._end.reshape(-1, BLOCK)
        lowest, highest, first = positions.min(1), positions.max(1), BLOCK * np.arange(len(ends))
        query = first[:, None]
        some = (first <= query) & (query < ends.max(1)) & (lowest[:, None] - highest < reach)
        every = (first < query) & (query + BLOCK <= ends.min(1)) & (highest[:, None] - lowest < reach)
        return some & ~every, every


def why_unusable(config: Any, distribution: Distribution, dtype: torch.dtype, device: torch.device) -> str | None:
    """Compiles attention and the head for the model's shapes, and compares their gradients with the plain ones."""
    heads, groups, width = attention_shape(config)
    segments = [Segment(150), Segment(40, 0), Segment(1, 1), Segment(70, 0), Segment(30), Segment(50, 4)]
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
        logits = normal(TRIAL_ROWS, config.vocab_size)
        targets = torch.arange(TRIAL_ROWS, device=device) % distribution.id_count
        scores = distribution.score(logits, targets), compiled_score(distribution, logits, targets)
        return None if agree(scores[0][0], scores[1][0], [logits]) else "the compiled head differs from the plain one"
    except Exception as error:  # compilers fail in many ways, and the plain kernels need none
        return described(error)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
