"""An episode's turns as the rows that train."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np

from common.trajectory import Grades, Row


@dataclass(frozen=True)
class Turn:
    context: Sequence[int]  # exactly what the engine was given
    ids: Sequence[int]
    logprobs: Sequence[float] | None = None  # None if the turn was written and not sampled
    versions: Sequence[int] | None = None
    teacher: Grades | None = None


def to_rows(turns: Sequence[Turn]) -> tuple[Row, ...]:
    """Turns share a row while each context extends the last. So every token trains once, in the context that it had."""
    runs: list[list[Turn]] = []
    so_far: list[int] = []
    for turn in turns:
        if not runs or list(turn.context[: len(so_far)]) != so_far:
            runs.append([])
        runs[-1].append(turn)
        so_far = [*turn.context, *turn.ids]
    return tuple(map(_row, runs))


def _row(turns: Sequence[Turn]) -> Row:
    ids = np.array([*turns[-1].context, *turns[-1].ids], np.int32)
    mask, logprobs, versions = np.zeros(len(ids), np.uint8), np.zeros(len(ids), np.float32), np.full_like(ids, -1)
    for turn in turns:
        span = slice(len(turn.context), len(turn.context) + len(turn.ids))
        mask[span], logprobs[span], versions[span] = 1, turn.logprobs or 0, turn.versions or -1
    if turns[0].logprobs is None:
        return Row(ids, mask)
    if not (grades := [turn.teacher for turn in turns if turn.teacher]):
        return Row(ids, mask, logprobs, versions)
    chunks, scores = np.zeros_like(ids), np.zeros_like(logprobs)
    chunks[mask == 1], scores[mask == 1], ranked = map(np.concatenate, zip(*map(astuple, grades), strict=True))
    return Row(ids, mask, logprobs, versions, Grades(chunks, scores, ranked))
