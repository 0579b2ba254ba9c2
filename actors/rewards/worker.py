"""Calls reward functions as TRL does, on the main thread of a process that can be replaced."""

import asyncio
import inspect
import json
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actors import user_code
from actors.rewards import verl
from actors.user_code import UserCode
from common.errors import InputError

COPIES = "\0environments"  # a name that no column of the data has
PROVIDED = ("prompts", "completions", "completion_ids", "finish_reasons", "trainer_state", "log_extra", "log_metric")


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that rewards use."""

    global_step: int
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class Call:
    reward: str
    columns: dict[str, list[Any]]  # one entry per completion
    state: TrainerState

    @property
    def size(self) -> int:
        return len(self.columns["completions"])


@dataclass(frozen=True)
class Score:
    """One function's verdict on one completion. No value and no error means that it abstained."""

    value: float | None = None
    error: str | None = None
    extras: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    scores: list[Score]
    logged: list[tuple[str, float]] = field(default_factory=list)


class RewardWorker(user_code.Host):
    def load(self, rewards: Mapping[str, UserCode], columns: Sequence[str], scratch: Path) -> tuple[set[str], bool]:
        """Returns the names of the async functions, and whether any function takes `environments`."""
        self._runner = asyncio.Runner()  # one loop for good, as a function may keep a client that is bound to it
        self._functions = {name: user_code.load(code, scratch) for name, code in rewards.items()}
        self._options = {name: code.options for name, code in rewards.items()}
        own = [name for name, f in self._functions.items() if not (rewards[name].is_built_in or verl.is_for_verl(f))]
        for name, function in self._functions.items():
            if verl.is_for_verl(function):
                self._functions[name] = verl.adapted(name, function, columns, self._options[name])
                self._options[name] = {}
        self._accepted = {name: _accepted(name, f, columns, self._options[name]) for name, f in self._functions.items()}
        is_async = inspect.iscoroutinefunction
        waiting = {name for name, f in self._functions.items() if is_async(f) or is_async(type(f).__call__)}
        return waiting, any(names is None or "environments" in names for names in map(self._accepted.get, own))

    def score(self, calls: Sequence[Call], timeout: float) -> list[Outcome | str]:
        """An outcome for each call, or why it has none."""
        # Sync functions run before the loop does, so that they may start a loop of their own.
        started = [self._start(call) for call in calls]

        async def finish_all() -> list[Outcome | str]:
            pairs = zip(calls, started, strict=True)
            return await asyncio.gather(*(_finish(call, *begun, timeout) for call, begun in pairs))

        return self._runner.run(finish_all())

    def _start(self, call: Call) -> tuple[Any, "_Log"]:
        log = _Log(call.size)
        given = call.columns | {"trainer_state": call.state, "log_extra": log.extra, "log_metric": log.metric}
        accepted = self._accepted[call.reward]
        try:
            if given.pop(COPIES, None):  # made by the tool worker
                given["environments"] = [copy and pickle.loads(copy) for copy in call.columns[COPIES]]
            given = {name: value for name, value in given.items() if accepted is None or name in accepted}
            return self._functions[call.reward](**given | self._options[call.reward]), log
        except (Exception, SystemExit) as error:
            return error, log


class _Log:
    def __init__(self, size: int) -> None:
        self.extras: list[dict[str, object]] = [{} for _ in range(size)]
        self.metrics: list[tuple[str, float]] = []

    def extra(self, column: str, values: Sequence[object]) -> None:
        for extras, value in zip(self.extras, values, strict=True):
            extras[str(column)] = json.loads(json.dumps(value, default=str))  # the user's classes stay here

    def metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))


async def _finish(call: Call, result: Any, log: _Log, timeout: float) -> Outcome | str:
    if inspect.isawaitable(result):
        try:
            async with asyncio.timeout(timeout) as deadline:
                result = await result
        except (Exception, SystemExit) as error:
            if deadline.expired():
                return f"no answer within {timeout:g} s"
            result = error
    if isinstance(result, BaseException):
        return user_code.describe(result)
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != call.size:
        raise InputError(
            f"reward {call.reward} returned {result!r:.80} for {call.size} completions; "
            "it must return a list with one number or None for each"
        )
    return Outcome([_score(value, extras) for value, extras in zip(values, log.extras, strict=True)], log.metrics)


def _score(value: object, extras: dict[str, object]) -> Score:
    if (number := user_code.finite(value)) is not None or value is None:
        return Score(number, extras=extras)
    return Score(error=f"returned {value!r:.80}, which is not a finite number", extras=extras)


def _accepted(name: str, function: Any, columns: Sequence[str], options: Mapping[str, object]) -> set[str] | None:
    """The keywords that the function takes, or None for all."""
    parameters = inspect.signature(function).parameters.values()
    for parameter in parameters:
        required = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        if required and parameter.name not in (*PROVIDED, *columns, *options):
            raise InputError(
                f"reward {name} needs the argument {parameter.name!r}, but rewards are given "
                f"{', '.join([*PROVIDED, *columns])}. Map a column to it with data.columns: "
                f"{{{parameter.name}: NAME}}, or rename the argument"
            )
    named = {parameter.name for parameter in parameters}
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
        return None
    if unknown := options.keys() - named:
        raise InputError(f"reward {name} has the option {min(unknown)!r}, but takes no argument of that name")
    return named
