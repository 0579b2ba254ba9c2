"""Tells a completion's answer from its reasoning."""

import re
from collections.abc import Collection

# What opens and closes the reasoning: in most templates, and in those of Mistral, Gemma 4 and gpt-oss.
MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}


def without_reasoning(text: str, prompt_tail: str = "", tags: Collection[str] = ()) -> str:
    """A block that is never closed runs to the end. One whose markers are among `tags` stays, to be judged.

    If the prompt ends by opening a block or one of the `tags`, the text is read as starting with that.
    """
    openers = [*MARKERS, *(tag for tag in tags if tag[1:2] != "/")]
    text = next((opener for opener in openers if prompt_tail.rstrip().endswith(opener)), "") + text
    for opener, closer in MARKERS.items():
        if (opener in text or closer in text) and opener not in tags and closer not in tags:
            block = rf"{re.escape(opener)}.*?({re.escape(closer)}|\Z)"
            text = re.sub(block, "", text, flags=re.DOTALL).rpartition(closer)[2]
    return text
