"""Compares final answers with math-verify, which left to itself reads only a part of many that data sets have."""

import math
import re
import threading
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE = "|".join(SCALES)
DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d++)\.?\d*+"
SCALED = re.compile(rf"(?<![\w.^])({DIGITS})(?:[eE]([-+]?\d{{1,3}})\b| *+(?:\\text{{ *({SCALE}) *}}|({SCALE})\b))")
MANTISSA = re.compile(r"(?<![\w.,^])(\d{1,30})\.(\d{1,30})(?=\s*\\(?:times|cdot)\s*10\^)")
FUNCTION = re.compile(r"(?<![\\a-zA-Z])(?:(?:arc)?(?:sin|cos|tan)h?|log|ln|exp|pi)\b")
PLAIN_NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")
DELIMITER = re.compile(r"\$|\\boxed|\\\(|\\\[|\n")
# Prose has a word that stands before another or a number with no operator between. `xyz` has no vowel, so is no word.
WORD = r"(?<![\w\\])(?!(?:and|or|pi|sin|cos|tan|log|exp|percent)\b)(?=[b-df-hj-np-tv-z]*+[aeiou])[a-z]{2,}+"
ASIDE = r"(?<![\w^])\d++%? +\([a-z][a-z .]++\)"  # such as `42 (rounded)`
PROSE = re.compile(rf"(?i){WORD}[,.!?]? +\w|\d%? +{WORD}|(?<![\w\\])[a-z]{{4,}}+ +[-*\\]|[a-z][\"']?:|{ASIDE}")
EULER = re.compile(r"(?<![a-zA-Z\\.])e(?![a-zA-Z]|\.g)")
COUNTED = re.compile(rf"(.*?\d\S*+)(?: (?=\w{{3}}){WORD}){{1,3}}\.?")  # such as `1/2 cups`
LATEX_TEXT = re.compile(r"\\(?:text\w*|mbox|mathrm)\s*{([^{}]*)}")
# math-verify would drop the `t` of `2t` as a unit. It is one only after a space and a number alone, as in `5 m`.
LAST_VARIABLE = re.compile(r"(?!(.*= *)?[\d.,]+ +\w$).*(?<![a-zA-Z\\/])([a-z]|ab|bc)(\$|}\$?)?\.?")


def is_equivalent(said: str, truth: str) -> bool:
    from math_verify import verify  # here, as it takes a second to import

    if EULER.search(_spelling(truth := _final(truth))):  # then `2e-1` is not 0.2
        said = re.sub(r"(?<=\d)e(?=[-+])", "e ", said)
    said = _final(said)
    if _spelling(said) == _spelling(truth) != "":
        return True
    gold = _gold(truth)
    found = _parsed(said, True) + (_parsed(said, False) if _ends_in_a_variable(truth) else [])
    places = _decimal_places(gold, found)
    return verify(gold, found, float_rounding=places, numeric_precision=places + 9)


def require_readable(truth: str) -> None:
    if all(isinstance(value, str) for value in _gold(_final(truth))):
        raise ValueError(f"math-verify can compare the answer {truth!r:.80} only as text")


def is_plain_number(truth: str) -> bool:
    return bool(PLAIN_NUMBER.fullmatch(truth.rpartition("\n####")[2].strip()))


def _final(text: str) -> str:
    text = text.strip().replace("\\$", "")
    if (last := re.search(r"^####(.*)\Z", text, re.MULTILINE)) and "\\boxed" not in text:  # GSM8K's final answer
        text = last[1].strip()
    text = SCALED.sub(lambda m: format(Decimal(f"{m[1].replace(',', '')}e{m[2] or SCALES[m[3] or m[4]]}"), "f"), text)
    return MANTISSA.sub(lambda m: rf"\frac{{{int(m[1] + m[2])}}}{{{10 ** len(m[2])}}}", text)  # a float is inexact


def _spelling(text: str) -> str:
    """Of the whole text, or of what it boxes."""
    if text.count("\\boxed{") == 1:
        text = text.partition("\\boxed{")[2].rpartition("}")[0]
    return " ".join(LATEX_TEXT.sub(r"\1", text).lstrip("$ ").rstrip("$. ").split())


def _ends_in_a_variable(truth: str) -> bool:
    return bool(LAST_VARIABLE.fullmatch(LATEX_TEXT.sub("#", truth.rpartition("\n")[2])))


@lru_cache(maxsize=256)
def _gold(truth: str) -> list[Any]:
    """All of it must be read. From `3 hours 20 minutes`, which is no worked solution, math-verify would take 20."""
    is_phrase = PROSE.search(LATEX_TEXT.sub("#", truth)) and not re.search(rf"{DELIMITER.pattern}|nswer|\.$", truth)
    has_parts = is_phrase and len(PLAIN_NUMBER.findall(truth)) > 1
    gold = [] if has_parts else _parsed(truth, not _ends_in_a_variable(truth), is_gold=True)
    if not gold:
        raise ValueError(f"math-verify finds no mathematics, or only a part, in the answer {truth!r:.80}")
    return gold


def _parsed(text: str, drops_units: bool, is_gold: bool = False) -> list[Any]:
    from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse

    usual = LatexExtractionConfig()
    latex = replace(usual, normalization_config=replace(usual.normalization_config, units=drops_units))
    timeout = 5 if threading.current_thread() is threading.main_thread() else None  # it needs a signal
    # math-verify reads LaTeX only between delimiters, and would take the 2 out of a bare `2\sqrt{3}`.
    bare = counted[1] if len(text) < 200 and (counted := COUNTED.fullmatch(text)) else text
    if not (DELIMITER.search(bare) or PROSE.search(LATEX_TEXT.sub("#", bare))):
        bare = re.sub(r"\b(np|numpy|math)\.|(?<=\d)\.(?!\d)", "", re.sub(r"(?<=[\w)])\*\*(?=[-\w(])", "^", bare))
        bare = FUNCTION.sub(r"\\\g<0>", bare).rstrip(".")
        if (found := parse(f"${bare}$", [latex], "no_fallback", "first_match", timeout)) or is_gold:
            return found
    mode = "first_match" if is_gold or "\\boxed" in text else "any_match"  # which goes on to any other number
    return parse(text, [latex, ExprExtractionConfig()], "first_match", mode, timeout)


def _decimal_places(gold: list[Any], found: list[Any]) -> int:
    """math-verify rounds to six, which makes all small numbers equal. Those keep six significant digits."""
    from sympy import Basic, Expr, Float, MatrixBase

    numbers = [
        number
        for values, kind in ((gold, Expr), (found, Float))  # to work out what the model wrote could take for ever
        for value in values
        if isinstance(value, Basic | MatrixBase)
        for number in value.atoms(kind)
        if number.is_number
    ]
    sizes = [abs(float(size)) for number in numbers if (size := number.evalf()).is_Float]
    smallest = min(filter(None, sizes), default=1)
    return 6 if smallest >= 1e-4 else 5 - math.floor(math.log10(smallest))
