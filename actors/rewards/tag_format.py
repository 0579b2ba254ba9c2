"""What makes a tagged answer well formed, and why one is not."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

JsonKind = Literal["list", "object", "any"]
KINDS: dict[JsonKind, type] = {"list": list, "object": dict, "any": object}


def closer(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"


def between(text: str, tag: str) -> str | None:
    """What the last whole pair of this tag holds."""
    before, closed, _ = text.rpartition(closer(tag))
    _, opened, content = before.rpartition(tag)
    return content if opened and closed else None


def format_error(
    text: str, tags: Sequence[str], truncated: bool, kinds: Mapping[str, JsonKind], text_outside: bool
) -> str | None:
    """The first fault. It quotes nothing of the text, so that equal faults can be counted."""
    if truncated:
        return "cut off at the token limit"
    for tag in tags:
        if (count := text.count(tag)) != 1:
            return f"{tag} is repeated" if count else f"{tag} is missing"
    places = [text.index(tag) for tag in tags]
    if places != sorted(places):
        return "the tags are out of order"
    outside = text
    for tag in (tag for tag in tags if closer(tag) in tags):
        content = between(text, tag) or ""
        if not content.strip():
            return f"{tag} is empty"
        if tag in kinds and not _is_json(content, KINDS[kinds[tag]]):
            return f"{tag} holds no valid JSON {kinds[tag]}".removesuffix(" any")
        outside = outside.replace(tag + content + closer(tag), "")
    for tag in tags:
        outside = outside.replace(tag, "")
    return "there is text outside the tags" if outside.strip() and not text_outside else None


def answer_tags(tags: Sequence[str], prompts: Iterable[str], evidence: Iterable[str]) -> list[str]:
    """All but the tags that occur only in prompts, and nowhere in the evidence: answers, and what rewards look for."""
    asked, said = "\n".join(prompts), "\n".join(evidence)
    wanted = {tag for tag in tags if tag in said or tag not in asked}
    return [tag for tag in tags if tag in wanted or tag in map(closer, wanted) or closer(tag) in wanted]


def _is_json(text: str, kind: type) -> bool:
    try:
        return isinstance(json.loads(text, parse_constant=int), kind)  # `int` refuses NaN, which is not JSON
    except (ValueError, RecursionError):
        return False
