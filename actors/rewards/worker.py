"""Calls reward functions as TRL does, on the main thread of a process that can be replaced."""

import asyncio
import inspect
import json
import math
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from actors.rewards import verl
from actors.rewards.retries import Failure
from common import user_code
from common.errors import InputError
from common.images import ImageFile, converted
from common.user_code import UserCode

COPIED = "\0"  # begins the name of a column of pickles, as that of no column of the data does
PROVIDED = (
    *("prompts", "prompt_tails", "completions", "completion_ids", "finish_reasons"),
    *("trainer_state", "log_extra", "log_metric"),
)
LARGEST_REWARD = 1e15  # its square must fit in a gradient's norm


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

    def singles(self) -> list["Call"]:
        parts = ({name: [values[index]] for name, values in self.columns.items()} for index in range(self.size))
        return [Call(self.reward, columns, self.state) for columns in parts]


@dataclass(frozen=True)
class Score:
    """One function's verdict on one completion. No value and no error means that it abstained."""

    value: float | None = None
    error: str | None = None
    extras: dict[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Here, so that it holds for an environment's reward too."""
        if self.value is not None and abs(self.value) > LARGEST_REWARD:
            object.__setattr__(self, "error", f"returned {self.value:g}, which is beyond ±{LARGEST_REWARD:g}")
            object.__setattr__(self, "value", None)


@dataclass(frozen=True)
class Outcome:
    scores: list[Score]
    logged: list[tuple[str, float]] = field(default_factory=list)


class Loaded(NamedTuple):
    """What a pool needs to know about the functions."""

    awaited: set[str]
    called_singly: set[str]  # those that make a request for each completion
    reads_environments: bool


class RewardWorker(user_code.Host):
    def load(self, rewards: Mapping[str, UserCode], columns: Sequence[str]) -> Loaded:
        self._loop = asyncio.new_event_loop()  # one for good, as a function may keep a client that is bound to it
        asyncio.set_event_loop(self._loop)
        self._functions = {name: user_code.load(code) for name, code in rewards.items()}
        self._options = {name: deepcopy(code.options) for name, code in rewards.items()}
        for name, function in self._functions.items():
            if rewards[name].is_built_in and inspect.isclass(function):
                self._functions[name], self._options[name] = _ready(name, function(**self._options[name])), {}
            elif not verl.is_for_verl(function) and _is_factory(name, function, columns, self._options[name]):
                self._functions[name], self._options[name] = _made(name, function, self._options[name]), {}
        singly = {name for name, f in self._functions.items() if verl.is_for_verl(f) or hasattr(f, "is_called_singly")}
        own = [name for name, f in self._functions.items() if not (rewards[name].is_built_in or verl.is_for_verl(f))]
        for name, function in self._functions.items():
            if verl.is_for_verl(function):
                self._functions[name] = verl.adapted(name, function, columns, self._options[name])
                self._options[name] = {}
        self._accepted = {name: _accepted(name, f, columns, self._options[name]) for name, f in self._functions.items()}
        is_async = inspect.iscoroutinefunction
        waiting = {name for name, f in self._functions.items() if is_async(f) or is_async(type(f).__call__)}
        reads = any(names is None or "environments" in names for names in map(self._accepted.get, own))
        return Loaded(waiting, singly & waiting, reads)

    def score(self, calls: Sequence[Call], timeout: float) -> list[Outcome | Failure]:
        """An outcome for each call, or why it has none."""
        # Sync functions run before the loop does, so that they may start a loop of their own.
        started = [_finish(call, *self._start(call), timeout) for call in calls]
        finished = asyncio.gather(*map(self._loop.create_task, started))
        while not finished.done():
            # From a task that a function started, these stop the loop before they reach the function.
            with suppress(SystemExit, KeyboardInterrupt):
                self._loop.run_until_complete(finished)
        return finished.result()

    def _start(self, call: Call) -> tuple[Any, "_Log"]:
        log = _Log(call.size)
        accepted = self._accepted[call.reward]
        try:
            given: dict[str, Any] = {name: _own_copies(name, values) for name, values in call.columns.items()}
            given |= {"trainer_state": call.state, "log_extra": log.extra, "log_metric": log.metric}
            for name in (name for name in call.columns if name.startswith(COPIED)):  # by a tool or agent worker
                if (copies := given.pop(name)) and (accepted is None or name[1:] in accepted):
                    given[name[1:]] = [copy and pickle.loads(copy) for copy in copies]
            given = {name: value for name, value in given.items() if accepted is None or name in accepted}
            return self._functions[call.reward](**given | self._options[call.reward]), log
        except BaseException as error:
            return error, log


def _own_copies(column: str, values: list[Any]) -> list[Any]:
    """A row's value arrives as one object for the whole group, and for all of the rewards."""
    if column == "completion_ids":
        return list(map(list, values))
    return [converted(deepcopy(value), ImageFile.open) for value in values]  # as in TRL, an image is one of Pillow


def _ready(name: str, reward: Any) -> Any:
    try:
        reward.load()
    except InputError as error:
        raise InputError(f"reward {name}: {error}".replace("model.trust_remote", "options.trust_remote")) from None
    return reward


def _is_factory(name: str, function: Any, columns: Sequence[str], options: Mapping[str, object]) -> bool:
    """A class, or a function that takes nothing that rewards are given."""
    accepted = _accepted(name, function, columns, options)
    return inspect.isclass(function) or (
        accepted is not None and accepted.isdisjoint({*PROVIDED, *columns} - {*options})
    )


def _made(name: str, factory: Any, options: Mapping[str, object]) -> Any:
    try:
        reward = factory(**options)
    except Exception as error:
        raise InputError(f"reward {name}: making it from its options failed: {user_code.describe(error)}") from None
    if not callable(reward):
        raise InputError(f"reward {name} takes no `completions`, and it returned {reward!r:.80} and not a function")
    return reward


class _Log:
    def __init__(self, size: int) -> None:
        self.extras: list[dict[str, object]] = [{} for _ in range(size)]
        self.metrics: list[tuple[str, float]] = []

    def extra(self, column: str, values: Sequence[object]) -> None:
        for extras, value in zip(self.extras, values, strict=True):
            extras[str(column)] = json.loads(json.dumps(value, default=str))  # the user's classes stay here

    def metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value) if abs(float(value)) < 1e300 else math.inf))  # or a sum overflows


