"""Reads episodes back from a run's archive, as tokens that a person can look at."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile, groupby, islice, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from common import trajectory
from common.errors import InputError
from common.groups import is_flat
from common.images import ImageFile, mark_of
from common.store import MARKER, RunStore
from common.tokenizer.drift import changes
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import IMAGE_FILES, IMAGE_PLACES
from common.urls import Location

if TYPE_CHECKING:
    from common.tokenizer.tokenizer import Tokenizer

MARGIN = 64  # tokens read beyond a cut, so that it shows no drift and splits no character


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # a byte that is only part of a character is spelt as \xNN
    mask: int
    logprob: float | None  # None unless it was sampled
    version: int | None
    is_tag: bool
    becomes: list[int] | None  # what encoding again would make of it, and of its neighbours that change
    chunk: int | None  # in distillation, its place in its chunk; 0 if the teacher did not score it
    teacher_logprob: float | None  # of the chunk that it begins
    reads: str | None  # if it holds part of a character: the characters that it completes. An image's mark


@dataclass(frozen=True)
class Branch:
    number: int  # of its row, counted from 1
    parent: int | None  # the earlier row that shares the longest start with it
    shared: int  # tokens
    cause: str | None  # why an agent's call did not continue the row before

    def __str__(self) -> str:
        shares = f", which shares its first {self.shared} tokens with branch {self.parent}" if self.parent else ""
        return f"branch {self.number}{shares}{f': {self.cause}' if self.cause else ''}"


@dataclass(frozen=True)
class ViewedImage:
    mark: str  # stands for its tokens in the episode's text
    size: tuple[int, int]
    tokens: int
    url: str = field(repr=False)  # a data URL of the file, as the run was given it


@dataclass(frozen=True)
class Viewed:
    step: int
    group: str
    episode: int
    prompt_id: int
    reward: float | None
    rewards: dict[str, float | None]
    finish_reason: str
    trainable: bool
    is_flat: bool  # of its group
    extras: dict[str, Any]
    rows: list[list[Token]]
    prompt: str
    completion: str  # each row from its first token that trains, with the replies between its turns
    answer: str | None  # the data's
    advantage: float | None
    task: str | None
    branches: list[Branch] = field(default_factory=list)  # one for each row, if the episode has several
    images: list[ViewedImage] = field(default_factory=list)

    @property
    def has_drift(self) -> bool:
        return any(token.becomes is not None for row in self.rows for token in row)


@dataclass(frozen=True)
class Filter:
    group: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    flat: bool | None = None
    unscored: bool = False
    drifted: bool = False

    def takes(self, reward: float | None) -> bool:
        if reward is None:
            return self.min_reward is None and self.max_reward is None
        is_above = self.min_reward is None or reward >= self.min_reward
        return is_above and not self.unscored and (self.max_reward is None or reward <= self.max_reward)


def lengths(table: pa.Table) -> list[int]:
    return [len(ids) for ids in table["token_ids"]]


def text_of(tokens: Iterable[Token]) -> str:
    return "".join(token.text if token.reads is None else token.reads for token in tokens)


def rewards_of(row: dict[str, Any]) -> dict[str, float | None]:
    return {name.removeprefix("rewards/"): row[name] for name in row if name.startswith("rewards/")}


def _branch(table: pa.Table, index: int, breaks: list[str | None]) -> Branch:
    """`breaks` has an entry for each of the episode's turns."""
    *earlier, own = (ids.values.to_numpy() for ids in table["token_ids"][: index + 1])
    shared = [int(np.append(own[: len(ids)] != ids[: len(own)], True).argmax()) for ids in earlier]
    turn = sum(np.count_nonzero(np.diff(mask.values, prepend=0) == 1) for mask in table["loss_mask"][:index])
    most, cause = max(shared, default=0), next(iter(breaks[turn:]), None)
    return Branch(index + 1, shared.index(most) + 1 if most else None, most, cause)


