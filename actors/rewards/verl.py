"""Calls a `compute_score` that was written for verl, which scores one sample at a time."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from common.data.chats import literal
from common.errors import InputError

PROVIDED = "data_source", "solution_str", "ground_truth", "extra_info"
TRUTHS = "ground_truth", "reward_model", "answer"  # the columns that it is looked for in


def is_for_verl(function: Callable[..., Any]) -> bool:
    return "solution_str" in inspect.signature(function).parameters


def adapted(
    name: str, function: Callable[..., Any], columns: Sequence[str], options: Mapping[str, Any]
) -> Callable[..., Any]:
    """The same reward with TRL's signature."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        given = [argument for argument in PROVIDED if takes_any or argument in parameters]
        inspect.signature(function).bind(**dict.fromkeys(given), **options)
    except TypeError as error:
        raise InputError(f"reward {name} is called as verl would, with {', '.join(PROVIDED)}: {error}") from None
    if "ground_truth" in parameters and not set(TRUTHS) & set(columns):
        raise InputError(
            f"reward {name} needs a ground_truth, and the data has no column {' or '.join(TRUTHS)}. "
            "Map one with data.columns: {ground_truth: NAME}"
        )

    def begin(group: dict[str, Any]) -> list[Any]:
        samples = (_sample(group, index) for index in range(len(group["completions"])))
        return [function(**{argument: sample[argument] for argument in given}, **options) for sample in samples]

    def score(**group: Any) -> list[Any]:
        return _scores(name, begin(group), group)

    async def score_async(**group: Any) -> list[Any]:
        return _scores(name, await asyncio.gather(*begin(group)), group)

    return score_async if inspect.iscoroutinefunction(function) else score


def _sample(group: dict[str, Any], index: int) -> dict[str, Any]:
    row = {name: group[name][index] for name in (*PROVIDED, *TRUTHS) if name in group}
    fields = _fields(row, "reward_model")
    row["reward_model"] = fields.get("ground_truth")
    truth = next((row[name] for name in TRUTHS if row.get(name) is not None), None)
    if truth is None and fields and "ground_truth" not in fields:
        raise InputError(
            f"this row's reward_model has no ground_truth, only {', '.join(fields):.200}. "
            "Map one with data.columns: {ground_truth: reward_model.NAME}"
        )
    completion = group["completions"][index]
    texts = [completion] if isinstance(completion, str) else [message["content"] for message in completion]
    return {
        "data_source": row.get("data_source"),
        "solution_str": "\n".join(texts),
        "ground_truth": truth,
        "extra_info": {**_fields(row, "extra_info"), "num_turns": len(texts) + 1, "rollout_reward_scores": {}},
    }


def _fields(row: dict[str, Any], name: str) -> dict[str, Any]:
    """A CSV file holds them as text."""
    if not isinstance(fields := literal(row.get(name) or {}), dict):
        raise InputError(f"this row's {name} must be an object, not {row[name]!r:.80}")
    return fields


def _scores(name: str, results: Sequence[Any], group: dict[str, Any]) -> list[Any]:
    details = [result if isinstance(result, dict) else {"score": result} for result in results]
    for key in dict.fromkeys(key for detail in details for key in detail if key != "score"):
        values = [detail.get(key) for detail in details]
        group["log_extra"](key, values)
        for value in (value for value in values if isinstance(value, Real)):
            group["log_metric"](f"rewards/{name}/{key}", value)
    return [detail["score"] for detail in details]
