"""The torch engine's forward passes: one prefill for each prompt, then one token for each live row at a time."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from actors.engines import PREFILL_TOKENS, Context
from common.model.attention import Layer, PackedLayout, Segment, attend, using
from common.model.loading import Model, without_wrapper


class Decoder(Protocol):
    def add(self, rows: Sequence[Context], length: int) -> Tensor:
        """Appends rows that will have at most `length` tokens. Returns their next logits: [rows, vocabulary]."""

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows. Row i is then what was row `rows[i]`."""


class Prefill:
    """Rows as one packed sequence, in which neighbours with the same prompt share it."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.segments: list[Segment] = []
        self.places: list[tuple[slice, slice, slice]] = []  # rows of the cache, their columns, and the same in `ids`
        self.last: list[int] = []  # in `ids`, for each row
        self.sources: list[int] = []  # in `ids`, what predicts each sampled token

    def append(self, row: int, context: Context, is_new_prompt: bool) -> None:
        size, tail = len(context.prompt), len(context.sampled)
        if is_new_prompt:
            self._prompt = len(self.places)
            self.places.append((slice(row, row), slice(0, size), self._extend(context.prompt)))
            self.segments.append(Segment(size))
        rows, columns, span = self.places[self._prompt]
        self.places[self._prompt] = slice(rows.start, row + 1), columns, span
        if tail:
            self.sources += [span.stop - 1, *range(len(self.ids), len(self.ids) + tail - 1)]
            span = self._extend(context.sampled)
            self.places.append((slice(row, row + 1), slice(size, size + tail), span))
            self.segments[-1] = Segment(size, (*self.segments[-1].branches, tail))
        self.last.append(span.stop - 1)

    def _extend(self, ids: Sequence[int]) -> slice:
        self.ids += ids
        return slice(len(self.ids) - len(ids), len(self.ids))


def prefills(rows: Sequence[Context], first_row: int) -> Iterator[Prefill]:
    prefill, prompt = Prefill(), None
    for row, context in enumerate(rows, first_row):
        added = len(context.sampled) + (0 if context.prompt == prompt else len(context.prompt))
        if prefill.ids and added and len(prefill.ids) + added > PREFILL_TOKENS:
            yield prefill
            prefill, prompt = Prefill(), None
        prefill.append(row, context, context.prompt != prompt)
        prompt = context.prompt
    yield prefill


class CachedDecoder:
    """Decodes many prompts together, from a cache that grows only when rows join. It is the attention layout."""

    def __init__(self, model: Model, most_rows: int) -> None:
        self._model, self._most_rows = model, most_rows
        self._capacity = self._length = 0
        self._cache: dict[torch.nn.Module, list[Tensor]] = {}  # keys and values: [capacity, heads, length, dim]
        self._positions = torch.empty(0, dtype=torch.long, device=model.device)
        self._prefilling: tuple[PackedLayout, Prefill] | None = None
        self._masks: dict[int | None, Tensor] = {}

    def add(self, rows: Sequence[Context], length: int) -> Tensor:
        first, tensor = len(self._positions), self._positions.new_tensor
        if first + len(rows) > self._capacity:
            self._capacity = max(first + len(rows), min(2 * self._capacity, self._most_rows))
        self._length = max(self._length, length)
        logits = []
        for prefill in prefills(rows, first):
            layout = PackedLayout(prefill.segments, self._model.device)
            self._prefilling = layout, prefill
            last, of_row = tensor(prefill.last).unique(return_inverse=True)
            logits.append(self._forward(tensor([prefill.ids]), layout.positions, last)[0, of_row])
        self._prefilling = None
        self._positions = torch.cat([self._positions, tensor([len(row.prompt) + len(row.sampled) for row in rows])])
        return torch.cat(logits)

    def step(self, tokens: Tensor) -> Tensor:
        self._used = int(self._positions.max()) + 1
        self._rows = torch.arange(len(tokens), device=tokens.device)
        self._masks.clear()
        logits = self._forward(tokens[:, None], self._positions[:, None], 1)[:, 0]
        self._positions = self._positions + 1
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        if moved := [(new, old) for new, old in enumerate(rows) if new != old]:
            new, old = self._positions.new_tensor(moved).T
            used = int(self._positions[old].max())
            for tensors in self._cache.values():
                for tensor in tensors:
                    tensor[new, :, :used] = tensor[old, :, :used]
        self._positions = self._positions[list(rows)]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._prefilling:
            layout, prefill = self._prefilling
            for cache, new in zip(self._grown(layer.module, key, value), (key, value), strict=True):
                for rows, columns, span in prefill.places:
                    cache[rows, :, columns] = new[:, :, span]
            return layout.attend(layer, query, key, value)
        keys, values = (cache[: len(query), :, : self._used] for cache in self._cache[layer.module])
        keys[self._rows, :, self._positions] = key[:, :, 0]
        values[self._rows, :, self._positions] = value[:, :, 0]
        return attend(layer, query, keys, values, self._mask(layer.window))

    def _grown(self, module: torch.nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        old = self._cache.get(module, [])
        if not old or (len(old[0]), old[0].shape[2]) != (self._capacity, self._length):
            # Zeros, because a mask does not hide a NaN in unused memory.
            self._cache[module] = [
                t.new_zeros(self._capacity, t.shape[1], self._length, t.shape[3]) for t in (key, value)
            ]
            for larger, kept in zip(self._cache[module], old, strict=False):
                larger[: len(kept), :, : kept.shape[2]] = kept
        return self._cache[module]

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            distance = self._positions.view(-1, 1, 1, 1) - torch.arange(self._used, device=self._positions.device)
            self._masks[window] = (distance >= 0) & (distance < (window or self._used))
        return self._masks[window]

    def _forward(self, ids: Tensor, positions: Tensor, keep: Tensor | int) -> Tensor:
        with using(self):
            return self._model(ids, position_ids=positions, use_cache=False, logits_to_keep=keep).logits


class NativeDecoder:
    """Decodes with the model's own cache, where `CachedDecoder` does not fit. It takes one prompt's rows, once."""

    def __init__(self, model: Model) -> None:
        self._model = model
        accepted = inspect.signature(without_wrapper(model).forward).parameters
        # The name depends on the architecture and on the version of transformers.
        self._name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache: Model = None

    def add(self, rows: Sequence[Context], length: int) -> Tensor:
        if rows[0].sampled:  # they began together, so they are equally long
            return self._forward(torch.tensor([[*r.prompt, *r.sampled] for r in rows], device=self._model.device))
        logits = self._forward(torch.tensor([rows[0].prompt], device=self._model.device))
        self.keep([0] * len(rows))
        return logits.expand(len(rows), -1)

    def step(self, tokens: Tensor) -> Tensor:
        return self._forward(tokens[:, None])

    def keep(self, rows: Sequence[int]) -> None:
        self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))

    def _forward(self, ids: Tensor) -> Tensor:
        output = self._model(ids, use_cache=True, **{self._name: self._cache}, **self._options)
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]