def images_of_episode(rows: pa.Table) -> dict[ImageFile, int]:
    """With the number of tokens of each."""
    spelt = rows[IMAGE_PLACES].to_pylist() if IMAGE_PLACES in rows.column_names else []
    tokens = {digest: stop - start for own in spelt for start, stop, digest in json.loads(own or "[]")}
    files = dict(rows[IMAGE_FILES][0].as_py()) if tokens else {}
    return {ImageFile.of(files[digest]): count for digest, count in tokens.items()}


def _with_files(rows: pa.Table, group: pa.Table) -> pa.Table:
    """Only a group's first row has them."""
    if IMAGE_FILES not in group.column_names:
        return rows
    files = pa.chunked_array(group[IMAGE_FILES].slice(0, 1).chunks * len(rows))
    return rows.drop_columns(IMAGE_FILES).append_column(IMAGE_FILES, files)


def _row(table: pa.Table, index: int, tokens: slice) -> dict[str, Any]:
    cells = {name: table[name][index] for name in table.column_names if name != IMAGE_FILES}
    return {
        name: cell.values[tokens].to_pylist() if isinstance(cell, pa.ListScalar) and cell.is_valid else cell.as_py()
        for name, cell in cells.items()
    }


class Archive:
    def __init__(self, run: Location, is_held_out: bool = False) -> None:
        self.store, self._is_held_out = RunStore(run), is_held_out
        if not self.store.is_run:
            raise InputError(f"{run} is not a run's folder, as it has no {MARKER}. Give the config's run.dir")
        self.steps = self.store.held_out_steps() if is_held_out else self.store.archive_steps()

    def chosen(self, step: int | str | None) -> list[int]:
        """The steps that a user names with a number or a range. With None it is all of them."""
        run, kind = self.store.path, "evaluation after step" if self._is_held_out else "step"
        if not self.steps and self._is_held_out:
            raise InputError(f"{run} has kept no held-out samples. `verbatim eval` samples its checkpoints")
        if not self.steps:
            raise InputError(f"{run} has not finished a step yet")
        if step is None:
            return self.steps
        if not (match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", str(step))):
            raise InputError(f"step {step!r:.80}: write a number, or a first and a last such as 5:10")
        if not (steps := [own for own in self.steps if int(match[1]) <= own <= int(match[2] or match[1])]):
            known = ", ".join(map(str, self.steps)) if self._is_held_out else f"{self.steps[0]} to {self.steps[-1]}"
            raise InputError(f"{run} has no {kind} {step}; it has {known}")
        return steps

    def episodes(self, steps: Iterable[int], wanted: Filter) -> Iterator[Viewed]:
        for step in steps:
            for rows, flat in self.stored(step, wanted):
                if (found := self.viewed(rows, flat, 0, sum(lengths(rows)))).has_drift or not wanted.drifted:
                    yield found

    def groups(self, step: int) -> Iterator[pa.Table]:
        path = self.store.held_out(step) if self._is_held_out else self.store.archive(step)
        table = self.store.read_archive(step, self._is_held_out)
        if (version := trajectory.stamp(table, "format")) != str(trajectory.FORMAT):
            raise InputError(f"{path}: its format is {version}, which this release does not read")
        self._frozen.require(trajectory.stamp(table, "fingerprint"), str(path))
        start = 0
        for _, rows in groupby(table["group_id"].to_pylist()):
            yield table.slice(start, count := len(list(rows)))
            start += count

    def stored(self, step: int, wanted: Filter) -> Iterator[tuple[pa.Table, bool]]:
        """Each episode's rows, and whether its group is flat."""
        for table in self.groups(step):
            facts = table.select(["group_id", "episode_id", "reward"]).to_pylist()
            flat = bool(is_flat({fact["episode_id"]: fact["reward"] for fact in facts}.values()))
            is_named = not wanted.group or f"{facts[0]['group_id']}-".startswith(f"{wanted.group}-")
            if is_named and wanted.flat in (None, flat):
                for _, ((first, fact), *others) in groupby(enumerate(facts), lambda entry: entry[1]["episode_id"]):
                    if wanted.takes(fact["reward"]):
                        yield _with_files(table.slice(first, 1 + len(others)), table), flat

    def viewed(self, table: pa.Table, is_flat: bool, start: int, stop: int) -> Viewed:
        """An episode with only its tokens from `start` to `stop`, counted through all of its rows."""
        rows, branches, row = [], [], _row(table, 0, slice(0))
        breaks = json.loads(row.get("messages") or "{}").get("breaks", [])
        for index, length in enumerate(lengths(table)):
            if (first := max(start, 0)) < min(stop, length):
                lead = min(first, MARGIN)
                tokens = self._tokens(_row(table, index, slice(first - lead, stop + MARGIN)), first - lead)
                rows.append(list(islice(tokens, lead, lead + stop - first)))
                branches += [_branch(table, index, breaks)] if len(table) > 1 else []
            start, stop = start - length, stop - length
        return Viewed(
            step=row["step"],
            group=row["group_id"],
            episode=row["episode_id"],
            prompt_id=row["prompt_id"],
            reward=row["reward"],
            rewards=rewards_of(row),
            finish_reason=row["finish_reason"],
            trainable=row["trainable"],
            is_flat=is_flat,
            extras=json.loads(row["extras"] or "{}"),
            rows=rows,
            prompt=text_of(takewhile(lambda token: not token.mask, rows[0])) if rows else "",
            completion="\n".join(text_of(dropwhile(lambda token: not token.mask, own)) for own in rows),
            answer=row.get("answer"),
            advantage=row.get("advantage"),
            task=row.get("task"),
            branches=branches,
            images=[ViewedImage(str(own), own.size, n, own.data_url()) for own, n in images_of_episode(table).items()],
        )

    def _tokens(self, row: dict[str, Any], offset: int) -> Iterator[Token]:
        ids, mask, is_sampled = row["token_ids"], row["loss_mask"], row["logprobs"] is not None
        becomes: dict[int, list[int]] = {}
        for flag, turn in groupby(range(len(ids)), mask.__getitem__):
            places = list(turn)
            for change in changes(self.tokenizer, [ids[at] for at in places]) if flag and is_sampled else ():
                becomes |= dict.fromkeys(places[change.start : change.start + len(change.sampled)], change.again)
        tags, chunks = set(self._frozen.tags.values()), row.get("teacher_chunks")
        marks: dict[int, str] = {}
        for start, stop, digest in json.loads(row.get(IMAGE_PLACES) or "[]"):
            marks |= dict.fromkeys(range(start, stop), "") | {start: mark_of(digest)}
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        for at, token in enumerate(ids):
            piece = self.piece(token)
            text, reads = piece.decode(errors="backslashreplace"), decoder.decode(piece, at == len(ids) - 1)
            own, chunk = bool(mask[at] and is_sampled), chunks[at] if chunks and mask[at] else None
            yield Token(
                id=token,
                text=text,
                mask=mask[at],
                logprob=row["logprobs"][at] if own else None,
                version=row["policy_versions"][at] if own else None,
                is_tag=token in tags,
                becomes=becomes.get(at),
                chunk=chunk,
                teacher_logprob=row["teacher_logprobs"][at] if chunk == 1 else None,
                reads=marks.get(offset + at, None if reads == text else reads),
            )

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token in self._pieces else self.tokenizer.decode_continuation([token]).encode()

    @cached_property
    def _frozen(self) -> FrozenTokenizer:
        return self.store.tokenizer()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from common.tokenizer.tokenizer import Tokenizer  # here, so that a mistake does not wait for transformers

        return Tokenizer(self._frozen)

    @cached_property
    def _pieces(self) -> dict[int, bytes]:
        from common.tokenizer.spelling import Spelling

        try:
            return Spelling(self._frozen.fields()["backend"]).pieces
        except InputError:  # its tokens have no bytes of their own
            return {}
