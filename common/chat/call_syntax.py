"""Works out from a chat template how it writes tool calls, as a `response_template` for transformers' parser.

It knows two shapes: a name followed by its arguments as JSON, and a name followed by a pair of marks for each argument.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from common.chat.overlap import shared

NAME, OTHER_NAME = "first_tool", "second_tool"
ARGUMENTS = {"key_a": "value_a", "key_b": "value_b"}
AS_JSON = re.compile(r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*"value_b"\s*\}')
MARKER = r"<[^<>\s]+>|\[[A-Z_/]+\]"
UNIT = re.compile(rf"(?!<[^<>]*(?:_tool|key_)){MARKER}|\s+|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class CallSyntax:
    response_template: dict[str, Any]
    wrappers: tuple[str, str]  # what goes before the first call and after the last, and is no part of either
    sign: str | None  # a marker that shows a call was meant, even if it does not parse
    start: str  # a pattern for a call up to the end of its name

    def is_whole(self, text: str, calls: int) -> bool:
        """transformers' parser takes a call that was never closed, and skips what it cannot read among arguments."""
        field = self.response_template["fields"]["tool_calls"]
        found = list(re.finditer(f"{field['open_pattern']}(?P<body>.*?){field['close_pattern']}", text, re.DOTALL))
        argument = field.get("content_args", {}).get("tag_pattern", ".+")
        return len(found) == calls and not any(re.sub(argument, "", m["body"], flags=re.DOTALL).strip() for m in found)


def derive(one: str, two: str | None) -> CallSyntax | None:
    """From the text of a turn with one call to NAME, and of one that also calls OTHER_NAME if the template can."""
    if not (parts := _split(one, NAME)):
        return None
    head, middle, content, tail = parts
    opening, closing = _units(head), _units(tail)
    if two and OTHER_NAME in two and (first := _split(two[: two.index(OTHER_NAME)], NAME)):
        between = _units(first[3])
        opening = opening[len(opening) - shared(opening[::-1], between[::-1]) :]
        closing = closing[: shared(closing, between[: len(between) - len(opening)])]
    wrappers = head.removesuffix("".join(opening)).strip(), tail.removeprefix("".join(closing)).strip()
    start, link = _pattern(opening) + r"(?P<name>[\w.-]++)", _pattern(_units(middle))
    if content["content"] == "json" and re.search(MARKER, middle):  # gpt-oss varies what it puts here
        link = r"[^{}]{0,80}(?=\{)"
    field = {
        "open_pattern": start + link,
        "repeats": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        **content,
    }
    # A bare bracket also closes things inside the arguments, so it counts only before the next call or the end.
    follows = rf"(?={_pattern(_units(wrappers[1]))}\Z|[,;]?{_pattern(opening)})"
    follows = "" if re.search(r"\w", "".join(closing)) else follows
    field["close_pattern"] = _pattern(closing) + follows
    fields = {"tool_calls": field, "content": {"content": "text", "content_args": {"strip": False}}}
    sign = re.search(MARKER, head)
    return CallSyntax({"start_anchor": "\0", "fields": fields}, wrappers, sign and sign[0], start)


def shared_start(first: str, second: str) -> str:
    """It never ends inside a word or a marker."""
    units = _units(first)
    return "".join(units[: shared(units, _units(second))])


def _split(text: str, name: str) -> tuple[str, str, dict[str, Any], str] | None:
    """What is before the name, between it and the arguments, how those are read, and what is after them."""
    head, found, rest = text.partition(name)
    if not found:
        return None
    if match := AS_JSON.search(rest):
        return head, rest[: match.start()], {"content": "json"}, rest[match.end() :]
    if not (match := re.fullmatch(r"(.*)key_a(.*)value_a(.*)key_b\2value_b(.*)", rest, re.DOTALL)):
        return None
    before, between, separator, after = match.groups()
    ending = shared_start(separator, after)
    start = separator.removeprefix(ending)
    if not (start.strip() and ending.strip() and before.endswith(start.lstrip())):
        return None
    marks = [re.escape(part).replace("\\\n", r"\n?") for part in (start.lstrip(), between, ending.rstrip())]
    pattern = r"{}(?P<key>[\w.-]+){}(?P<value>.*?){}".format(*marks)
    content = {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}
    return head, before.removesuffix(start.lstrip()), content, after.removeprefix(ending)


def _units(text: str) -> list[str]:
    return UNIT.findall(text)


def _pattern(units: Sequence[str]) -> str:
    """White space may differ, and so may a call's ID and a repeat of its name."""
    parts = [
        r"[\w.-]*" if re.fullmatch(rf"call\d+|{NAME}", unit) else re.escape(unit) for unit in units if unit.strip()
    ]
    return "".join(rf"\s*{part}" for part in parts) + r"\s*"
