"""Reads rows of prompts, with or without written answers, from JSONL and Parquet files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.config import DataConfig
from common.errors import InputError

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class PromptRow:
    id: int  # counts the file's rows from 0
    place: str  # the file and line, for messages
    prompt: Prompt
    columns: dict[str, Any]  # all but the prompt; every row of a file has the same keys
    completion: Prompt | None = None  # for SFT: the text, or the messages, that follow the prompt
    tools: Sequence[dict[str, Any]] = ()  # the schemas that the prompt offers
    environment: str = ""  # which of several


def read_rows(path: Path, config: DataConfig, with_answers: bool | None = False) -> list[PromptRow]:
    """With `with_answers` None, answers are read if the file has them."""
    readers = {".jsonl": _jsonl, ".ndjson": _jsonl, ".parquet": _parquet}
    if path.suffix.lower() not in readers:
        raise InputError(f"{path}: data must be a .jsonl or a .parquet file")
    try:
        records = list(readers[path.suffix.lower()](path))
    except OSError as error:
        raise InputError(f"{path}: cannot read the data: {error}") from None
    if not records:
        raise InputError(f"{path}: the file has no rows")

    names = list(dict.fromkeys(name for _, record in records for name in record))
    needed = ["prompt"]
    if with_answers is None:
        with_answers = "messages" in names or "completion" in names
    if with_answers:
        known = {*names, *config.columns}
        is_paired = "completion" in config.columns or {"prompt", "completion"} <= known or "messages" not in known
        needed = ["prompt", "completion"] if is_paired else ["messages"]
    for ours, theirs in ({name: name for name in needed} | config.columns).items():
        if theirs not in names:
            shapes = "A row with an answer has 'messages', or 'prompt' and 'completion'. " if with_answers else ""
            raise InputError(
                f"{path}: no column {theirs!r}; the file has {', '.join(map(repr, names))}. {shapes}"
                f"Write data.columns: {{{ours}: NAME}}, with the file's own name on the right"
            )
    rows = []
    for index, (place, record) in enumerate(records):
        columns = {name: record.get(name) for name in names}
        columns |= {ours: record.get(theirs) for ours, theirs in config.columns.items()}
        prompt, completion = _prompt(columns.pop(needed[0]), place, config), None
        if needed == ["messages"]:
            prompt, completion = _split(prompt, place)
        elif with_answers:
            completion = _completion(columns["completion"], prompt, place)
        rows.append(
            PromptRow(
                index, place, prompt, columns, completion, _tools(columns.get("tools"), place) if with_answers else ()
            )
        )
    return rows


def _tools(value: Any, place: str) -> list[dict[str, Any]]:
    """An SFT row may bring its own schemas, which data sets often store as a string of JSON."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) and value else value or []
    if not (isinstance(value, list) and all(isinstance(schema, dict) for schema in value)):
        raise InputError(f'{place}: "tools" must be a list of JSON schemas, not {value!r:.80}')
    return value


def _split(messages: Prompt, place: str) -> tuple[Prompt, Prompt]:
    """What comes before the assistant first speaks, and the rest."""
    roles = [] if isinstance(messages, str) else [message["role"] for message in messages]
    if "assistant" not in roles[1:] or roles[0] == "assistant":
        raise InputError(f'{place}: "messages" must be a list in which the role "assistant" answers an earlier one')
    return messages[: roles.index("assistant")], messages[roles.index("assistant") :]


def _completion(value: Any, prompt: Prompt, place: str) -> Prompt:
    if value is None or value in ("", []):
        raise InputError(f"{place}: the completion is missing or empty")
    if isinstance(value, str):
        return value if isinstance(prompt, str) else [{"role": "assistant", "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{place}: a completion is a string or a list of messages, not {value!r:.80}")
    if isinstance(prompt, str):
        raise InputError(f"{place}: the completion is a list of messages but the prompt is not; set data.chat: true")
    messages = check_messages(value, place)
    if not any(message["role"] == "assistant" for message in messages):
        raise InputError(f'{place}: the completion has no message with the role "assistant"')
    return messages


def _prompt(value: Any, place: str, config: DataConfig) -> Prompt:
    if not value or (isinstance(value, str) and value.isspace()):
        raise InputError(f"{place}: the prompt is missing or empty")
    if isinstance(value, str):
        if not (config.chat or config.system):
            return value
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{place}: a prompt is a string or a list of messages, not {value!r:.80}")
    messages = check_messages(value, place)
    if config.system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": config.system})
    return messages


def check_messages(value: list[Any], place: str) -> list[dict[str, Any]]:
    for number, message in enumerate(value, 1):
        if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
            raise InputError(f'{place}: message {number} must look like {{"role": "user", "content": "..."}}')
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise InputError(f'{place}: message {number} needs a string as its "content"')
        calls = message.get("tool_calls") or []
        if not (isinstance(calls, list) and all(isinstance(call, dict) and _has_name(call) for call in calls)):
            raise InputError(
                f'{place}: the "tool_calls" of message {number} must look like '
                '[{"type": "function", "function": {"name": "...", "arguments": {...}}}]'
            )
        for function in (call.get("function", call) for call in calls):
            # OpenAI's format spells them, and a template that expects an object would quote that again.
            with suppress(ValueError, RecursionError):
                if isinstance(arguments := function.get("arguments"), str):
                    function["arguments"] = json.loads(arguments or "{}")
            if not isinstance(function.get("arguments") or {}, dict):
                raise InputError(f'{place}: the "arguments" of a call in message {number} must be a JSON object')
    # Parquet gives every message every field, and a template would take a null `tool_calls` for a call.
    return [{"content": ""} | {key: field for key, field in message.items() if field is not None} for message in value]


def _has_name(call: dict[str, Any]) -> bool:
    function = call.get("function", call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield f"{path}:{number}", _record(line, f"{path}:{number}")
    except UnicodeDecodeError:
        raise InputError(f"{path}: the file is not UTF-8; save it as UTF-8") from None


def _record(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place}: not valid JSON ({cause}); JSONL is one object per line, in UTF-8") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: each line must be one JSON object, not a {type(record).__name__}")
    return record


def _parquet(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        records = pq.read_table(path).to_pylist()
    except pa.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from None
    for number, record in enumerate(records, 1):
        yield f"{path}, row {number}", record
