"""The rewards that a config names without a file. Each gives 0 to 1, and has TRL's signature."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from pydantic import validate_call

from actors.rewards.tag_format import JsonKind, between, closer, format_error
from common.data.examples import Prompt

FORMAT_ERROR = "format_error"  # the extra that `verbatim eval` counts


@validate_call
def tag_format(
    completions: list[Prompt],
    tags: list[str],
    json: dict[str, JsonKind] | None = None,
    text_outside: bool = True,
    finish_reasons: list[str] | None = None,
    log_extra: Callable[[str, list[str | None]], None] | None = None,
    **_: object,
) -> list[float]:
    """1 if each tag is there once and in order, no pair is empty, and the completion ended by itself."""
    if not tags:
        raise ValueError("there are no tags to look for; set model.tags, or this reward's options.tags")
    for tag in json or {}:
        if tag not in tags or closer(tag) not in tags:
            raise ValueError(f"options.json names {tag!r}, which opens no pair among {', '.join(tags)}")
    errors = [
        format_error(text_of(completion), tags, reason == "length", json or {}, text_outside)
        for completion, reason in zip(completions, finish_reasons or ["stop"] * len(completions), strict=True)
    ]
    if log_extra:
        log_extra(FORMAT_ERROR, errors)
    return [float(error is None) for error in errors]


@validate_call
def exact_match(
    completions: list[Prompt], answer: list[Any], inside: str | None = None, **_: object
) -> list[float | None]:
    """1 if the words are the answer's, apart from case, articles and the punctuation round them."""
    return _best(lambda said, truth: float(_words(said, truth) == _words(truth, truth)), completions, answer, inside)


@validate_call
def f1(completions: list[Prompt], answer: list[Any], inside: str | None = None, **_: object) -> list[float | None]:
    """The harmonic mean of precision and recall, over the same words as `exact_match`."""

    def score(said: str, truth: str) -> float:
        ours, theirs = Counter(_words(said, truth)), Counter(_words(truth, truth))
        return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0

    return _best(score, completions, answer, inside)


@validate_call
def math_equivalence(
    completions: list[Prompt], answer: list[Any], inside: str | None = None, **_: object
) -> list[float | None]:
    """1 if math-verify finds the completion's final answer equal to the row's."""

    def score(said: str, truth: str) -> float:
        from math_verify import verify  # here, as it takes a second to import

        if not (gold := _mathematics(truth)):
            raise ValueError(f"math-verify finds no mathematics in the answer {truth!r:.80}")
        return float(verify(gold, _mathematics(said)))

    return _best(score, completions, answer, inside)


def text_of(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def _best(
    score: Callable[[str, str], float], completions: Sequence[Prompt], answers: Sequence[object], inside: str | None
) -> list[float | None]:
    """A row may list several right answers. With none, the reward abstains."""
    if inside and not re.fullmatch(r"<[^/].*>|\[[^/].*\]", inside):
        raise ValueError(f"options.inside must be an opening tag such as <answer>, not {inside!r}")
    results = []
    for completion, answer in zip(completions, answers, strict=True):
        said = between(text_of(completion), inside) if inside else text_of(completion)
        truths = [_spelt(truth) for truth in (answer if isinstance(answer, list) else [answer]) if truth is not None]
        results.append(max((0.0 if said is None else score(said, truth) for truth in truths), default=None))
    return results


def _spelt(answer: object) -> str:
    if isinstance(answer, float):  # a column of numbers makes 3 into 3.0, and Python writes 1e-05
        return format(Decimal(repr(answer)).normalize(), "f")
    if isinstance(answer, dict):
        raise ValueError(f"an answer must be text, a number or a list of those, not {answer!r:.80}")
    return str(answer)


def _words(text: str, truth: str) -> list[str]:
    """Inner punctuation stays, and so does what changes a number's meaning: -1.5 is not 15, and <5 is not >5."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    marks = "".join({c for c in text if c in string.punctuation or unicodedata.category(c)[0] == "P"} - set("<>=+#"))
    words = []
    for word in text.split():
        core = word.strip(marks)
        lead = word[: word.index(core)] if core[:1].isdigit() else ""
        words.append(("-" if "-" in lead else "") + ("." if lead.endswith(".") else "") + core)
    # Where the answer is a choice such as B, "A" is no article.
    articles = () if sum(map(str.isalnum, truth)) == 1 else ("a", "an", "the")
    return [word for word in words if word and word not in articles] or list(filter(None, words)) or text.split()


def _mathematics(text: str) -> list[Any]:
    from math_verify import parse

    text = text.strip()
    if (last := re.search(r"^####(.*)\Z", text, re.MULTILINE)) and "\\boxed" not in text:  # GSM8K's final answer
        text = last[1].strip()
    # math-verify reads LaTeX only between delimiters, and would take the 2 out of a bare `2\sqrt{3}`.
    is_prose = re.search(r"(?<![\\a-zA-Z{])([a-zA-Z]{3}|[a-zA-Z]{2} +[-\d])|[a-zA-Z]:", text)
    is_bare = not (is_prose or re.search(r"\$|\\boxed|\\\(|\\\[|\n", text))
    return (parse(f"${text.rstrip('.')}$", fallback_mode="no_fallback") if is_bare else []) or parse(text)
