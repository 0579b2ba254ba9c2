"""Prefix trees: sequences laid end to end so that each distinct prefix appears once, depth first."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Segment:
    """A run of tokens that continues its parent. A parent comes first, and all its descendants follow it at once."""

    length: int
    parent: int | None = None


class Tree:
    """A token sees the tokens from the root to itself. So query i sees key k if k <= i < `ends[k]`."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments, self.lengths = segments, [segment.length for segment in segments]
        self.stops: list[int] = np.cumsum(self.lengths).tolist()
        self.starts, self.depths, self.subtree_stops = [0, *self.stops[:-1]], [0] * len(segments), self.stops[:]
        children = [(index, segment.parent) for index, segment in enumerate(segments) if segment.parent is not None]
        for index, parent in children:
            self.depths[index] = self.depths[parent] + self.lengths[parent]
        for index, parent in reversed(children):
            self.subtree_stops[parent] = max(self.subtree_stops[parent], self.subtree_stops[index])
        # For each token:
        self.positions = np.arange(self.stops[-1]) + np.repeat(np.subtract(self.depths, self.starts), self.lengths)
        self.ends = np.repeat(self.subtree_stops, self.lengths)

    def ancestors(self, index: int) -> list[int]:
        """From the root down."""
        found: list[int] = []
        while (parent := self.segments[index].parent) is not None:
            found.append(index := parent)
        return found[::-1]

    def cut(self, longest: int) -> "Tree":
        """The same tokens, with each longer segment made a chain."""
        pieces: list[Segment] = []
        lasts: dict[int | None, int | None] = {None: None}
        for index, segment in enumerate(self.segments):
            lasts[index] = lasts[segment.parent]
            for start in range(0, segment.length, longest):
                pieces.append(Segment(min(longest, segment.length - start), lasts[index]))
                lasts[index] = len(pieces) - 1
        return Tree(pieces)


@dataclass(frozen=True)
class Packed:
    ids: np.ndarray
    segments: tuple[Segment, ...]  # each sequence ends where one of them does
    places: list[np.ndarray]  # for each sequence, where its tokens lie in `ids`

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> Self:
        pieces, places, size = [], dict[int, np.ndarray](), 0
        follows: dict[int, int] = {}  # by the first token of each segment, the token that it continues, or -1
        previous = path = np.empty(0, np.int64)
        for index in in_tree_order(sequences):
            kept = shared_length(previous, ids := sequences[index])
            path = places[index] = np.concatenate([path[:kept], np.arange(size, size + len(ids) - kept)])
            if kept < len(ids):
                follows[size] = fork = int(path[kept - 1]) if kept else -1
                follows.setdefault(fork + 1, fork)
            pieces.append(ids[kept:])
            previous, size = ids, size + len(ids) - kept
        spans = list(pairwise([*sorted(follows), size]))
        ending_at = {stop - 1: index for index, (_, stop) in enumerate(spans)}
        segments = tuple(Segment(stop - start, ending_at.get(follows[start])) for start, stop in spans)
        return cls(np.concatenate(pieces).astype(np.int64), segments, [places[index] for index in sorted(places)])


def in_tree_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Their indices, so that each shares as much with the one before it as with any earlier one."""
    return sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def distinct_tokens(sequences: Sequence[np.ndarray]) -> int:
    ordered = [sequences[index] for index in in_tree_order(sequences)]
    return sum(map(len, ordered)) - sum(map(shared_length, ordered, ordered[1:]))
