"""Lays a step's episodes out as micro-batches within a token budget.

An episode is never split between micro-batches, because a sequence mean needs all of its tokens.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from common.model.attention import Segment
from common.trajectory import Columns, Episode, TokenSequence


@dataclass(frozen=True)
class WeightedEpisode:
    episode: Episode
    advantage: float


@dataclass(frozen=True)
class PackedBatch:
    input_ids: np.ndarray  # [1, tokens] when packed, else [rows, longest]
    segments: tuple[Segment, ...] | None  # None for separate rows
    # One entry for each of the n sampled tokens:
    sources: np.ndarray  # the place in the flattened input that predicts it
    targets: np.ndarray
    columns: Columns
    episodes: np.ndarray  # an index into `advantages`
    advantages: np.ndarray  # [episodes]


@dataclass(frozen=True)
class _Share:
    """Episodes of one group, with the length of the prefix that all their sequences have in common."""

    episodes: list[WeightedEpisode]
    prefix: int

    @property
    def tokens(self) -> int:
        return self.prefix + sum(len(_inputs(sequence)) - self.prefix for sequence in _sequences(self.episodes))

    def halves(self) -> list["_Share"]:
        middle = len(self.episodes) // 2
        return [_Share(self.episodes[:middle], self.prefix), _Share(self.episodes[middle:], self.prefix)]


def pack(groups: Sequence[Sequence[WeightedEpisode]], budget: int, ranks: int = 1) -> list[PackedBatch]:
    """Each group's common prefix appears once, and nothing is padded. The batches are about equally long."""
    shares = [share for group in groups if _sequences(group) for share in _split(group, budget)]
    # To repeat a prefix on a rank that would be idle costs no time.
    while len(shares) < ranks and (divisible := [i for i, share in enumerate(shares) if len(share.episodes) > 1]):
        index = max(divisible, key=lambda index: shares[index].tokens)
        shares[index : index + 1] = shares[index].halves()

    sizes = [share.tokens for share in shares]
    rounds = math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks))
    bins: list[tuple[int, list[int]]] = [(0, [])] * (rounds * ranks)  # a heap of the tokens and the shares in each
    for index in sorted(range(len(shares)), key=lambda index: -sizes[index]):
        if bins[0][0] and bins[0][0] + sizes[index] > budget:
            for _ in range(ranks):
                heapq.heappush(bins, (0, []))
        tokens, members = bins[0]
        heapq.heapreplace(bins, (tokens + sizes[index], [*members, index]))
    return [_packed([shares[index] for index in sorted(members)]) for _, members in bins if members]


def pad(groups: Sequence[Sequence[WeightedEpisode]], budget: int, ranks: int = 1) -> list[PackedBatch]:
    """A row each, for models that cannot share a prefix. Padding is on the right, where no token sees it."""
    episodes = [weighted for group in groups for weighted in group if _sequences([weighted])]
    batches: list[list[WeightedEpisode]] = []
    for weighted in episodes:
        sequences = _sequences([*batches[-1], weighted]) if batches else []
        is_full = len(sequences) * max((len(_inputs(sequence)) for sequence in sequences), default=0) > budget
        if not batches or is_full or len(batches[-1]) >= len(episodes) / ranks:
            batches.append([])
        batches[-1].append(weighted)
    return list(map(_padded, batches))


def _sequences(episodes: Sequence[WeightedEpisode]) -> list[TokenSequence]:
    return [sequence for weighted in episodes for sequence in weighted.episode.sequences if sequence.loss_mask.any()]


def _inputs(sequence: TokenSequence) -> np.ndarray:
    """What comes before the last sampled token. Nothing later predicts anything that trains."""
    return sequence.token_ids[: np.flatnonzero(sequence.loss_mask)[-1]]


def _split(group: Sequence[WeightedEpisode], budget: int) -> Iterator[_Share]:
    first, *others = map(_inputs, _sequences(group))
    prefix = len(first)
    for ids in others:
        prefix = min(prefix, len(ids))
        prefix = int(np.append(first[:prefix] != ids[:prefix], True).argmax())
    episodes: list[WeightedEpisode] = []
    tokens = prefix
    for weighted in group:
        if not _sequences([weighted]):
            continue
        own = _Share([weighted], prefix).tokens - prefix
        if episodes and tokens + own > budget:
            yield _Share(episodes, prefix)
            episodes, tokens = [], prefix
        episodes.append(weighted)
        tokens += own
    yield _Share(episodes, prefix)


def _packed(shares: Sequence[_Share]) -> PackedBatch:
    pieces, places, segments, end = [], [], [], 0
    for share in shares:
        inputs = [_inputs(sequence) for sequence in _sequences(share.episodes)]
        pieces += [inputs[0][: share.prefix], *(ids[share.prefix :] for ids in inputs)]
        segments.append(Segment(share.prefix, tuple(len(ids) - share.prefix for ids in inputs)))
        shared = end + np.arange(share.prefix)
        end += share.prefix
        for length in segments[-1].branches:
            places.append(np.concatenate([shared, end + np.arange(length)]))
            end += length
    episodes = [weighted for share in shares for weighted in share.episodes]
    return _batch(episodes, np.concatenate(pieces)[None], tuple(segments), places)


def _padded(episodes: Sequence[WeightedEpisode]) -> PackedBatch:
    inputs = [_inputs(sequence) for sequence in _sequences(episodes)]
    width = max(map(len, inputs))
    input_ids = np.stack([np.pad(ids, (0, width - len(ids))) for ids in inputs])
    return _batch(episodes, input_ids, None, np.arange(input_ids.size).reshape(input_ids.shape))


def _batch(
    episodes: Sequence[WeightedEpisode],
    input_ids: np.ndarray,
    segments: tuple[Segment, ...] | None,
    places: Sequence[np.ndarray] | np.ndarray,  # for each sequence, where each of its inputs lies in `input_ids`
) -> PackedBatch:
    sequences = _sequences(episodes)
    return PackedBatch(
        input_ids=input_ids.astype(np.int64),
        segments=segments,
        sources=np.concatenate([at[np.flatnonzero(s.loss_mask) - 1] for at, s in zip(places, sequences, strict=True)]),
        targets=np.concatenate([sequence.token_ids[sequence.loss_mask == 1] for sequence in sequences]).astype(
            np.int64
        ),
        columns={
            name: np.concatenate([sequence.sampled(name) for sequence in sequences]) for name in sequences[0].columns
        },
        episodes=np.repeat(np.arange(len(episodes)), [weighted.episode.sampled_tokens for weighted in episodes]),
        advantages=np.array([weighted.advantage for weighted in episodes], np.float32),
    )
