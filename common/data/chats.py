"""Checks a row's messages, and brings the shapes that data sets have to the one that templates take."""

import ast
import json
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unicodedata import normalize

from common.chat.parts import content_of, is_image_part, parts_of, source_of
from common.chat.template import tool_call
from common.errors import InputError
from common.images import ImageFile

SPELT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
ROLES = "system", "developer", "user", "assistant", "tool"
SPEAKERS = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")}
TOOL_SPEAKERS = "observation", "function", "function_response"  # in ShareGPT's form, and in OpenAI's older one
TEXT_PARTS = "text", "input_text", "output_text", None
LOSS_KEYS = {"weight", "loss", "loss_mask", "step_loss_mask", "train", "training"}

Reader = Callable[[object], ImageFile]


def unspelt(value: object, place: str) -> Any:
    """A cell of a table holds a list of messages as JSON, or as Python prints it."""
    if not (isinstance(value, str) and SPELT.match(value)):
        return value
    if (messages := literal(value)) is None:
        raise InputError(f"{place}: {value!r:.60} begins as a list of messages, but is not valid JSON")
    return messages


def literal(value: object) -> Any:
    """What a text spells, as JSON or as Python prints it, or None. Any other value stays as it is."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip())
    return None


def trains(message: dict[str, Any]) -> bool:
    """Whether a message of a completion has loss."""
    return message["role"] == "assistant" and all(map(message.get, LOSS_KEYS.intersection(message)))


def check_losses(prompt: list[dict[str, Any]], completion: list[dict[str, Any]], place: str) -> None:
    for message in prompt + completion:
        for key in LOSS_KEYS.intersection(message):
            if message[key] not in ((0, 1) if message["role"] == "assistant" else (0,)):
                raise InputError(
                    f'{place}: a message of the {message["role"]} has "{key}": {message[key]!r:.40}. It must be 0 or '
                    "1, and only the assistant's messages can train"
                )
    if not any(map(trains, completion)):
        raise InputError(f'{place}: the row has no answer to train on: a message with the role "assistant", and loss')


def check_messages(value: list[Any], place: str, read: Reader = ImageFile.of) -> list[dict[str, Any]]:
    messages = [_plain(message, number, place, read) for number, message in enumerate(value, 1)]
    unanswered: list[dict[str, Any]] = []
    made = 0
    for number, message in enumerate(messages, 1):
        if message["role"] == "function_call" or (message.get("function_call") and not message.get("tool_calls")):
            spelt = literal(message.pop("function_call", None) or message.pop("content", None))
            functions = enumerate(spelt if isinstance(spelt, list) else [spelt], made)
            unanswered = [tool_call("", {}, index) | {"function": function} for index, function in functions]
            message |= {"role": "assistant", "tool_calls": list(unanswered)}
            made += len(unanswered)
        elif message["role"] in TOOL_SPEAKERS:
            message["role"] = "tool"
            if unanswered:
                call = unanswered.pop(0)
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        if not (isinstance(message.get("content"), str) or message.get("tool_calls")):
            raise InputError(f'{place}: message {number} needs a string as its "content"')
        if not (calls := message.get("tool_calls")):
            continue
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
    return [{"content": ""} | message for message in messages]


def _plain(message: Any, number: int, place: str, read: Reader) -> dict[str, Any]:
    if _is_plain(message):  # as most are. A million of them then share these strings
        return {"role": sys.intern(message["role"]), "content": message["content"]}
    # ShareGPT's form
    if isinstance(message, dict) and "role" not in message and isinstance(speaker := message.get("from"), str):
        others = {key: field for key, field in message.items() if key not in ("from", "value")}
        message = {"role": speaker, "content": message.get("value"), **others}
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise InputError(f'{place}: message {number} must look like {{"role": "user", "content": "..."}}')
    role = normalize("NFKC", message["role"]).strip(" .").lower()
    if (role := SPEAKERS.get(role, role)) in ROLES:  # a template would write it as it is
        message = message | {"role": role}
    # Parquet gives every message every field, and a template would take a null `tool_calls` for a call.
    message = {key: field for key, field in message.items() if field is not None}
    try:
        attached = message.pop("images", None) or []  # Ollama's form
        if isinstance(message.get("content"), list):
            message |= read_content(message["content"], read)
        if attached and isinstance(message.get("content"), str):
            message |= content_of(
                [*map(read, attached if isinstance(attached, list) else [attached]), *parts_of(message)]
            )
    except InputError as error:
        raise InputError(f"{place}, message {number}: {error}") from None
    if "images" in message and message["role"] == "assistant":
        raise InputError(
            f"{place}: message {number} is the assistant's and has an image, which no model here can write"
        )
    return message


def read_content(parts: list[Any], read: Reader, between: str = "") -> dict[str, Any]:
    if not all(is_image_part(part) or _is_text(part) for part in parts):
        raise InputError("it has a part that is not text or an image, and only those can be trained on")
    return content_of([read(source_of(part)) if is_image_part(part) else part["text"] for part in parts], between)


def _is_text(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)


def _is_plain(message: Any) -> bool:
    is_pair = isinstance(message, dict) and len(message) == 2
    return is_pair and message.get("role") in ROLES and isinstance(message.get("content"), str)


def _has_name(call: dict[str, Any]) -> bool:
    function = call.get("function", call)
    return isinstance(function, dict) and isinstance(function.get("name"), str)
