"""Writes a run's episodes as SFT rows. Each is read and rendered as SFT would, and kept only if that is the episode."""

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import pyarrow as pa

from common.chat.demonstrations import demonstration
from common.chat.parsing import Parser
from common.chat.parts import with_parts
from common.config import PYTHON, DataConfig, DataSource
from common.data.examples import read_examples
from common.errors import InputError
from common.files import atomically
from common.images import MARK, ImageFile
from common.store import Record, json_lines
from common.trajectory import AGENT_ERROR
from common.urls import Location
from verbatim.commands.viewing.archive import Archive, Filter, images_of_episode, rewards_of
from verbatim.monitoring.console import Console

PLAIN_DATA = DataConfig(train=DataSource(dataset=PYTHON))
KEEPABLE = "duplicates", "truncated", "endings"
REASONS = {
    "filtered": "did not pass the filter",
    "failed": "ended with a failure of the agent",
    "truncated": "were cut off; --keep truncated exports them, and SFT then teaches the model to stop there",
    "duplicates": "repeat an exported one; --keep duplicates exports them",
    "endings": "lack the end token that SFT would train, as after a stop string; --keep endings exports them",
    "inexact": "SFT would render otherwise, as with broken characters, a replaced history, or turns with no messages",
}


@dataclass(frozen=True)
class Selection:
    step: int | str | None
    min_reward: float | None
    at_least: Mapping[str, float]
    at_most: Mapping[str, float]
    keep: Sequence[str]

    def takes(self, row: Record) -> bool:
        values = rewards_of(row)
        return Filter(min_reward=self.min_reward).takes(row["reward"]) and all(
            (value := values.get(name)) is not None
            and self.at_least.get(name, -math.inf) <= value <= self.at_most.get(name, math.inf)
            for name in (*self.at_least, *self.at_most)
        )


@dataclass(frozen=True)
class ExportResult:
    path: Path
    rows: int
    left_out: dict[str, int]  # by the keys of REASONS
    sft_overrides: list[str]  # the settings under which SFT renders the rows as they were checked


def write(run: Location, out: Path, wanted: Selection) -> ExportResult:
    if unknown := set(wanted.keep) - set(KEEPABLE):
        raise InputError(f"cannot keep {min(unknown)!r:.80}; give a list of any of {', '.join(KEEPABLE)}")
    if out.suffix != ".jsonl" or os.path.lexists(out):
        raise InputError(f"{out}: name a file that ends in .jsonl and does not exist yet, as nothing is overwritten")
    archive, counts, names = Archive(run), Counter[str](), set[str]()
    steps, writer = archive.chosen(wanted.step), RowWriter(archive, wanted)
    try:
        with atomically(out) as partial, partial.open("wb") as file:
            for table in (table for step in steps for table, _ in archive.stored(step, Filter())):
                names |= rewards_of((rows := table.to_pylist())[0]).keys()
                if isinstance(row := writer.row_or_reason(rows, table), str):
                    counts[row] += 1
                    continue
                file.write(json_lines([row | {key: rows[0][key] for key in ("group_id", "episode_id", "prompt_id")}]))
                counts["text" if isinstance(row["prompt"], str) else "chats"] += 1
            if unknown := {*wanted.at_least, *wanted.at_most} - names:
                raise InputError(
                    f"{run} has no reward {min(unknown)!r:.80}; it has {', '.join(sorted(names)) or 'none'}"
                )
            left_out = {reason: counts[reason] for reason in REASONS if counts[reason]}
            if not (written := counts["text"] + counts["chats"]):
                raise InputError("\n".join([f"no episode of {run} is left to export", *_explained(left_out)]))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    overrides = ["data.system=null", "data.chat=false"] if counts["text"] else ["data.system=null"]
    overrides += [f"episode.history={writer.history}"] if counts["chats"] else []
    return ExportResult(out, written, left_out, overrides)


