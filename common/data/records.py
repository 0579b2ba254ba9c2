"""Reads each kind of file as plain records, with the place of each for messages."""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.config import DataConfig, DataSource
from common.data import delimited
from common.data.places import PACKED, SUFFIXES, kind_of
from common.errors import InputError
from common.model import downloads
from common.nesting import MAX_DEPTH, is_too_deep
from common.urls import local

Record = tuple[str, dict[str, Any]]

MAX_ROW_BYTES = 16 * 2**20
TOO_LARGE = f"this row is over the limit of {MAX_ROW_BYTES // 2**20} MiB"
TOO_DEEP = f"this row is nested more than {MAX_DEPTH} deep"
ADVICE = dict.fromkeys((".xlsx", ".xls", ".ods"), "; save the sheet as CSV") | dict.fromkeys(PACKED, "; unpack it")
SPACE = re.compile("[\\s\ufeff]*")  # files that were joined have a byte order mark in the middle


def read_records(source: DataSource, config: DataConfig, headings: Sequence[str]) -> Iterator[Record]:
    """A CSV file's header has one of the `headings`, of which the earlier are the surer sign."""
    if source.dataset:
        yield from _from_hub(source)
    for path in map(local, source.files):
        if (kind := kind_of(path)) not in SUFFIXES:
            raise InputError(f"{path}: data must end in {', '.join(SUFFIXES)}{ADVICE.get(kind, '')}")
        try:
            if kind in (".parquet", ".arrow"):
                yield from _from_batches(_batches(path, kind), str(path))
            elif kind in (".csv", ".tsv"):
                yield from delimited.read(
                    _text(path, config.encoding), path, headings, config.skip_lines, MAX_ROW_BYTES
                )
            else:
                yield from _from_json(_text(path, config.encoding), path, headings)
        except (pa.ArrowException, UnicodeError) as error:
            raise InputError(f"{path}: not a readable {kind[1:].title()} file: {error}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path}: cannot read the data: {error}") from None


def _text(path: Path, encoding: str | None) -> str:
    data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}:{line}: the file is not {encoding.removesuffix('-sig').upper()}. Save it as UTF-8, or name its "
            "encoding, as in data.encoding: cp1252"
        ) from None
    if text.startswith("```"):  # it was copied from a chat, with Markdown's fence
        text = re.sub(r"\A```\w*|```\s*\Z", "", text)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _from_json(text: str, path: Path, headings: Collection[str]) -> Iterator[Record]:
    values = _json_values(text, path)
    first, second = next(values, None), next(values, None)
    if first and not second and (rows := _unwrapped(first[1], headings)) is not None:
        for number, row in enumerate(rows, 1):
            place = f"{path}, row {number}"
            yield place, _checked(row, json.dumps(row, ensure_ascii=False), place)
        return
    for part in (filter(None, [first, second]), values):
        for place, value, spelt in part:
            yield place, _checked(value, spelt, place)


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any, str]]:
    """One after another or in a list, on a line each or not."""
    decode = json.JSONDecoder(object_pairs_hook=_object).raw_decode
    at = counted = _after_space(text, 0)
    line, in_list = text.count("\n", 0, at) + 1, False
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        if text[at] in (",]" if in_list else "["):
            at, in_list = _after_space(text, at + 1), text[at] != "]"
            continue
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            where = f"column {error.colno}" if error.lineno == line else f"line {error.lineno}, column {error.colno}"
            cause = f"{error.msg.removesuffix(' at')} at {where}, before {text[error.pos : error.pos + 20]!r}"
            raise InputError(f"{path}:{line}: not valid JSON ({cause})") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{line}: {TOO_DEEP if isinstance(error, RecursionError) else error}") from None
        yield f"{path}:{line}", value, text[at:end]
        at = _after_space(text, end)
    if in_list:
        raise InputError(f"{path}:{line}: the list of rows never ends; the file may have been cut short")


def _after_space(text: str, at: int) -> int:
    return match.end() if (match := SPACE.match(text, at)) else at


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {delimited.repeated(name for name, _ in pairs)!r:.80} is there twice; keep one")
    return found


def _unwrapped(value: object, headings: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object: its only list of objects, or its columns, as pandas writes them."""
    if not isinstance(value, dict):
        return None
    if not (own := [column for name, column in value.items() if name.lower() in headings]):
        lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
        return lists[0] if len(lists) == 1 else None
    is_indexed = isinstance(own[0], dict) and "content" not in own[0]  # and not one message
    if is_indexed and all(isinstance(c, dict) and c.keys() == own[0].keys() for c in value.values()):
        return [{name: column[index] for name, column in value.items()} for index in own[0]]
    is_column = isinstance(own[0], list) and own[0] and not isinstance(own[0][0], dict)
    if is_column and all(isinstance(column, list) and len(column) == len(own[0]) for column in value.values()):
        return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    return None


def _checked(value: object, spelt: str, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f'{place}: a row must be one JSON object, such as {{"prompt": "..."}}, not {spelt!r:.80}')
    if len(spelt) > MAX_ROW_BYTES // 4 and len(spelt.encode(errors="replace")) > MAX_ROW_BYTES:
        raise InputError(f"{place}: {TOO_LARGE}")
    if spelt.count("{") + spelt.count("[") > MAX_DEPTH and is_too_deep(value):
        raise InputError(f"{place}: {TOO_DEEP}")
    return value


def _batches(path: Path, kind: str) -> Iterable[pa.RecordBatch]:
    if kind == ".parquet":
        return pq.ParquetFile(path).iter_batches(1024)
    with path.open("rb") as file:
        is_stream = file.read(6) != b"ARROW1"
    table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(str(path)).read_all()
    table.validate(full=True)  # Arrow trusts a file's offsets, and damaged ones would crash the process
    return table.to_batches(1024)


def _from_batches(batches: Iterable[pa.RecordBatch], name: str) -> Iterator[Record]:
    done = 0
    for batch in batches:
        if (twice := delimited.repeated(batch.column_names)) is not None:
            raise InputError(f"{name}: the column {twice!r} is there twice; keep one")
        for index in range(len(batch)) if batch.nbytes > MAX_ROW_BYTES else ():
            if batch.slice(index, 1).nbytes > MAX_ROW_BYTES:
                raise InputError(f"{name}, row {done + index + 1}: {TOO_LARGE}")
        try:
            records = batch.to_pylist(maps_as_pydicts="strict")
        except (KeyError, ValueError, OverflowError) as error:
            raise InputError(f"{name}: a value after row {done} cannot be read: {error}") from None
        for number, record in enumerate(records, done + 1):
            yield f"{name}, row {number}", record
        done += len(batch)


def _from_hub(source: DataSource) -> Iterator[Record]:
    import datasets  # here, as it takes seconds

    datasets.disable_progress_bars()

    def load() -> Any:
        loaded = datasets.load_dataset(source.dataset, source.subset, split=source.split, revision=source.revision)
        # If `datasets` gets no answer, it takes the revision that it cached last. A cache is named after its commit.
        if commit and any(commit not in file["filename"] for file in loaded.cache_files):
            raise ConnectionError(f"The latest copy in the cache is not of the commit {commit}.")
        return loaded

    commit = source.revision if re.fullmatch("[0-9a-f]{40}", source.revision or "") else None
    loaded = downloads.ask_hub(str(source), load, downloads.ADVICE["dataset"], lambda error: bool(commit))
    tables = loaded.with_format("arrow").iter(1024)
    yield from _from_batches((batch for table in tables for batch in table.to_batches()), str(source))
