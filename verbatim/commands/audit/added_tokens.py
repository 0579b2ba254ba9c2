"""Compares two tokenizers, and finds the tokens that look like tags."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from actors.rewards.tag_format import closer
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import without_added_tokens

SHOWN = 8
PARTS = ("vocabulary", "normalizer", "pre_tokenizer", "post_processor", "decoder")


@dataclass(frozen=True)
class Added:
    id: int
    special: bool


def added_tokens(frozen: FrozenTokenizer) -> dict[str, Added]:
    tokens = json.loads(frozen.fields()["backend"])["added_tokens"]
    return {token["content"]: Added(token["id"], token["special"]) for token in tokens}


def paired(tokens: Collection[str]) -> list[str]:
    """Those like <x> and </x>, but not a start and an end token."""
    openers = [text for text in tokens if text and closer(text) in tokens and text != "<s>"]
    return [text for opener in openers for text in (opener, closer(opener))]


def pieces(frozen: FrozenTokenizer, texts: Iterable[str]) -> dict[str, list[int]]:
    """What each text would be if there were no added tokens."""
    plain = without_added_tokens(frozen)
    return {text: plain.encode(text, add_special_tokens=False).ids for text in texts}


def differences(ours: FrozenTokenizer, theirs: FrozenTokenizer) -> list[str]:
    here, there = added_tokens(ours), added_tokens(theirs)

    def describe(token: Added | None) -> str:
        return f"{'special' if token.special else 'regular'} token {token.id}" if token else "no token"

    odd = [text for text in here | there if here.get(text) != there.get(text)]
    found = [f"{text} is {describe(here.get(text))} here and {describe(there.get(text))} there" for text in odd[:SHOWN]]
    found += [f"{len(odd) - SHOWN} more added tokens differ"] if len(odd) > SHOWN else []
    parts = ours.differences(theirs) if ours.fingerprint != theirs.fingerprint else []
    found += [f"the {part.replace('_', '-')} differs" for part in PARTS if part in parts]
    if "added_tokens" in parts and not odd:
        found.append("added tokens differ in how they match spaces")
    a, b = ours.fields(), theirs.fields()
    found += [f"the {n} are {a[n]} here and {b[n]} there" for n in ("stop_ids", "special_tokens") if a[n] != b[n]]
    return found if ours.portable_template() == theirs.portable_template() else [*found, "the chat template differs"]
