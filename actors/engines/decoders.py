"""The torch engine's forward passes: one prefill for each prompt, then one token for each live row at a time."""

import inspect
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from common.attention import Layer, PackedLayout, Segment, attend, using
from common.models import Model, without_wrapper

PREFILL_TOKENS = 8192  # bounds the activations of one forward pass


class Decoder(Protocol):
    """Its rows are `counts[0]` of the first prompt, then `counts[1]` of the second, and so on."""

    def prefill(self, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        """The logits of each row's first token: [rows, vocabulary]."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows. Row i is then what was row `rows[i]`."""


class CachedDecoder:
    """Decodes many prompts together, from a cache that is allocated once. It is the model's attention layout."""

    def __init__(self, model: Model, length: int) -> None:
        self._model = model
        self._length = length
        self._cache: dict[torch.nn.Module, list[Tensor]] = {}  # keys and values: [rows, heads, length, dim]
        self._prefilling: tuple[PackedLayout, list[tuple[slice, slice]]] | None = None
        self._masks: dict[int | None, Tensor] = {}

    def prefill(self, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        device = self._model.device
        repeats = torch.tensor(counts, device=device)
        self._positions = torch.tensor([len(prompt) for prompt in prompts], device=device).repeat_interleave(repeats)
        logits, row = [], 0
        ids: list[int] = []
        places: list[tuple[slice, slice]] = []  # each prompt's rows in the cache, and its tokens in `ids`
        for index, (prompt, count) in enumerate(zip(prompts, counts, strict=True)):
            places.append((slice(row, row + count), slice(len(ids), len(ids) + len(prompt))))
            ids += prompt
            row += count
            if index + 1 == len(prompts) or len(ids) + len(prompts[index + 1]) > PREFILL_TOKENS:
                layout = PackedLayout([Segment(span.stop - span.start) for _, span in places], device)
                self._prefilling = layout, places
                last = torch.tensor([span.stop - 1 for _, span in places], device=device)
                logits.append(self._forward(torch.tensor([ids], device=device), layout.positions, last)[0])
                ids, places = [], []
        self._prefilling = None
        return torch.cat(logits).repeat_interleave(repeats, 0)

    def step(self, tokens: Tensor) -> Tensor:
        self._used = int(self._positions.max()) + 1
        self._rows = torch.arange(len(tokens), device=tokens.device)
        self._masks.clear()
        logits = self._forward(tokens[:, None], self._positions[:, None], 1)[:, 0]
        self._positions = self._positions + 1
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        moved = [(new, old) for new, old in enumerate(rows) if new != old]
        new, old = torch.tensor(moved, dtype=torch.long, device=self._positions.device).view(-1, 2).T
        for tensors in self._cache.values():
            for index, tensor in enumerate(tensors):
                tensor[new] = tensor[old]
                tensors[index] = tensor[: len(rows)]
        self._positions = self._positions[list(rows)]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.module not in self._cache:
            # Zeros, because a mask does not hide a NaN in unused memory.
            shapes = [(len(self._positions), new.shape[1], self._length, new.shape[3]) for new in (key, value)]
            self._cache[layer.module] = [value.new_zeros(shape) for shape in shapes]
        keys, values = self._cache[layer.module]
        if self._prefilling:
            layout, places = self._prefilling
            for rows, span in places:
                keys[rows, :, : span.stop - span.start] = key[:, :, span]
                values[rows, :, : span.stop - span.start] = value[:, :, span]
            return layout.attend(layer, query, key, value)
        keys[self._rows, :, self._positions] = key[:, :, 0]
        values[self._rows, :, self._positions] = value[:, :, 0]
        return attend(layer, query, keys[:, :, : self._used], values[:, :, : self._used], self._mask(layer.window))

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            distance = self._positions.view(-1, 1, 1, 1) - torch.arange(self._used, device=self._positions.device)
            self._masks[window] = (distance >= 0) & (distance < (window or self._used))
        return self._masks[window]

    def _forward(self, ids: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
        with using(self):
            return self._model(ids, position_ids=positions, use_cache=False, logits_to_keep=keep).logits


class NativeDecoder:
    """Decodes one prompt's rows with the model's own cache, for architectures that `CachedDecoder` does not fit."""

    def __init__(self, model: Model) -> None:
        self._model = model
        accepted = inspect.signature(without_wrapper(model).forward).parameters
        # The name depends on the architecture and on the version of transformers.
        self._name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache: Model = None

    def prefill(self, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        [prompt], [count] = prompts, counts
        logits = self._forward(torch.tensor([prompt], device=self._model.device))
        self.keep([0] * count)
        return logits.expand(count, -1)

    def step(self, tokens: Tensor) -> Tensor:
        return self._forward(tokens[:, None])

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))

    def _forward(self, ids: Tensor) -> Tensor:
        output = self._model(ids, use_cache=True, **{self._name: self._cache}, **self._options)
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]
