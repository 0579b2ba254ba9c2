"""Reads a sampled turn as a message. That routes its tool calls, and never changes its IDs."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from common.chat import call_syntax
from common.chat.call_syntax import ARGUMENTS, MARKER, NAME, OTHER_NAME, CallSyntax
from common.chat.prefixes import reasoning_key
from common.chat.template import Message, RenderError, Schema, tool_call
from common.nesting import MAX_DEPTH, is_too_deep
from common.tokenizer.tokenizer import Tokenizer

TRIAL = {"text": 'a "b" {c}', "number": 3, "items": [1, {"d": 2}]}
TYPES = {"text": "string", "number": "integer", "items": "array"} | dict.fromkeys(ARGUMENTS, "string")
PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "It."} for name, kind in TYPES.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "It.", "parameters": PARAMETERS}}
    for name in (NAME, OTHER_NAME)
]


@dataclass(frozen=True)
class Parsed:
    message: Message  # with `tool_calls` if it has any
    error: str | None = None  # why what looks like a call cannot be read


class Parser:
    """Uses the tokenizer's `response_template`. Most have none, and get one derived from the chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._key = reasoning_key(tokenizer.template)
        self._lead, self._thinking = "", ("", "", "")
        self._syntax: CallSyntax | None = None
        with suppress(RenderError):
            self._lead = self._write({"content": "Answer"}).partition("Answer")[0]
            thought = self._write({"content": "Answer", self._key or "": "Thought"})
            if match := re.search(rf"(.*)Thought\s*({MARKER})(.*)Answer", thought, re.DOTALL):
                self._thinking = match[1], match[2], match[3]
            if not tokenizer.response_template:
                self._derive()

    @property
    def reads_calls(self) -> bool:
        return bool(self._tokenizer.response_template or self._syntax)

    def parse(self, ids: Sequence[int], context: Sequence[int], tools: Sequence[Schema]) -> Parsed:
        tokenizer = self._tokenizer
        try:
            if not tokenizer.response_template:
                return self._parse_text(tokenizer.text(ids), tools)
            whole, prefix = tokenizer.decode(ids), tokenizer.decode(context)
            return _checked(parse_response(whole, tokenizer.response_template, prefix=prefix, tools=list(tools)))
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            cause = error.__cause__ or error
            message = {"role": "assistant", "content": tokenizer.text(ids)}
            return Parsed(message, f"the call cannot be read: {str(cause)[:200]}" if tools else None)

    def _parse_text(self, text: str, tools: Sequence[Schema]) -> Parsed:
        reasoning, text = self._without_reasoning(text)
        return _checked(reasoning | (self._syntax.read(text, tools) if tools and self._syntax else {"content": text}))

    def _without_reasoning(self, text: str) -> tuple[dict[str, str], str]:
        """A call that the model only thinks about is not made."""
        opener, closer, rest = self._thinking
        # Where the prompt itself opens the reasoning, even a plain answer begins with the closer.
        is_open = text.lstrip().startswith(opener.strip()) if opener.strip() else closer in self._lead
        if self._key and closer and closer not in text and is_open:
            return {self._key: text.strip().removeprefix(opener.strip())}, ""
        if not (self._key and closer and closer in text):
            return {}, text.removeprefix(self._lead) if self._lead.strip() else text
        thought, _, text = text.partition(closer)
        known = call_syntax.shared_start(text, rest)
        return {self._key: thought.strip().removeprefix(opener.strip()).strip()}, text.removeprefix(known).lstrip()

    def _derive(self) -> None:
        """The syntax is kept only if it reads back what the template writes."""

        def write(*calls: tuple[str, dict[str, Any]]) -> str | None:
            with suppress(RenderError):
                return self._write({"content": "", "tool_calls": [tool_call(*c, n) for n, c in enumerate(calls)]})
            return None

        one, two = write((NAME, ARGUMENTS)), write((NAME, ARGUMENTS), (OTHER_NAME, ARGUMENTS))
        if not one:
            return
        self._syntax = call_syntax.derive(self._without_reasoning(one)[1], two and self._without_reasoning(two)[1])
        trials: list[list[tuple[str, dict[str, Any]]]] = [[(NAME, TRIAL)], [(NAME, {})]]
        if two and OTHER_NAME in two:
            trials.append([(NAME, TRIAL), (OTHER_NAME, {})])
        for calls in trials:
            try:
                found = self._parse_text(write(*calls) or "", TOOLS).message.get("tool_calls", [])
            except (ValueError, TypeError):
                found = []
            if [(call["function"]["name"], call["function"]["arguments"]) for call in found] != calls:
                self._syntax = None

    def _write(self, fields: Message) -> str:
        """What the model would sample for this message, without its end token."""
        tokenizer, question = self._tokenizer, {"role": "user", "content": "Question"}
        tools = TOOLS if "tool_calls" in fields else []
        before = tokenizer.template.render([question], tools)
        whole = tokenizer.template.render([question, {"role": "assistant", **fields}], tools, to_be_answered=False)
        text = whole.removeprefix(call_syntax.shared_start(before, whole))
        for stop in filter(None, map(tokenizer.piece, tokenizer.stop_ids)):
            text = text.partition(stop)[0]
        return text


def _checked(message: Message) -> Parsed:
    calls: list[dict[str, Any]] = []
    for call in message.get("tool_calls") or []:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("it needs a name, and an object of arguments")
        if is_too_deep(arguments):
            raise ValueError(f"its arguments are nested more than {MAX_DEPTH} deep")
        calls.append(tool_call(name, arguments, len(calls)))
    plain = {"role": "assistant", "content": ""} | {k: v for k, v in message.items() if k != "tool_calls"}
    return Parsed(plain | {"tool_calls": calls} if calls else plain)
