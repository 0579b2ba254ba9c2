"""Retells a group's episodes in the teacher's own template and tokens, and has the teacher score them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from ray.exceptions import RayActorError, RayTaskError

from actors.engines import Context
from actors.rollout.rollouts import Played
from actors.rollout.tasks import Distance
from actors.teacher.actor import TeacherPool
from common.chat.conversation import Conversation
from common.chat.overlap import shared
from common.chat.prompts import prompt_ids
from common.chat.template import RenderError
from common.config import Config
from common.data.examples import Example
from common.errors import LostError, PeerLostError, RunError
from common.tokenizer.alignment import Aligner, Alignment, Chunk, Opening
from common.tokenizer.spelling import Spelling
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Grades


@dataclass(frozen=True)
class Retold:
    """One turn."""

    context: tuple[int, ...]
    alignment: Alignment
    chunks: list[Chunk]  # those that count

    @property
    def answer(self) -> list[int]:
        return self.alignment.teacher_ids[: self.chunks[-1][1][1]]


class Grader:
    def __init__(self, config: Config, student: Tokenizer, teacher: Tokenizer, faculty: TeacherPool) -> None:
        self._config, self._teacher, self._faculty = config, teacher, faculty
        (ours, our_space), (theirs, their_space) = map(_manner, (student, teacher))
        self._aligner, self._opening = Aligner(ours, theirs), Opening(our_space, their_space)
        # The teacher reads such a tag's spelling. It would find that so unlikely that the student unlearned the tag.
        self._own_tags = {token for tag, token in student.frozen.tags.items() if len(teacher.encode(tag)) > 1}
        self._open = [0] * len(faculty.actors)

    async def grade(self, row: Example, plays: Sequence[Played]) -> Distance:
        """Puts the grades on each turn."""
        retold = [list(self.retell(row, played)) for played in plays]
        scores = iter(await self._score([passage for turns in retold for passage in _passages(turns)]))
        total = Distance()
        for played, turns in zip(plays, retold, strict=True):
            shares = _shares(turns, scores)
            for index, turn in enumerate(played.turns):
                chunks = turns[index].chunks if index in shares else []
                grades = to_grades(
                    len(turn.ids), chunks, shares.get(index, np.empty(0)), self._config.distill.top_k_needed
                )
                played.turns[index] = replace(turn, teacher=grades)
                total += Distance(len(turn.ids), int((grades.chunks == 0).sum()))
                if chunks:
                    pieces, scored = turns[index].alignment.student_pieces, np.flatnonzero(grades.chunks)
                    difference = np.array(turn.logprobs)[scored].sum() - grades.logprobs.sum()
                    total += Distance(bytes=sum(len(pieces[at]) for at in scored), nats=float(difference))
        return total

    def retell(self, row: Example, played: Played) -> Iterator[Retold]:
        """It ends early if the teacher's template refuses a turn."""
        if isinstance(row.prompt, str):
            yield self._retold(prompt_ids(self._teacher, row), played.turns[0].ids, Opening())
            return
        with suppress(RenderError):
            history = self._config.episode.history
            conversation = Conversation(self._teacher, row.prompt, row.tools, history, played.appended)
            for index, turn in enumerate(played.turns):
                yield (retold := self._retold(conversation.context, turn.ids, self._opening))
                ids = retold.alignment.teacher_ids or self._aligner.teacher.end_ids[:1]
                if index + 1 < len(played.turns):
                    played.exchanges[index].continues(conversation, ids)

    def _retold(self, context: Sequence[int], ids: Sequence[int], opening: Opening) -> Retold:
        alignment, room = self._aligner.align(ids, opening), self._faculty.max_length - len(context)
        chunks = [
            ((start, end), theirs)
            for (start, end), theirs in alignment.chunks
            if theirs[1] <= room and self._own_tags.isdisjoint(ids[start:end])
        ]
        return Retold(tuple(context), alignment, chunks)

    async def _score(self, rows: list[Context]) -> list[np.ndarray]:
        if not rows:
            return []
        index = min(range(len(self._open)), key=lambda index: (self._open[index], random.random()))
        self._open[index] += 1
        try:
            return await self._faculty.actors[index].score.remote(rows, self._teacher.frozen.fingerprint)
        except (RayActorError, LostError):
            raise PeerLostError("the teacher was lost") from None
        except RayTaskError as error:
            if "OutOfMemory" not in type(error.cause).__name__:
                raise
            raise RunError("the teacher ran out of memory; lower teacher.max_tokens, or give it more GPUs") from None
        finally:
            self._open[index] -= 1


def to_grades(length: int, chunks: Sequence[Chunk], scores: np.ndarray, ranked: int) -> Grades:
    """`scores` are an engine's, for the teacher's tokens of one turn."""
    places, logprobs = np.zeros(length, np.int32), np.zeros(length, np.float32)
    if not chunks:
        return Grades(places, logprobs, np.empty(0, np.float32))
    (starts, ends), (firsts, afters) = np.array(chunks).transpose(1, 2, 0)
    for start, end in zip(starts, ends, strict=True):
        places[start:end] = range(1, end - start + 1)
    before = np.append(0, scores[:, 0].cumsum(dtype=np.float64))
    logprobs[starts] = before[afters] - before[firsts]
    if not ranked:
        return Grades(places, logprobs, np.empty(0, np.float32))
    top = np.pad(np.exp(scores[afters - 1, 1:]), [(0, 0), (0, ranked + 1 - scores.shape[1])])
    shares = np.column_stack([top, 1 - top.sum(1)]) * np.exp(before[afters - 1] - before[firsts])[:, None]
    return Grades(places, logprobs, shares.astype(np.float32).flatten())


def _runs(turns: Sequence[Retold]) -> list[list[int]]:
    """The turns that count, by index. They share a forward pass while each one's context extends the last."""
    runs: list[list[int]] = []
    so_far: tuple[int, ...] = ()
    for index, turn in enumerate(turns):
        if turn.chunks:
            if not runs or turn.context[: len(so_far)] != so_far:
                runs.append([])
            runs[-1].append(index)
            so_far = (*turn.context, *turn.answer)
    return runs


def _passages(turns: Sequence[Retold]) -> Iterator[Context]:
    for run in _runs(turns):
        first, last = turns[run[0]], turns[run[-1]]
        yield Context(first.context, [*last.context, *last.answer][len(first.context) :])


def _shares(turns: Sequence[Retold], scores: Iterator[np.ndarray]) -> dict[int, np.ndarray]:
    """The scores of each turn that counts, from those of its passage."""
    found = {}
    for run, passage in zip(_runs(turns), scores, strict=False):
        for index in run:
            start = len(turns[index].context) - len(turns[run[0]].context)
            found[index] = passage[start : start + len(turns[index].answer)]
    return found


def _manner(tokenizer: Tokenizer) -> tuple[Spelling, bool]:
    """Its spelling, with the end token that its template writes first; and whether an answer begins with a space."""
    question, answer = {"role": "user", "content": "?"}, {"role": "assistant", "content": "A"}
    written: list[int] = []
    with suppress(RenderError):
        prompt = tokenizer.encode(tokenizer.template.render([question]))
        whole = tokenizer.encode(tokenizer.template.render([question, answer], to_be_answered=False))
        written = whole[shared(prompt, whole) :]
    ends = [*written, tokenizer.transformers.eos_token_id, *tokenizer.stop_ids]
    spelling = Spelling(tokenizer.frozen.fields()["backend"], [token for token in ends if token in tokenizer.stop_ids])
    return spelling, b"".join(spelling.pieces[token] for token in written).startswith(b" A")
