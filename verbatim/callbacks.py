"""Calls the user's functions after each step, in this process. See docs/experiments.md."""

import inspect
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass

from common.errors import InputError, RunError
from common.urls import Location
from common.user_code import describe, keywords_of
from verbatim.monitoring.metrics import Metrics

KEYWORDS = "control", "step", "run_dir"


@dataclass(slots=True)  # so that a misspelt request is an error
class Control:
    """What the callbacks ask of the run after one step, under the names in transformers."""

    step: int
    run_dir: Location
    should_training_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False


class Callbacks:
    """It outlives a restart of the run's actors, which must not undo a stop."""

    def __init__(self, functions: Sequence[Callable[..., object]], run_dir: Location) -> None:
        self._functions, self._run_dir = [(function, _keywords_of(function)) for function in functions], run_dir
        self.stops_after: int | None = None

    def __len__(self) -> int:
        return len(self._functions)

    def after_step(self, metrics: Metrics) -> Control:
        step = metrics["step"]
        control = Control(step, self._run_dir)
        offered = {"control": control, "step": step, "run_dir": self._run_dir}
        for function, keywords in self._functions:
            try:
                function(deepcopy(metrics), **{name: offered[name] for name in keywords})
            except Exception as error:
                raise RunError(f"callback {_name_of(function)} failed after step {step}: {describe(error)}") from error
        if control.should_training_stop:
            self.stops_after = step
        return control


def _keywords_of(function: Callable[..., object]) -> list[str]:
    """Those that it takes. It raises if the function cannot be called with them."""
    if inspect.iscoroutinefunction(function):
        raise InputError(f"callback {_name_of(function)} is async, and nothing would await it; use a plain function")
    try:
        return keywords_of(function, KEYWORDS)
    except TypeError as error:
        raise InputError(
            f"callback {_name_of(function)}: {error}. It must take the metrics first, and then only any of the "
            f"keywords {', '.join(KEYWORDS)}"
        ) from None


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