class RowWriter:
    def __init__(self, archive: Archive, wanted: Selection) -> None:
        self._archive, self._tokenizer, self._wanted = archive, archive.tokenizer, wanted
        self._parser, self._seen = Parser(self._tokenizer), set[bytes]()
        self.history = archive.store.settings().get("episode", {}).get("history", "buffer")

    def row_or_reason(self, episode: Sequence[Record], table: pa.Table) -> Record | str:
        wanted, is_cut = self._wanted, episode[0]["finish_reason"] == "length"
        if not wanted.takes(episode[0]):
            return "filtered"
        if AGENT_ERROR in json.loads(episode[0]["extras"] or "{}"):
            return "failed"
        if is_cut and "truncated" not in wanted.keep:
            return "truncated"
        if (digest := self._digest(episode)) in self._seen and "duplicates" not in wanted.keep:
            return "duplicates"
        ends, found = self._tokenizer.stop_ids, None
        for row, rendered in self._renderings(episode, images_of_episode(table)):
            if self._digest(rendered) == digest:
                found = row
                break
            if self._digest(rendered, ends) == self._digest(episode, ends):
                found = found or row
        else:
            if not (found and (is_cut or "endings" in wanted.keep)):
                return "endings" if found else "inexact"
        self._seen.add(digest)
        return found

    def _candidates(self, episode: Sequence[Record]) -> Iterator[Record]:
        """The ways to write it, from the one that suits most other models to the one that is closest to its IDs."""
        tokenizer, told = self._tokenizer, json.loads(episode[0].get("messages") or "{}")
        turns = [(ids, context) for row in episode for trains, ids, context in _spans(row) if trains]
        if isinstance(told.get("prompt"), list):
            tools, said = told.get("tools") or [], told["completion"]
            told["prompt"][-1]["content"] += told.get("appended", "")  # by an environment's reset
            chat = {"prompt": told["prompt"]} | ({"tools": tools} if tools else {})
            parsed = (self._parser.parse(ids, context, tools).message for ids, context in turns)
            yield chat | {"completion": [next(parsed, m) if m["role"] == "assistant" else m for m in said]}
            # Rewards see a call twice: in the text as the model spelt it, and parsed.
            yield chat | {"completion": [{key: m[key] for key in m if key != "tool_calls"} for m in said]}
        elif len(turns) == 1:
            [(ids, context)] = turns
            start = len(tokenizer.start_ids) if context[: len(tokenizer.start_ids)] == tokenizer.start_ids else 0
            for own in ([ids[:-1]] if ids[-1] in tokenizer.stop_ids else []) + [ids]:
                yield {"prompt": tokenizer.decode(context[start:]), "completion": tokenizer.decode_continuation(own)}

    def _renderings(
        self, episode: Sequence[Record], images: Collection[ImageFile]
    ) -> Iterator[tuple[Record, list[Record]]]:
        """Each candidate that SFT accepts, with the sequences that it makes of it."""
        for row in self._candidates(episode):
            if images and isinstance(row["prompt"], list):
                row |= {key: [_with_images(own, images) for own in row[key]] for key in ("prompt", "completion")}
            with suppress(InputError):
                [example] = read_examples(PLAIN_DATA.train, PLAIN_DATA, True, [json.loads(json_lines([row]))])
                sequences = demonstration(self._tokenizer, example, self.history).sequences
                yield row, [{"token_ids": s.token_ids.tolist(), "loss_mask": s.loss_mask.tolist()} for s in sequences]

    def _digest(self, sequences: Iterable[Record], ignored: Sequence[int] = ()) -> bytes:
        """Of each span's bytes and mask. In a context, text that only spells an added token is not that token."""
        found = []
        for trains, ids, context in (span for sequence in sequences for span in _spans(sequence)):
            text = b"".join(self._archive.piece(token) for token in ids if token not in ignored)
            added = [token for token in ids if token in self._tokenizer.added and not (trains or token in ignored)]
            found.append((trains, len(context) > 0, text, added))
        return hashlib.sha256(repr(found).encode()).digest()


def _with_images(message: Record, images: Collection[ImageFile]) -> Record:
    """The archive's messages have only their marks."""
    if message["role"] == "assistant" or not MARK.search(message["content"]):
        return message
    return with_parts(message | {"images": images}, ImageFile.as_part)


def _spans(sequence: Record) -> Iterator[tuple[int, list[int], list[int]]]:
    """Each run of tokens with one mask: the mask, the IDs, and all that comes before them."""
    ids, at = sequence["token_ids"], 0
    for mask, run in groupby(sequence["loss_mask"]):
        start, at = at, at + len(list(run))
        yield mask, ids[start:at], ids[:start]


def bounds(written: Sequence[str]) -> dict[str, float]:
    try:
        return {name: float(value) for name, value in (text.rsplit("=", 1) for text in written)}
    except ValueError:
        raise InputError(f"{' '.join(written)!r:.80}: write a bound as REWARD=NUMBER, such as accuracy=1") from None


def show(result: ExportResult) -> None:
    console = Console()
    for line in (f"wrote {result.rows} row(s) to {result.path}", *_explained(result.left_out)):
        console.say(line)
    console.say(f"SFT renders them as they were with the run's tokenizer and {' '.join(result.sft_overrides)}")


def _explained(left_out: Mapping[str, int]) -> list[str]:
    return [f"left out {count} that {REASONS[reason]}" for reason, count in left_out.items()]
