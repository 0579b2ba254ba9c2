"""Writes a group's episodes in the teacher's own template and tokens, and has the teacher score them."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from ray.exceptions import RayTaskError

from actors.engines import Context
from actors.rollout.recorder import Exchange, Recorder
from actors.rollout.tasks import Distance, TeacherPool
from actors.workers import LOST
from common.chat.conversation import Conversation
from common.chat.overlap import shared
from common.chat.prompts import prompt_ids
from common.chat.template import RenderError
from common.errors import LostError, PeerLostError, RunError
from common.tokenizer.alignment import Aligner, Alignment, Chunk, Opening
from common.tokenizer.spelling import Spelling
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import TEACHER_COLUMNS, Columns, Prefix


@dataclass(frozen=True)
class AlignedTurn:
    """A turn in the teacher's tokens."""

    context: Sequence[int]
    alignment: Alignment
    chunks: list[Chunk]  # those that count

    @property
    def answer(self) -> list[int]:
        return self.alignment.teacher_ids[: self.chunks[-1][1][1]]


class TeacherScorer:
    def __init__(self, student: Tokenizer, teacher: Tokenizer, pool: TeacherPool) -> None:
        self._teacher, self._pool = teacher, pool
        (ours, our_space), (theirs, their_space) = map(_manner, (student, teacher))
        self._aligner, self._opening = Aligner(ours, theirs), Opening(our_space, their_space)
        # The teacher reads such a tag's spelling. It would find that so unlikely that the student unlearned the tag.
        self._own_tags = {token for tag, token in student.frozen.tags.items() if len(teacher.encode(tag)) > 1}
        self._open = [0] * len(pool.actors)

    async def score(self, recorders: Sequence[Recorder]) -> Distance:
        """Adds the teacher's columns to each turn."""
        aligned = [list(self.align(recorder)) for recorder in recorders]
        scores = iter(await self._ask([passage for turns in aligned for passage in _passages(turns)]))
        total = Distance()
        for recorder, turns in zip(recorders, aligned, strict=True):
            shares = _shares(turns, scores)
            for index, turn in enumerate(recorder.turns):
                chunks = turns[index].chunks if index in shares else []
                columns = to_columns(len(turn.ids), chunks, shares.get(index, np.empty(0)), self._pool.top_k)
                recorder.turns[index] = replace(turn, columns={**turn.columns, **columns})
                scored = np.flatnonzero(columns["teacher_chunks"])
                size = sum(len(turns[index].alignment.student_pieces[at]) for at in scored)
                nats = turn.columns["logprobs"][scored].sum(dtype=float) - columns["teacher_logprobs"].sum()
                total += Distance(len(turn.ids), len(turn.ids) - len(scored), size, float(nats))
        return total

    def align(self, recorder: Recorder) -> Iterator[AlignedTurn]:
        """It ends early if the teacher's template refuses a turn."""
        if isinstance(recorder.example.prompt, str):
            yield self._aligned(
                prompt_ids(self._teacher, recorder.example.for_teacher()), recorder.turns[0].ids, Opening()
            )
            return
        context: Sequence[int] = ()
        earlier: dict[Exchange, tuple[Conversation, Sequence[int]]] = {}
        with suppress(RenderError):
            for turn, exchange in zip(recorder.turns, recorder.exchanges, strict=True):
                parent = exchange.parent
                conversation = exchange.continues(*earlier[parent]) if parent else self._open_with(exchange, recorder)
                context = conversation.context = Prefix.of(conversation.context, context)
                yield (aligned := self._aligned(context, turn.ids, self._opening))
                earlier[exchange] = conversation, aligned.alignment.teacher_ids or self._aligner.teacher.end_ids[:1]

    def _open_with(self, exchange: Exchange, recorder: Recorder) -> Conversation:
        """An agent's history, or else the example's prompt."""
        example = replace(recorder.example, prompt=list(exchange.history)) if exchange.history else recorder.example
        messages = example.for_teacher().prompt
        assert not isinstance(messages, str)
        if exchange.history:
            return Conversation.of_untrusted(self._teacher, messages, exchange.tools, recorder.history)
        return Conversation(self._teacher, messages, example.tools, recorder.history, recorder.appended)

    def _aligned(self, context: Sequence[int], ids: Sequence[int], opening: Opening) -> AlignedTurn:
        alignment, room = self._aligner.align(ids, opening), self._pool.max_length - len(context)
        chunks = [
            ((start, end), theirs)
            for (start, end), theirs in alignment.chunks
            if theirs[1] <= room and self._own_tags.isdisjoint(ids[start:end])
        ]
        return AlignedTurn(context, alignment, chunks)

    async def _ask(self, rows: list[Context]) -> list[np.ndarray]:
        if not rows:
            return []
        index = min(range(len(self._open)), key=lambda index: (self._open[index], random.random()))
        self._open[index] += 1
        try:
            return await self._pool.actors[index].score.remote(rows, self._teacher.frozen.fingerprint)
        except (*LOST, LostError):
            raise PeerLostError("the teacher was lost") from None
        except RayTaskError as error:
            if "OutOfMemory" not in type(error.cause).__name__:
                raise
            raise RunError("the teacher ran out of memory; lower teacher.max_tokens, or give it more GPUs") from None
        finally:
            self._open[index] -= 1


def to_columns(length: int, chunks: Sequence[Chunk], scores: np.ndarray, top_k: int) -> Columns:
    """One turn's, from an engine's `scores` of the teacher's tokens. docs/formats.md says what each holds."""
    places, logprobs, shares = np.zeros(length, np.int32), np.zeros(length, np.float32), np.empty(0)
    if chunks:
        (starts, ends), (firsts, afters) = np.array(chunks).transpose(1, 2, 0)
        for start, end in zip(starts, ends, strict=True):
            places[start:end] = range(1, end - start + 1)
        before = np.append(0, scores[:, 0].cumsum(dtype=np.float64))
        logprobs[starts] = before[afters] - before[firsts]
    if chunks and top_k:
        top = np.pad(np.exp(scores[afters - 1, 1:]), [(0, 0), (0, top_k + 1 - scores.shape[1])])
        shares = np.column_stack([top, 1 - top.sum(1)]) * np.exp(before[afters - 1] - before[firsts])[:, None]
    return dict(zip(TEACHER_COLUMNS, (places, logprobs, shares.astype(np.float32).flatten()), strict=True))


def _runs(turns: Sequence[AlignedTurn]) -> list[list[int]]:
    """The turns that count, by index. They share a forward pass while each one's context extends the last."""
    runs: list[list[int]] = []
    so_far: tuple[int, ...] = ()
    for index, turn in enumerate(turns):
        if turn.chunks:
            if not runs or tuple(turn.context[: len(so_far)]) != so_far:
                runs.append([])
            runs[-1].append(index)
            so_far = (*turn.context, *turn.answer)
    return runs


def _passages(turns: Sequence[AlignedTurn]) -> Iterator[Context]:
    for run in _runs(turns):
        first, last = turns[run[0]], turns[run[-1]]
        yield Context(tuple(first.context), [*last.context, *last.answer][len(first.context) :])


def _shares(turns: Sequence[AlignedTurn], scores: Iterator[np.ndarray]) -> dict[int, np.ndarray]:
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
