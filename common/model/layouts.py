"""A model's forward pass over a packed prefix tree, and the test of whether a model can be run that way."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.model.attention import NAME, Layer, Mixer, attend, using
from common.model.cpu_attention import TreeAttention
from common.model.loading import Model
from common.model.recurrence import MIXERS, follow_layouts
from common.model.trees import Segment, Tree

# Short segments share one kernel call, up to this many tokens. More would waste work on masked pairs.
BUNDLE_TOKENS = 256
# The most queries in a call whose mask or scores are held in memory.
MASKED_TOKENS = 512


class PackedLayout:
    """Segments laid end to end in a batch of one."""

    def __init__(self, segments: Sequence[Segment], device: torch.device | str) -> None:
        self.tree = Tree(segments)
        self.positions = torch.as_tensor(self.tree.positions[None], device=device)
        self.windows_seen: set[int | None] = set()
        self.mixers_seen = 0
        self._masks: dict[tuple[Tree, range, int | None], Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows_seen.add(layer.window)
        window = layer.window if layer.window and layer.window <= self.tree.positions.max() else None
        if not (query.is_cuda or window or layer.is_unfused) and key.shape == value.shape:
            return TreeAttention.apply(query, key, value, self.tree, layer.scale)
        tree = self._cut if window or layer.is_unfused or not query.is_cuda else self.tree
        # One split, as the backward pass of each slice would fill a tensor of the whole length.
        queries, keys, values = (tensor.split(tree.lengths, 2) for tensor in (query, key, value))

        def of_bundle(bundle: range) -> Tensor:
            earliest = min(tree.depths[index] for index in bundle) - window if window else -1
            seen = [*(i for i in tree.ancestors(bundle[0]) if tree.depths[i] + tree.lengths[i] > earliest), *bundle]
            mask = self._mask(tree, bundle, seen, window) if len(bundle) > 1 or window else None
            return attend(layer, _joined(queries, bundle), _joined(keys, seen), _joined(values, seen), mask)

        if layer.is_unfused and torch.is_grad_enabled():  # all the scores together would be quadratic in the length
            of_bundle = partial(checkpoint, of_bundle, use_reentrant=False, preserve_rng_state=False)
        return torch.cat(list(map(of_bundle, _bundles(tree))), 2)

    def recur(self, mix: Mixer, *inputs: Tensor) -> Tensor:
        """Each segment starts from its parent's last state. Autograd sums what siblings send back to it."""
        self.mixers_seen += 1
        states: dict[int | None, Tensor | None] = {None: None}
        outputs = []
        for index, own in enumerate(zip(*(tensor.split(self.tree.lengths, 1) for tensor in inputs), strict=True)):
            output, states[index] = mix(states[self.tree.segments[index].parent], *own)
            outputs.append(output)
        return torch.cat(outputs, 1)

    @cached_property
    def _cut(self) -> Tree:
        return self.tree.cut(MASKED_TOKENS)

    def _mask(self, tree: Tree, bundle: range, seen: Sequence[int], window: int | None) -> Tensor:
        if (tree, bundle, window) not in self._masks:
            keys = np.concatenate([np.arange(tree.starts[index], tree.stops[index]) for index in seen])
            queries = np.arange(tree.starts[bundle[0]], tree.stops[bundle[-1]])[:, None]
            mask = (keys <= queries) & (queries < tree.ends[keys])
            if window:
                mask &= tree.positions[queries] - window < tree.positions[keys]
            self._masks[tree, bundle, window] = torch.as_tensor(mask, device=self.positions.device)
        return self._masks[tree, bundle, window]


def _bundles(tree: Tree) -> list[range]:
    """Runs of segments. Whatever one of them sees is in its run, or is an ancestor of the run's first."""
    bundles: list[range] = []
    for index, stop in enumerate(tree.stops):
        first = bundles.pop()[0] if bundles and stop - tree.starts[bundles[-1][0]] <= BUNDLE_TOKENS else index
        bundles.append(range(first, index + 1))
    return bundles


def _joined(parts: Sequence[Tensor], indices: Sequence[int]) -> Tensor:
    return torch.cat([parts[index] for index in indices], 2) if len(indices) > 1 else parts[indices[0]]


def count_mixers(model: Model) -> int:
    """The convolutions and scans in a forward pass, if it has only layers of known kinds."""
    return sum(MIXERS.get(kind, 0) for kind in getattr(model.config.get_text_config(), "layer_types", None) or [])


def adopt_layouts(model: Model, agrees: Callable[[], bool]) -> str | None:
    """Switches the model to running inside layouts if that is right for it. Otherwise returns why it is not.

    `agrees` runs on the switched model, and compares it with what the model's own forward gave.
    """
    config = model.config.get_text_config()
    kinds, mixers = set(getattr(config, "layer_types", None) or []), count_mixers(model)
    # A short comparison can miss state that leaks slowly, so what the config admits to must all be accounted for.
    unknown = "it has layers other than attention, short convolutions and gated delta nets"
    if kinds - MIXERS.keys() or (getattr(model, "_is_stateful", False) and not mixers):
        return unknown
    if not model._supports_attention_backend and not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    window = getattr(config, "sliding_window", None) if "sliding_attention" in kinds or not kinds else None

    own = model.config._attn_implementation
    reason: str | None
    model.set_attn_implementation(NAME)
    follow_layouts(model)
    try:
        layout = PackedLayout([Segment(2)], model.device)
        with torch.no_grad(), using(layout):
            model(torch.zeros_like(layout.positions), position_ids=layout.positions, use_cache=False)
        if layout.mixers_seen != mixers:
            reason = unknown
        elif not layout.windows_seen or (window and layout.windows_seen == {None}):
            reason = "its attention depends on a mask of its own"
        else:
            reason = None if agrees() else "the result differs from its own forward pass"
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
        reason = f"its forward pass failed ({error})"
    if reason:
        model.set_attn_implementation(own)
    return reason


def same_logprobs(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two ways of computing logprobs differ by rounding alone.

    On random tokens in bf16, SmolLM2's rounding comes to 0.06, and logits that are a tenth too large to 0.9.
    """
    return bool((ours - theirs).abs().mean() < (2e-4 if dtype == torch.float32 else 0.3))
