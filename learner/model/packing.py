"""Lays a step's episodes out as micro-batches within a token budget.

An episode is never split between micro-batches, because a sequence mean needs all of its tokens.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from common.model.attention import Segment
from common.trajectory import Episode, Grades, Row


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
    sampler_logprobs: np.ndarray  # empty in SFT
    versions: np.ndarray  # likewise
    episodes: np.ndarray  # an index into `advantages`
    advantages: np.ndarray  # [episodes]
    teacher: Grades | None = None  # of the sampled tokens


@dataclass(frozen=True)
class _Share:
    """Episodes of one group, with the length of the prefix that all their rows have in common."""

    examples: list[WeightedEpisode]
    prefix: int

    @property
    def tokens(self) -> int:
        return self.prefix + sum(len(_inputs(row)) - self.prefix for row in _rows(self.examples))

    def halves(self) -> list["_Share"]:
        middle = len(self.examples) // 2
        return [_Share(self.examples[:middle], self.prefix), _Share(self.examples[middle:], self.prefix)]


def pack(groups: Sequence[Sequence[WeightedEpisode]], budget: int, ranks: int = 1) -> list[PackedBatch]:
    """Each group's common prefix appears once, and nothing is padded. The batches are about equally long."""
    shares = [share for group in groups if _rows(group) for share in _split(group, budget)]
    # To repeat a prefix on a rank that would be idle costs no time.
    while len(shares) < ranks and (divisible := [i for i, share in enumerate(shares) if len(share.examples) > 1]):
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
    examples = [example for group in groups for example in group if _rows([example])]
    batches: list[list[WeightedEpisode]] = []
    for example in examples:
        rows = _rows([*batches[-1], example]) if batches else []
        is_full = len(rows) * max((len(_inputs(row)) for row in rows), default=0) > budget
        if not batches or is_full or len(batches[-1]) >= len(examples) / ranks:
            batches.append([])
        batches[-1].append(example)
    return list(map(_padded, batches))


def _rows(examples: Sequence[WeightedEpisode]) -> list[Row]:
    return [row for example in examples for row in example.episode.rows if row.loss_mask.any()]


def _inputs(row: Row) -> np.ndarray:
    """What comes before the last sampled token. Nothing later predicts anything that trains."""
    return row.token_ids[: np.flatnonzero(row.loss_mask)[-1]]


def _split(group: Sequence[WeightedEpisode], budget: int) -> Iterator[_Share]:
    first, *others = map(_inputs, _rows(group))
    prefix = len(first)
    for ids in others:
        prefix = min(prefix, len(ids))
        prefix = int(np.append(first[:prefix] != ids[:prefix], True).argmax())
    examples: list[WeightedEpisode] = []
    tokens = prefix
    for example in group:
        if not _rows([example]):
            continue
        own = _Share([example], prefix).tokens - prefix
        if examples and tokens + own > budget:
            yield _Share(examples, prefix)
            examples, tokens = [], prefix
        examples.append(example)
        tokens += own
    yield _Share(examples, prefix)


def _packed(shares: Sequence[_Share]) -> PackedBatch:
    pieces, places, segments, end = [], [], [], 0
    for share in shares:
        inputs = [_inputs(row) for row in _rows(share.examples)]
        pieces += [inputs[0][: share.prefix], *(ids[share.prefix :] for ids in inputs)]
        segments.append(Segment(share.prefix, tuple(len(ids) - share.prefix for ids in inputs)))
        shared = end + np.arange(share.prefix)
        end += share.prefix
        for length in segments[-1].branches:
            places.append(np.concatenate([shared, end + np.arange(length)]))
            end += length
    examples = [example for share in shares for example in share.examples]
    return _batch(examples, np.concatenate(pieces)[None], tuple(segments), places)


def _padded(examples: Sequence[WeightedEpisode]) -> PackedBatch:
    inputs = [_inputs(row) for row in _rows(examples)]
    width = max(map(len, inputs))
    input_ids = np.stack([np.pad(ids, (0, width - len(ids))) for ids in inputs])
    return _batch(examples, input_ids, None, np.arange(input_ids.size).reshape(input_ids.shape))


def _batch(
    examples: Sequence[WeightedEpisode],
    input_ids: np.ndarray,
    segments: tuple[Segment, ...] | None,
    places: Sequence[np.ndarray] | np.ndarray,  # for each row, where each of its inputs lies in `input_ids`
) -> PackedBatch:
    rows = _rows(examples)
    sampled = [np.flatnonzero(row.loss_mask) for row in rows]

    def gather(column: str) -> np.ndarray:
        return np.concatenate([getattr(row, column)[at] for row, at in zip(rows, sampled, strict=True)])

    grades = [
        (row.teacher.chunks[at], row.teacher.logprobs[at], row.teacher.ranked)
        for row, at in zip(rows, sampled, strict=True)
        if row.teacher
    ]
    return PackedBatch(
        input_ids=input_ids.astype(np.int64),
        segments=segments,
        sources=np.concatenate([place[at - 1] for place, at in zip(places, sampled, strict=True)]),
        targets=gather("token_ids").astype(np.int64),
        sampler_logprobs=np.empty(0) if rows[0].logprobs is None else gather("logprobs"),
        versions=np.empty(0) if rows[0].logprobs is None else gather("policy_versions"),
        episodes=np.repeat(np.arange(len(examples)), [example.episode.sampled_tokens for example in examples]),
        advantages=np.array([example.advantage for example in examples], np.float32),
        teacher=Grades(*map(np.concatenate, zip(*grades, strict=True))) if grades else None,
    )
