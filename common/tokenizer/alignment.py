"""Pairs a student's tokens with a teacher's by the bytes that they cover, in time proportional to the length.

The student's bytes come from its IDs. Only the teacher encodes, and each of its tokens is checked against those bytes.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import Any

import tokenizers

from common.errors import InputError
from common.tokenizer.spelling import Spelling

Range = tuple[int, int]  # half-open
Chunk = tuple[Range, Range]  # the student's tokens, and the teacher's

NOT_UTF8 = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is in no character
NOWHERE = (-1, -1)


@dataclass(frozen=True)
class Alignment:
    teacher_ids: list[int] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    # Each token's bytes, without a space that its tokenizer put before the text. Start and end tokens have none.
    student_pieces: list[bytes] = field(default_factory=list, repr=False)
    teacher_pieces: list[bytes] = field(default_factory=list, repr=False)

    @property
    def masked(self) -> int:
        """How many of the student's tokens are in no chunk."""
        return len(self.student_pieces) - sum(end - start for (start, end), _ in self.chunks)


@dataclass(frozen=True)
class Opening:
    """Whether each side writes a space that is not part of the text before its first word."""

    student: bool = False
    teacher: bool = False


class Aligner:
    def __init__(self, student: Spelling, teacher: Spelling) -> None:
        self.student, self.teacher = student, teacher
        # Tokens that the teacher reads as a token of its own, and not as text.
        self._twins: dict[int, int] = {}
        self.shares_vocabulary = student.ordinary == teacher.ordinary
        if self.shares_vocabulary:
            self._twins = {token: token for token in student.ordinary}
        for content, token in student.added.items():
            twin = teacher.added.get(content)
            if twin is not None and (self.shares_vocabulary or twin in teacher.special):
                self._twins[token] = twin
        for token in student.end_ids if teacher.end_ids else ():
            if not (self.shares_vocabulary and self._twins.get(token) in teacher.end_ids):
                self._twins[token] = teacher.end_ids[0]

    def align_text(self, ids: Sequence[int]) -> Alignment:
        """For IDs that begin a text, and so may begin with a start token. The teacher's IDs never do."""
        start, found = self.student.start_id, Alignment()
        if ids and ids[0] == start and (len(ids) > 1 or start not in self.student.end_ids):
            found.student_pieces.append(b"")
            if self.shares_vocabulary and start in self._twins and self.teacher.start_id == self._twins[start]:
                self._add_twin(found, 0, self._twins[start], b"")
        return self._extend(found, ids, Opening(self.student.drops_space, self.teacher.adds_space))

    def align(self, ids: Sequence[int], opening: Opening) -> Alignment:
        """For IDs that follow a prompt."""
        return self._extend(Alignment(), ids, opening)

    def _extend(self, found: Alignment, ids: Sequence[int], opening: Opening) -> Alignment:
        known, ends, pieces = self.student.pieces, self.student.end_ids, found.student_pieces
        first = done = len(pieces)
        pieces += [known.get(token, b"") for token in ids[first:]]
        if opening.student and pieces[first:]:
            pieces[first] = pieces[first].removeprefix(b" ")
        breaks = [i for i in range(first, len(ids)) if ids[i] in self._twins or ids[i] in ends or ids[i] not in known]
        for index in [*breaks, len(ids)]:
            if done < index:
                self._add_text(found, done, index, opening.teacher and done == first)
            if index < len(ids) and ids[index] in ends:
                pieces[index] = b""
            if index < len(ids) and ids[index] in self._twins:
                self._add_twin(found, index, self._twins[ids[index]], pieces[index])
            done = index + 1
        return found

    def _add_twin(self, found: Alignment, index: int, twin: int, piece: bytes) -> None:
        found.chunks.append(((index, index + 1), (len(found.teacher_ids), len(found.teacher_ids) + 1)))
        found.teacher_ids.append(twin)
        found.teacher_pieces.append(piece)

    def _add_text(self, found: Alignment, start: int, end: int, after_space: bool) -> None:
        ours = found.student_pieces[start:end]
        if not any(ours):
            return
        ours[0] = b" " + ours[0] if after_space else ours[0]
        data = b"".join(ours)
        text = data.decode(errors="surrogateescape")
        encoding = self.teacher.encoder.encode(NOT_UTF8.sub("\ufffd", text), add_special_tokens=False)
        ids, known, special = encoding.ids, self.teacher.pieces, self.teacher.special
        theirs = [known[token] for token in ids]
        if special.isdisjoint(ids) and b"".join(theirs) == data:
            ends = list(accumulate(map(len, theirs)))
            places = list(zip([0, *ends], ends, strict=False))
        else:  # the unknown token is among the special ones
            places = list(_places(text, encoding, [None if token in special else known[token] for token in ids]))
        found.chunks.extend(_merge(ours, start, places, len(found.teacher_ids)))
        for index in (index for index, (start, _) in enumerate(places) if after_space and not start):
            theirs[index] = theirs[index][1:]
        found.teacher_ids.extend(ids)
        found.teacher_pieces.extend(theirs)


