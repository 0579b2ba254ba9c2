"""How far a run has come. It logs each step, and evaluates, saves and stops when those are due or asked for."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from actors.rollout.tasks import GroupReport
from common.config import Config
from common.errors import VerbatimError
from common.messages import StepResult
from common.store import RunStore
from verbatim.best import Best
from verbatim.callbacks import Callbacks
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.monitoring.trackers import Sink
from verbatim.runtime import stopping
from verbatim.saving import Saver

if TYPE_CHECKING:
    from verbatim.runtime.learner import Learner


class Reporter(Protocol):
    """What differs between SFT and learning from samples: monitoring/reporters.py."""

    def summarise(self, reports: Sequence[GroupReport], result: StepResult, seconds: float) -> Metrics: ...
    def check_and_show(self, metrics: Metrics) -> None: ...
    def evaluate(self, step: int) -> Metrics: ...
    def judge(self, metrics: Metrics) -> None: ...
    def finish(self) -> None: ...


class Progress:
    def __init__(
        self,
        config: Config,
        learner: "Learner",
        reporter: Reporter,
        console: Console,
        sinks: Sequence[Sink],
        callbacks: Callbacks,
    ) -> None:
        self._config, self._learner, self._reporter, self._console = config, learner, reporter, console
        self._store, self._sinks, self._callbacks, self._best = RunStore(config.run.dir), sinks, callbacks, Best(config)
        self._saver = Saver(config.run, learner, self._best)
        self._unlogged: tuple[int, Sequence[GroupReport], StepResult] | None = None
        self._tokens = max((record["num_tokens"] for record in self._store.metrics()), default=0)

    def remaining_steps(self) -> Iterator[int]:
        done = self._store.saved_step
        if self._store.lacks_evaluation(self._is_evaluated_after):
            self._publish({"step": done} | self._evaluate(done))
        for step in range(done + 1, self._config.train.steps + 1):
            if reason := self._why_stop(step - 1):
                self._console.say(f"stopped after step {step - 1}, as {reason}")
                break
            self._started = time.perf_counter()
            yield step
        self._saver.wait()
        self._reporter.finish()

    def keep(self, step: int, reports: Sequence[GroupReport], result: StepResult) -> None:
        self._unlogged = step, reports, result

    def record(self) -> None:
        step = (metrics := self._summarise())["step"]
        try:
            self._reporter.check_and_show(metrics)
            if self._config.evaluates_after(step):
                metrics |= self._evaluate(step)
        finally:  # a failed probe or evaluation must not cost the training that came before it
            self._store.record_step(metrics)
            self._publish(metrics)
        if self._callbacks:  # which may look for an earlier step's checkpoint
            self._saver.wait()
        self._saver.check()
        control = self._callbacks.after_step(metrics)
        if control.should_evaluate and not self._config.has_held_out:
            self._console.warn("a callback asked for an evaluation, but data.eval names no file")
        elif (control.should_evaluate or self._is_evaluated_after(step)) and not self._config.evaluates_after(step):
            self._publish({"step": step} | self._evaluate(step))
        if step == self._config.train.steps or control.should_save or self._why_stop(step) or self._saver.is_due(step):
            self._saver.begin()
        self._reporter.judge(metrics)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """However the run ends, the learner saves the last step that it finished, if it still can."""
        try:
            yield
        except BaseException as error:
            if not stopping.is_urgent():
                try:
                    self._save_the_rest()
                except VerbatimError as failure:
                    self._console.warn(f"the steps after {self._saver.saved_step} could not be saved: {failure}")
            if isinstance(error, stopping.Stopped):
                with suppress(OSError):  # the terminal may be gone
                    self._console.warn(
                        f"stopped on request; the same command resumes after step {self._saver.saved_step}"
                    )
            raise

    def _why_stop(self, step: int) -> str | None:
        return "a callback asked" if step == self._callbacks.stops_after else self._best.why_stop(step)

    def _is_evaluated_after(self, step: int) -> bool:
        return self._config.evaluates_after(step) or (step == self._callbacks.stops_after and self._config.has_held_out)

    def _summarise(self) -> Metrics:
        assert self._unlogged
        (step, reports, result), self._unlogged = self._unlogged, None
        seconds = time.perf_counter() - self._started
        self._tokens += result.tokens + sum(report.tokens for report in reports)
        metrics = {"step": step} | self._reporter.summarise(reports, result, seconds)
        return metrics | {"step": step, "num_tokens": self._tokens, "step_time": seconds}  # whatever a reward logged

    def _save_the_rest(self) -> None:
        can_save = self._learner.can_save()
        with suppress(VerbatimError):  # a later checkpoint takes its place, or the run's own failure says why not
            self._saver.wait()
        if can_save:
            with suppress(Exception):  # the weights matter more than a line of the log
                if self._unlogged:
                    self._store.record_step(self._summarise())
            self._saver.begin()
            self._saver.wait()

    def _evaluate(self, step: int) -> Metrics:
        self._console.doing("evaluating")
        self._store.record_evaluation(record := {"step": step} | self._reporter.evaluate(step))
        self._best.require_measured()
        return {name: value for name, value in record.items() if name.startswith("eval_")}

    def _publish(self, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink(metrics)
