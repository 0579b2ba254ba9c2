"""Counts the right answers that a built-in reward cannot read, before any model is loaded."""

import time
from collections.abc import Sequence

from actors.rewards import mathematics
from actors.rewards.builtin import truths_of
from common.config import RewardConfig
from common.data.examples import Example
from common.errors import InputError
from verbatim.monitoring.console import Console

PARSING_S = 10  # math-verify takes milliseconds for each answer, so a large set is checked in part


def check_answers(reward: RewardConfig, rows: Sequence[Example]) -> None:
    if reward.function not in ("exact_match", "f1", "math_equivalence"):
        return
    faults: dict[int, str] = {}  # by the row's index
    to_parse: dict[str, list[int]] = {}
    for index, row in enumerate(rows):
        try:
            for truth in truths_of(row.columns.get("answer")):
                if not truth.strip():
                    raise ValueError("the answer is empty; use null for a row that has none")
                if reward.function == "math_equivalence" and not mathematics.is_plain_number(truth):
                    to_parse.setdefault(truth, []).append(index)
        except ValueError as error:
            faults[index] = str(error)
    deadline = time.monotonic() + PARSING_S
    pending = sorted(to_parse, key=hash)  # so that what is checked comes from all over the data
    while pending and time.monotonic() < deadline:
        try:
            mathematics.require_readable(truth := pending.pop())
        except ValueError as error:
            faults |= dict.fromkeys(to_parse[truth], str(error))
    if pending:
        Console().say(f"reward {reward.name}: there was no time to check {len(pending)} of the different answers")
    if faults:
        first = min(faults)
        message = f"reward {reward.name} cannot read the answers of {len(faults)} of {len(rows)} rows"
        advice = f"{rows[first].place}: {faults[first]}. Correct the column `answer`, or use another reward"
        if len(faults) == len(rows):
            raise InputError(f"{message}. {advice}")
        Console().warn(f"{message}, so they will teach little or nothing. {advice}")
