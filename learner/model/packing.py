"""Lays a step's episodes out as micro-batches within a token budget.

An episode is never split between micro-batches, because a sequence mean needs all of its tokens.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from common.image_tokens import Images, keyed
from common.model.trees import Packed, Segment, distinct_tokens, in_tree_order, shared_length
from common.trajectory import EXPERTS, Columns, Episode, TokenSequence


@dataclass(frozen=True)
class WeightedEpisode:
    episode: Episode
    advantage: float | np.ndarray  # or one for each sampled token


@dataclass(frozen=True, eq=False)
class PackedBatch:
    input_ids: np.ndarray  # [1, tokens] when packed, else [rows, longest]
    segments: tuple[Segment, ...] | None  # None for separate rows
    # One entry for each of the n sampled tokens:
    sources: np.ndarray  # the place in the flattened input that predicts it
    targets: np.ndarray
    columns: Columns
    episodes: np.ndarray  # counted from 0
    advantages: np.ndarray
    replayed: np.ndarray  # the sampled tokens whose recorded experts their sources take
    images: Images  # by their places in the flattened input


def pack(groups: Sequence[Sequence[WeightedEpisode]], budget: int, ranks: int = 1) -> list[PackedBatch]:
    """In each batch no prefix appears twice, and nothing is padded. They are about equally long."""
    shares = [share for group in groups if _sequences(group) for share in _split(group, budget)]
    sizes = list(map(_tokens, shares))
    # To repeat a prefix on a rank that would be idle costs no time.
    while len(shares) < ranks and (divisible := [i for i, share in enumerate(shares) if len(share) > 1]):
        whole = shares[index := max(divisible, key=sizes.__getitem__)]
        shares[index : index + 1] = halves = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        sizes[index : index + 1] = map(_tokens, halves)

    # What all begin with, such as a system prompt, takes its room once in each batch.
    inputs = [_inputs(sequence) for share in shares for sequence in _sequences(share)]
    common = min([budget - 1, *(shared_length(inputs[0], ids) for ids in inputs)])
    sizes, budget = [max(1, size - common) for size in sizes], budget - common
    rounds = math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks))
    bins: list[tuple[int, list[int]]] = [(0, [])] * (rounds * ranks)  # a heap of the tokens and the shares in each
    for index in sorted(range(len(shares)), key=lambda index: -sizes[index]):
        if bins[0][0] and bins[0][0] + sizes[index] > budget:
            for _ in range(ranks):
                heapq.heappush(bins, (0, []))
        tokens, members = bins[0]
        heapq.heapreplace(bins, (tokens + sizes[index], [*members, index]))
    return [_packed([own for index in sorted(members) for own in shares[index]]) for _, members in bins if members]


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
    return keyed(sequence.token_ids, sequence.images)[: np.flatnonzero(sequence.loss_mask)[-1]]


def _tokens(episodes: Sequence[WeightedEpisode]) -> int:
    return distinct_tokens(list(map(_inputs, _sequences(episodes))))


def _split(group: Sequence[WeightedEpisode], budget: int) -> list[list[WeightedEpisode]]:
    """Into runs of episodes within the budget, which are cut where the fewest tokens must be repeated."""
    episodes = [weighted for weighted in group if _sequences([weighted])]
    if _tokens(episodes) <= budget:
        return [episodes]
    episodes = [episodes[index] for index in in_tree_order([_inputs(_sequences([own])[-1]) for own in episodes])]
    alone = np.array([_tokens([weighted]) for weighted in episodes])
    added = np.array([alone[0], *map(_tokens, pairwise(episodes))]) - np.append(0, alone[:-1])  # to the one before
    repeated, totals = alone - added, np.cumsum(added)
    costs, firsts = (
        np.zeros(len(episodes) + 1),
        [],
    )  # the least for so many episodes, and where the last run then starts
    for last in range(len(episodes)):
        fits = np.append(alone[:last] + totals[last] - totals[:last] <= budget, True)
        options = np.where(fits, costs[: last + 1] + repeated[: last + 1] + 1, np.inf)
        firsts.append(int(options.argmin()))
        costs[last + 1] = options.min()
    cuts = [len(episodes)]
    while cuts[-1]:
        cuts.append(firsts[cuts[-1] - 1])
    return [episodes[start:stop] for start, stop in pairwise(reversed(cuts))]


def _packed(episodes: Sequence[WeightedEpisode]) -> PackedBatch:
    packed = Packed.of(list(map(_inputs, _sequences(episodes))))
    return _batch(episodes, packed.ids[None], packed.segments, packed.places)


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
    sources = np.concatenate([at[np.flatnonzero(s.loss_mask) - 1] for at, s in zip(places, sequences, strict=True)])
    images = {int(at[start]): own for at, s in zip(places, sequences, strict=True) for start, own in s.images.items()}
    input_ids = input_ids.astype(np.int64)
    input_ids.put(list(images), [image.ids[0] for image in images.values()])  # in place of their keys
    return PackedBatch(
        input_ids=input_ids,
        images=dict(sorted(images.items())),
        segments=segments,
        sources=sources,
        targets=np.concatenate([sequence.token_ids[sequence.loss_mask == 1] for sequence in sequences]).astype(
            np.int64
        ),
        columns={
            name: np.concatenate([sequence.sampled(name) for sequence in sequences]) for name in sequences[0].columns
        },
        episodes=np.repeat(np.arange(len(episodes)), [weighted.episode.sampled_tokens for weighted in episodes]),
        advantages=np.concatenate([np.full(own.episode.sampled_tokens, own.advantage, np.float32) for own in episodes]),
        replayed=_replayed(sequences, places, sources) if EXPERTS in sequences[0].columns else np.empty(0, np.int64),
    )


def _replayed(
    sequences: Sequence[TokenSequence], places: Sequence[np.ndarray] | np.ndarray, sources: np.ndarray
) -> np.ndarray:
    """One for each place. After an update in flight the engine routes a context anew, and does not report that. So
    experts are not replayed at a place that a token of newer weights has seen."""
    versions, newest = [sequence.sampled("policy_versions") for sequence in sequences], np.zeros(1 + sources.max(), int)
    for at, own, sequence in zip(places, versions, sequences, strict=True):
        seen = at[: len(_inputs(sequence))]
        newest[seen] = np.maximum(newest[seen], own.max())
    current = np.flatnonzero(np.concatenate(versions) == newest[sources])
    return current[np.unique(sources[current], return_index=True)[1]]
