"""Works out from a chat template how it writes tool calls, and finds them in time linear in a turn's length.

It knows two shapes: a name followed by its arguments as JSON, and a name followed by a pair of marks for each argument.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from common.chat.overlap import shared
from common.chat.template import Message, Schema

NAME, OTHER_NAME = "first_tool", "second_tool"
ARGUMENTS = {"key_a": "value_a", "key_b": "value_b"}
AS_JSON = re.compile(r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*"value_b"\s*\}')
MARKER = r"<[^<>\s]+>|\[[A-Z_/]+\]"
UNIT = re.compile(rf"(?!<[^<>]*(?:_tool|key_)){MARKER}|\s+|\w+|.", re.DOTALL)
MALFORMED = "it does not have the form of a call"
# Where a call is itself a JSON object, models add this member at any place in it.
TYPED = r'"type"\s*+:\s*+"function"\s*+'
WITH_TYPE = {"{": rf"\{{(?:\s*+{TYPED},)?", ",": rf",(?:\s*+{TYPED},)?", "}": rf"(?:,\s*+{TYPED})?\}}"}
CALL = {
    "open_pattern": r"(?P<name>\S+) ",
    "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
}


@dataclass(frozen=True)
class CallSyntax:
    opener: re.Pattern[str]  # up to the arguments
    closer: re.Pattern[str]
    content: dict[str, Any]  # how transformers reads the arguments, as in a `response_template`
    wrappers: tuple[str, str]  # what goes before the first call and after the last, and is no part of either
    signs: list[str]  # markers that show a call was meant, even if it does not parse
    naming: str  # a pattern that shows the same, if the name that it ends with is a tool's

    def read(self, text: str, tools: Sequence[Schema]) -> Message:
        """It raises `ValueError` if what is meant as a call is not one."""
        calls, content, at = [], "", 0
        before, after = self.wrappers
        while opened := self.opener.search(text, at):
            if not (closed := self.closer.search(text, opened.end())):
                raise ValueError(MALFORMED)
            calls.append(self._call(opened["name"], text[opened.end() : closed.start()], tools))
            content += text[at : opened.start()].rstrip().removesuffix(before).removeprefix(after if at else "")
            at = closed.end()
        content = (content + text[at:].removeprefix(after)).strip() if calls else text
        names = {tool.get("function", tool).get("name") for tool in tools}
        if any(sign in content for sign in self.signs) or not names.isdisjoint(re.findall(self.naming, content)):
            raise ValueError(MALFORMED)
        return {"content": content, "tool_calls": calls}

    def _call(self, name: str, arguments: str, tools: Sequence[Schema]) -> dict[str, Any]:
        """transformers gives each argument its schema's type, but would skip what it cannot read among them."""
        argument = self.content.get("content_args", {}).get("tag_pattern", ".+")
        if not re.fullmatch(rf"(?:\s*+(?>{argument}))*+\s*+", arguments, re.DOTALL):
            raise ValueError(MALFORMED)
        template = {"start_anchor": "\0", "fields": {"call": CALL | self.content}}
        return dict(parse_response(f"{name} {arguments}", template, prefix="", tools=list(tools))["call"])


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
    name, link = r"(?P<name>[\w.-]{1,256}+)", r"\s*+" + _pattern(_units(middle))
    if content["content"] == "json" and re.search(MARKER, middle):  # gpt-oss varies what it puts here
        link = r"[^{}]{0,80}(?=\{)"
    # A bare bracket also closes things inside the arguments, so it counts only before the next call or the end.
    follows = rf"(?:(?={_pattern(_units(wrappers[1]))}\Z)|(?:[,;]\s*+)?(?={_pattern(opening)}))"
    follows = "" if re.search(r"\w", "".join(closing)) else follows
    opener, closer = re.compile(_pattern(opening) + name + link), re.compile(_pattern(closing) + follows)
    # A call that is a bare JSON object may have its name after other members.
    naming = _pattern(opening[1:] if opening[:1] == ["{"] else opening) + name
    return CallSyntax(opener, closer, content, wrappers, re.findall(MARKER, head), naming)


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
    """White space may differ, and so may a call's ID and a repeat of its name.

    It never begins with white space or an unbounded run, which a search would scan again from each of its characters.
    """
    parts = [
        r"[\w.-]{0,256}" if re.fullmatch(rf"call\d+|{NAME}", unit) else WITH_TYPE.get(unit, re.escape(unit))
        for unit in units
        if unit.strip()
    ]
    return "".join(rf"{part}\s*+" for part in parts)
