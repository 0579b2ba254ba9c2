"""What would change if sampled text were encoded again. This measures it; training never does it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from common.overlap import shared

if TYPE_CHECKING:  # the run loop adds these up, and loads no transformers
    from common.tokenizer import Tokenizer


@dataclass(frozen=True)
class Drift:
    completions: int = 0
    changed_completions: int = 0
    tokens: int = 0
    changed_tokens: int = 0

    @classmethod
    def of(cls, tokenizer: "Tokenizer", completions: Sequence[Sequence[int]]) -> "Drift":
        found = [changes(tokenizer, ids) for ids in completions]
        changed = sum(len(sampled) for stretches in found for sampled, _ in stretches)
        return cls(len(found), sum(map(bool, found)), sum(map(len, completions)), changed)

    @classmethod
    def total(cls, parts: Iterable["Drift"]) -> "Drift":
        return cls(*map(sum, zip(*(vars(part).values() for part in parts), strict=True)))


def changes(tokenizer: "Tokenizer", sampled: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Each stretch of sampled IDs that would not come back, with what would take its place."""
    ids, again = list(sampled), tokenizer.encode_continuation(tokenizer.decode(sampled))
    start = shared(ids, again)
    ids, again = ids[start:], again[start:]
    operations = SequenceMatcher(None, ids, again).get_opcodes()
    return [(ids[a:b], again[c:d]) for kind, a, b, c, d in operations if kind != "equal"]