def aligner_of(student: Any, teacher: Any) -> Aligner:
    """For tokenizers of transformers or of `tokenizers`. It is kept until either gets other special or added tokens."""
    return _aligner(_described(student), _described(teacher))


def _described(tokenizer: Any) -> tuple[Any, ...]:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
    if not isinstance(backend := getattr(tokenizer, "backend_tokenizer", tokenizer), tokenizers.Tokenizer):
        raise InputError(f"expected a tokenizer, not {tokenizer!r:.80}; verbatim.load_tokenizer(name) gives one")
    end, start = (getattr(tokenizer, name, None) for name in ("eos_token_id", "bos_token_id"))
    if start is None:
        marked = backend.encode("a")
        start = marked.ids[0] if marked.special_tokens_mask[:1] == [1] else None
    return backend, () if end is None else (end,), start, len(backend.get_added_tokens_decoder())


@lru_cache(maxsize=8)
def _aligner(*sides: tuple[Any, ...]) -> Aligner:
    return Aligner(*(Spelling(backend.to_str(), ends, start) for backend, ends, start, _ in sides))


def _places(text: str, encoding: tokenizers.Encoding, pieces: Sequence[bytes | None]) -> Iterator[Range]:
    """The bytes that each teacher token covers, if they are its own. A normaliser may have changed them."""
    # No piece of valid text has 0xFF, so nothing matches an invalid byte.
    characters = [c.encode(errors="surrogateescape") for c in NOT_UTF8.sub("\udcff", text)]
    data, offsets, cursor = b"".join(characters), [0, *accumulate(map(len, characters))], 0
    for piece, (first, last) in zip(pieces, encoding.offsets, strict=True):
        low, high, place = offsets[first], offsets[last], NOWHERE
        # Offsets count characters, and may leave a word's space out. So they only say roughly where a token is.
        for start in (cursor, low, low - 1, high - len(piece)) if piece else ():
            assert piece
            if cursor <= start <= high and start + len(piece) >= low and data.startswith(piece, start):
                place = start, (cursor := start + len(piece))
                break
        yield place


def _merge(pieces: Sequence[bytes], first: int, places: Sequence[Range], first_teacher: int) -> Iterator[Chunk]:
    """A chunk runs from one byte at which both sides have a boundary to the next, over teacher tokens with no gap."""
    boundaries: dict[int, int] = {}
    for index, offset in enumerate(accumulate(map(len, pieces), initial=0), first):
        boundaries.setdefault(offset, index)  # a token with no bytes joins the next
    opened, reached = None, -1
    for index, (start, end) in enumerate(places, first_teacher):
        if start != reached or opened is None:
            opened = (boundaries[start], index) if start in boundaries else None
        if opened and end in boundaries:
            yield (opened[0], boundaries[end]), (opened[1], index + 1)
            opened = None
        reached = end
