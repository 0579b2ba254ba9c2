"""The rewards that a config names without a file. Each but `overlong` gives 0 to 1, and all have TRL's signature."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from pydantic import PositiveInt, validate_call

from actors.rewards.mathematics import is_equivalent
from actors.rewards.reasoning import MARKERS, without_reasoning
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
    **others: Any,
) -> list[float]:
    """1 if each tag is there once and in order, no pair is empty, and the completion ended by itself."""
    if not tags:
        raise ValueError("there are no tags to look for; set model.tags, or this reward's options.tags")
    for tag in json or {}:
        if tag not in tags or closer(tag) not in tags:
            raise ValueError(f"options.json names {tag!r}, which opens no pair among {', '.join(tags)}")
    errors, reasons = [], finish_reasons or ["stop"] * len(completions)
    for completion, tail, reason in zip(completions, _tails(completions, others), reasons, strict=True):
        # With thinking turned off, a chat template has written the whole block.
        is_plain = isinstance(completion, str)
        written = next((pair for pair in MARKERS.items() if not is_plain and tail.rstrip().endswith(pair[1])), ())
        text, due = without_reasoning(text_of(completion), tail, tags, is_plain), [t for t in tags if t not in written]
        errors.append(format_error(text, due, reason == "length", json or {}, text_outside))
    if log_extra:
        log_extra(FORMAT_ERROR, errors)
    return [float(error is None) for error in errors]


@validate_call
def overlong(
    completion_ids: list[list[int]], limit: PositiveInt, buffer: PositiveInt | None = None, **_: Any
) -> list[float]:
    """DAPO's penalty, which falls from 0 to -1 over the last `buffer` tokens before the limit."""
    if (buffer := buffer or max(1, limit // 5)) > limit:
        raise ValueError(f"options.buffer is more than the limit of {limit} tokens")
    return [max(-1, min(0, (limit - buffer - len(ids)) / buffer)) for ids in completion_ids]


@validate_call
def exact_match(
    completions: list[Prompt], answer: list[Any], inside: str | None = None, **others: Any
) -> list[float | None]:
    """1 if the words are the answer's, apart from case, articles and the punctuation round them."""
    return _best(lambda said, truth: _words(said, truth) == _words(truth, truth), completions, answer, inside, others)


@validate_call
def f1(completions: list[Prompt], answer: list[Any], inside: str | None = None, **others: Any) -> list[float | None]:
    """The harmonic mean of precision and recall, over the same words as `exact_match`."""

    def score(said: str, truth: str) -> float:
        ours, theirs = Counter(_words(said, truth)), Counter(_words(truth, truth))
        return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0

    return _best(score, completions, answer, inside, others)


@validate_call
def math_equivalence(
    completions: list[Prompt], answer: list[Any], inside: str | None = None, **others: Any
) -> list[float | None]:
    """1 if math-verify finds the completion's final answer equal to the row's."""
    return _best(is_equivalent, completions, answer, inside, others)


def text_of(completion: Prompt) -> str:
    return completion if isinstance(completion, str) else completion[-1].get("content") or ""


def answered(completion: Prompt, prompt_tail: str) -> list[dict[str, Any]]:
    """Its messages without their reasoning, or none if the last has nothing else."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    *earlier, last = messages
    earlier = [m | {"content": without_reasoning(m["content"])} if m["role"] == "assistant" else m for m in earlier]
    text = without_reasoning(text_of(messages), prompt_tail, is_plain=isinstance(completion, str)).strip()
    return [*earlier, last | {"content": text}] if text or last.get("tool_calls") else []


def truths_of(answer: object) -> list[str]:
    """A row may list several right answers."""
    listed = answer if isinstance(answer, list) else [answer]
    return [_spelt(truth) for truth in listed if truth is not None]


def _tails(completions: Sequence[Prompt], others: Mapping[str, Any]) -> list[str]:
    """A caller other than Verbatim gives at most the prompts."""
    prompts = others.get("prompt_tails") or others.get("prompts") or [""] * len(completions)
    return [prompt if isinstance(prompt, str) else "" for prompt in prompts]


def _best(
    score: Callable[[str, str], float],
    completions: Sequence[Prompt],
    answers: Sequence[object],
    inside: str | None,
    others: Mapping[str, Any],
) -> list[float | None]:
    """With no right answer, the reward abstains."""
    if inside and not re.fullmatch(r"<[^/].*>|\[[^/].*\]", inside):
        raise ValueError(f"options.inside must be an opening tag such as <answer>, not {inside!r}")
    results = []
    for completion, tail, answer in zip(completions, _tails(completions, others), answers, strict=True):
        text = without_reasoning(text_of(completion), tail, [inside] if inside else [], isinstance(completion, str))
        said = between(text, inside) if inside else text
        results.append(max((0.0 if said is None else float(score(said, t)) for t in truths_of(answer)), default=None))
    return results


def _spelt(answer: object) -> str:
    if isinstance(answer, float):  # a column of numbers makes 3 into 3.0, and Python writes 1e-05
        return format(Decimal(repr(answer)).normalize(), "f")
    if isinstance(answer, dict):
        raise ValueError(f"an answer must be text, a number or a list of those, not {answer!r:.80}")
    return without_reasoning(str(answer))  # a worked solution may have some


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