async def _finish(call: Call, result: Any, log: _Log, timeout: float) -> Outcome | Failure:
    if inspect.isawaitable(result):
        try:
            async with asyncio.timeout(timeout) as deadline:
                result = await result
        except BaseException as error:
            if deadline.expired():
                return Failure(f"no answer within {timeout:g} s")
            result = error
    if isinstance(result, BaseException):
        return Failure.of(result)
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
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    named = {parameter.name for parameter in parameters}
    if not takes_all and (unknown := options.keys() - named):
        own = ", ".join(sorted(named - {*PROVIDED, *columns})) or "none"
        raise InputError(
            f"reward {name} has the option {min(unknown)!r}, but takes no argument of that name. Its options: {own}"
        )
    for parameter in parameters:
        if parameter.kind == parameter.POSITIONAL_ONLY and parameter.default is parameter.empty:
            raise InputError(f"reward {name} takes {parameter.name!r} by position only, but rewards get keywords")
        required = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        if required and parameter.name not in (*PROVIDED, *columns, *options):
            raise InputError(
                f"reward {name} needs the argument {parameter.name!r}, but rewards are given "
                f"{', '.join([*PROVIDED, *columns])}. Map a column to it with data.columns: "
                f"{{{parameter.name}: NAME}}, rename the argument, or set it in the reward's options"
            )
    return None if takes_all else named
