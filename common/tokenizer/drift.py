"""What would change if sampled text were encoded again. This measures it; training never does it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from common.messages import Sums

if TYPE_CHECKING:  # the run loop adds these up, and loads no transformers
    from common.tokenizer.tokenizer import Tokenizer

WINDOW = 32  # tokens searched for the place where two encodings meet again


@dataclass(frozen=True)
class Drift(Sums):
    completions: int = 0
    changed_completions: int = 0
    tokens: int = 0
    changed_tokens: int = 0

    @classmethod
    def of(cls, tokenizer: "Tokenizer", completions: Sequence[Sequence[int]]) -> "Drift":
        found = [changes(tokenizer, ids) for ids in completions]
        changed = sum(len(change.sampled) for own in found for change in own)
        return cls(len(found), sum(map(bool, found)), sum(map(len, completions)), changed)


class Change(NamedTuple):
    """A stretch of sampled IDs that would not come back, and what would take its place."""

    start: int
    sampled: list[int]
    again: list[int]


def changes(tokenizer: "Tokenizer", sampled: Sequence[int]) -> list[Change]:
    ids, again = list(sampled), tokenizer.encode_continuation(tokenizer.decode_continuation(sampled))
    found, ours, theirs = [], 0, 0
    while ours < len(ids):
        if ids[ours : ours + 1] == again[theirs : theirs + 1]:
            ours, theirs = ours + 1, theirs + 1
            continue
        found.append(Change(ours, *_stretch(tokenizer, ids[ours : ours + WINDOW], again[theirs : theirs + WINDOW])))
        ours, theirs = ours + len(found[-1].sampled), theirs + len(found[-1].again)
    return found


def _stretch(tokenizer: "Tokenizer", ids: list[int], again: list[int]) -> tuple[list[int], list[int]]:
    """The shortest starts after which the two agree: with the same text, unless a normaliser changed it."""
    meetings = [
        (a, b) for a in range(1, len(ids) + 1) for b in range(len(again) + 1) if ids[a : a + 1] == again[b : b + 1]
    ]
    meetings.sort(key=sum)  # the two ends are always among them
    decode = tokenizer.decode_continuation
    a, b = next(((a, b) for a, b in meetings if decode(ids[:a]) == decode(again[:b])), meetings[0])
    return ids[:a], again[:b]
