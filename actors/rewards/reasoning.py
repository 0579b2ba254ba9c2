"""Tells a completion's answer from its reasoning."""

import re
from collections.abc import Collection

from actors.rewards.tag_format import closer as closer_of

# What opens and closes the reasoning: in most templates, and in those of Mistral, Gemma 4 and gpt-oss.
MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
ANSWER_STARTS = re.compile(r"(^|\bassistant\W{1,3})[ \t]*\Z", re.IGNORECASE | re.MULTILINE)


def without_reasoning(text: str, prompt_tail: str = "", tags: Collection[str] = (), is_plain: bool = False) -> str:
    """A block that is never closed runs to the end. One whose markers are among `tags` stays, to be judged.

    If the prompt ends by opening a block or one of the `tags`, the text is read as starting with that. A plain
    prompt may only mention it, so there it must stand where an answer starts, or the text must close it.
    """
    pairs, tail = MARKERS | {tag: closer_of(tag) for tag in tags if tag[1:2] != "/"}, prompt_tail.rstrip()
    if opener := next(filter(tail.endswith, pairs), ""):
        inside, closed, _ = text.partition(pairs[opener])
        if not is_plain or ANSWER_STARTS.search(tail.removesuffix(opener)) or (closed and opener not in inside):
            text = opener + text
    for opener, closer in MARKERS.items():
        if (opener in text or closer in text) and opener not in tags and closer not in tags:
            block = rf"{re.escape(opener)}.*?({re.escape(closer)}|\Z)"
            text = re.sub(block, "", text, flags=re.DOTALL).rpartition(closer)[2]
    return text
