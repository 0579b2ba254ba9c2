"""The torch engine's own cache. Each row has a slot in it, and an episode keeps its slot between its turns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from actors.engines import PREFILL_TOKENS, Context
from common.image_tokens import Images, images_in, keyed
from common.model.attention import Layer, Mixer, attend, using
from common.model.cpu_attention import decode_after
from common.model.loading import Model
from common.model.routing import Recording, routed_by
from common.model.trees import Packed, Tree
from common.model.vision import VisionTower

PIECE_TOKENS = 1024  # bounds the mask of one attention call
SHARED_TOKENS = 64  # on a CPU, rows that begin with so many of the same read those keys only once
EMPTY = -1

_Run = tuple[slice | Tensor, int, int, int]  # rows in adjacent slots, the first slot, their keys, and those they share


@dataclass(frozen=True)
class _Piece:
    """Tokens that are computed once, from what the first of the slots holds, and written to all of them."""

    slots: list[int]
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class _Sequence:
    ids: np.ndarray
    images: Images
    positions: np.ndarray  # [axes, tokens], and one more for the token that will follow


class CachedDecoder:
    """Decodes many prompts together, and computes only what no slot holds yet. It is the model's layout."""

    def __init__(self, model: Model, most_rows: int, max_length: int, tower: VisionTower | None = None) -> None:
        self._tower = tower
        self._model, self._bounds, self._is_on_cpu = model, (most_rows, max_length), model.device.type == "cpu"
        self._ids = np.full((0, 0), EMPTY)  # [slots, length]: what each holds
        self._keys: dict[torch.nn.Module, list[Tensor]] = {}  # and values: [slots, heads, length, dim]
        self._states: list[Tensor] = []  # of each mixer, after the last token of each slot
        self._live: list[tuple[int, int | None]] = []  # each row's slot and episode
        self._waiting: dict[int, int] = {}  # the slots of episodes between two turns, the oldest first
        self._lengths = np.zeros(most_rows, int)
        self._shifts = np.zeros(most_rows, int)  # from each slot's length to its next position
        self._pieces: list[_Piece] = []  # of the prefill under way
        self._mixers_seen = 0  # in the forward pass under way

    @property
    def is_empty(self) -> bool:
        return not (self._live or self._waiting)

    def add(self, rows: Sequence[Context], length: int) -> tuple[Tensor, list[int]]:
        slots = self._take_slots(rows, length)
        given = dict(zip(slots, map(self._sequence, rows), strict=True))
        sequences = [keyed(own.ids, own.images) for own in given.values()]
        for slot, ids in zip(slots, sequences, strict=True):
            self._reuse(slot, ids)
        wanted, computed = dict(zip(slots, map(len, sequences), strict=True)), dict.fromkeys(slots, 0)
        logits: dict[int, Tensor] = {}
        experts: dict[int, np.ndarray] = {}
        for pieces in _passes(self._missing(slots, sequences)):
            self._pieces = pieces
            lasts = np.cumsum([piece.length for piece in self._pieces]) - 1
            found = self._prefill([given[piece.slots[0]] for piece in pieces], lasts)
            for piece, last, own in zip(self._pieces, found, self._recording.at(lasts), strict=True):
                computed[piece.slots[0]] += piece.length
                logits |= {slot: last for slot in piece.slots if wanted[slot] == piece.stop}
                experts |= {slot: own for slot in piece.slots if wanted[slot] == piece.stop}
        self._pieces, self.experts = [], np.stack([experts[slot] for slot in slots])
        for slot, ids in zip(slots, sequences, strict=True):
            self._ids[slot, : len(ids)], self._lengths[slot] = ids, len(ids)
            self._shifts[slot] = given[slot].positions[0, -1] - len(ids)
        return torch.stack([logits[slot] for slot in slots]), list(computed.values())

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The rows go through in the order of their slots, so that neighbours share a call and nothing is copied."""
        order = np.argsort(slots := np.array([slot for slot, _ in self._live]))
        slots, ids = slots[order], np.array(tokens)[order]
        positions = self._lengths[slots]
        self._slots, self._positions = self._tensor(slots), self._tensor(positions)
        if self._is_on_cpu:
            self._runs: list[_Run] = list(self._neighbours(slots))
        else:  # more calls would cost more than the idle slots in between, which get a neighbour's query
            rows = self._tensor(np.searchsorted(slots, np.arange(slots[0], slots[-1] + 1)))
            self._runs = [(rows, slots[0], positions.max() + 1, 0)]
        self._masks: dict[int | None, Tensor] = {}
        logits = self._forward(ids[:, None], (positions + self._shifts[slots])[:, None], 1)[:, 0]
        self._ids[slots, positions], self._lengths[slots] = ids, positions + 1
        self.experts = self._recording.at(as_given := np.argsort(order))
        return logits[self._tensor(as_given)]

    def keep(self, rows: Sequence[int]) -> None:
        for slot, episode in (self._live[row] for row in sorted({*range(len(self._live))} - {*rows})):
            if episode is None:  # so that the rounding of a later batch does not depend on this one
                self._truncate(slot, 0)
            else:
                self._waiting[episode] = slot
        self._live = [self._live[row] for row in rows]

    # The layout

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.module not in self._keys:  # zeros, because a mask does not hide a NaN in unused memory
            slots, length = self._ids.shape
            self._keys[layer.module] = [t.new_zeros(slots, t.shape[1], length, t.shape[3]) for t in (key, value)]
        keys, values = self._keys[layer.module]
        outputs = []
        if self._pieces:
            for piece, q, k, v in zip(self._pieces, *(self._split(t, 2) for t in (query, key, value)), strict=True):
                keys[piece.slots, :, piece.start : piece.stop], values[piece.slots, :, piece.start : piece.stop] = k, v
                first, mask = max(0, piece.start + 1 - (layer.window or piece.stop)), None
                if layer.window:
                    mask = _visible(self._tensor(np.arange(piece.start, piece.stop)), first, piece.stop, layer.window)
                seen = piece.slots[0], slice(None), slice(first, piece.stop)
                outputs.append(attend(layer, q, keys[seen][None], values[seen][None], mask))
            return torch.cat(outputs, 2)
        keys[self._slots, :, self._positions], values[self._slots, :, self._positions] = key[:, :, 0], value[:, :, 0]
        if layer.window not in self._masks:
            longest = max(used for _, _, used, _ in self._runs)
            self._masks[layer.window] = _visible(self._positions, 0, longest, layer.window or longest)[:, None, None]
        for rows, slot, used, shared in self._runs:
            mask = self._masks[layer.window][rows, ..., :used]
            held = slice(slot, slot + len(mask)), slice(None), slice(used)
            if shared and not (layer.window or layer.is_unfused) and key.shape == value.shape:
                outputs.append(decode_after(shared, query[rows], keys[held], values[held], mask, layer.scale))
            else:
                outputs.append(attend(layer, query[rows], keys[held], values[held], mask))
        return torch.cat(outputs) if self._is_on_cpu else outputs[0][self._slots - slot]

    def recur(self, mix: Mixer, *inputs: Tensor) -> Tensor:
        index, self._mixers_seen = self._mixers_seen, self._mixers_seen + 1
        if not self._pieces:
            output, self._states[index][self._slots] = mix(self._states[index][self._slots], *inputs)
            return output
        outputs = []
        for piece, *own in zip(self._pieces, *(self._split(tensor, 1) for tensor in inputs), strict=True):
            output, state = mix(self._states[index][piece.slots[:1]] if piece.start else None, *own)
            if index == len(self._states):
                self._states.append(state.new_zeros(len(self._ids), *state.shape[1:]))
            self._states[index][piece.slots] = state
            outputs.append(output)
        return torch.cat(outputs, 1)

    # Slots

    def _neighbours(self, slots: np.ndarray) -> Iterator[_Run]:
        lengths = self._lengths[slots]
        ids = self._ids[slots, : lengths.max() + 1]
        common = ((ids[1:] != ids[:-1]) | (ids[1:] == EMPTY)).argmax(1)  # with the next row
        common[common < SHARED_TOKENS] = 0
        shares = np.pad(common > 0, 1)
        cuts = (np.diff(slots) > 1) | ((common == 0) & (shares[:-2] | shares[2:]))
        for start, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(slots)]):
            yield (
                slice(start, stop),
                slots[start],
                lengths[start:stop].max() + 1,
                min(common[start : stop - 1], default=0),
            )

    def _take_slots(self, rows: Sequence[Context], length: int) -> list[int]:
        """An episode's own, or else a free one, or else that of the episode which has waited longest."""
        own = [None if row.episode is None else self._waiting.pop(row.episode, None) for row in rows]
        taken = {*own, *self._waiting.values(), *(slot for slot, _ in self._live)}
        free, slots = [slot for slot in reversed(range(self._bounds[0])) if slot not in taken], []
        for slot in own:
            if slot is None:
                slot = free.pop() if free else self._waiting.pop(next(iter(self._waiting)))
            slots.append(slot)
        self._live += zip(slots, (row.episode for row in rows), strict=True)
        self._grow(max(slots) + 1, length)
        return slots

    def _grow(self, *needed: int) -> None:
        """By half at least, so that an episode's turns do not each copy the whole cache."""
        slots, length = old = self._ids.shape
        sizes = zip(needed, old, self._bounds, strict=True)
        new = [size if need <= size else max(need, min(size * 3 // 2, most)) for need, size, most in sizes]
        if new != list(old):
            more_slots, more_length, pad = new[0] - slots, new[1] - length, torch.nn.functional.pad
            self._ids = np.pad(self._ids, [(0, more_slots), (0, more_length)], constant_values=EMPTY)
            for tensors in self._keys.values():
                tensors[:] = [pad(tensor, (0, 0, 0, more_length, 0, 0, 0, more_slots)) for tensor in tensors]
            self._states = [torch.cat([s, s.new_zeros(more_slots, *s.shape[1:])]) for s in self._states]

    def _reuse(self, slot: int, ids: np.ndarray) -> None:
        """Leaves in the slot as much of the start of these IDs as any slot has. The last is needed for its logits."""
        differs = self._ids[:, : len(ids)] != ids
        differs[:, -1] = True
        matches = differs.argmax(1)
        if self._states:  # a state cannot be wound back
            matches[matches != self._lengths[: len(matches)]] = 0
        if (kept := matches[source := matches.argmax()]) > matches[slot]:
            self._ids[slot, :kept] = ids[:kept]
            for tensor in (tensor for tensors in self._keys.values() for tensor in tensors):
                tensor[slot, :, :kept] = tensor[source, :, :kept]
            for state in self._states:
                state[slot] = state[source]
        self._truncate(slot, kept)

    def _truncate(self, slot: int, length: int) -> None:
        self._ids[slot, length:], self._lengths[slot] = EMPTY, length

    def _missing(self, slots: Sequence[int], sequences: Sequence[np.ndarray]) -> Iterator[_Piece]:
        """Each distinct prefix that some slot lacks, parents first."""
        packed = Packed.of(sequences)
        tree = Tree(packed.segments).cut(PIECE_TOKENS)
        below: list[list[int]] = [[] for _ in tree.segments]
        for slot, places in sorted(zip(slots, packed.places, strict=True), key=lambda row: self._lengths[row[0]]):
            for index in (last := tree.stops.index(places[-1] + 1), *tree.ancestors(last)):
                below[index].append(slot)
        for start, stop, depth, owners in zip(tree.starts, tree.stops, tree.depths, below, strict=True):
            if lacking := [slot for slot in owners if self._lengths[slot] < depth + stop - start]:
                held = max(0, self._lengths[lacking[0]] - depth)
                yield _Piece(lacking, depth + held, depth + stop - start)

    def _sequence(self, row: Context) -> _Sequence:
        ids, images = np.array([*row.prompt, *row.sampled]), images_in(row.prompt) if self._tower else {}
        depths = np.arange(len(ids) + 1)
        ends = np.full_like(depths, len(depths))
        return _Sequence(ids, images, self._tower.positions(depths, ends, images) if self._tower else depths[None])

    def _prefill(self, sequences: Sequence[_Sequence], lasts: np.ndarray) -> Tensor:
        """Of the pieces, which are each from one of these sequences, and may begin or end within an image."""
        parts = list(zip(self._pieces, sequences, lasts + 1, strict=True))
        ids = np.concatenate([own.ids[piece.start : piece.stop] for piece, own, _ in parts])
        positions = np.concatenate([own.positions[:, piece.start : piece.stop] for piece, own, _ in parts], 1)
        shown = [
            (end - piece.stop + max(at, piece.start), image, slice(max(0, piece.start - at), piece.stop - at))
            for piece, own, end in parts
            for at, image in own.images.items()
            if piece.start - len(image.ids) < at < piece.stop
        ]
        images = self._tower.inputs(self._tensor(ids), shown) if self._tower else {}
        positions = positions[:, None] if len(positions) > 1 else positions  # M-RoPE's axes come before the batch's
        return self._forward(ids[None], positions, self._tensor(lasts), **images)[0]

    def _forward(self, ids: np.ndarray, positions: np.ndarray, keep: Tensor | int, **images: object) -> Tensor:
        self._mixers_seen, self._recording = 0, Recording()
        with using(self), routed_by(self._recording):
            inputs = {"input_ids": self._tensor(ids), "position_ids": self._tensor(positions)}
            return self._model(**inputs, **images, use_cache=False, logits_to_keep=keep).logits

    def _split(self, tensor: Tensor, dim: int) -> tuple[Tensor, ...]:
        return tensor.split([piece.length for piece in self._pieces], dim)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._model.device)


def _passes(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    together: list[_Piece] = []
    for piece in pieces:
        if sum(own.length for own in (*together, piece)) > PREFILL_TOKENS:
            yield together
            together = []
        together.append(piece)
    yield together


def _visible(positions: Tensor, first: int, stop: int, window: int) -> Tensor:
    """[queries, keys], for the keys from position `first` on."""
    distance = positions[:, None] - torch.arange(first, stop, device=positions.device)
    return (distance >= 0) & (distance < window)
