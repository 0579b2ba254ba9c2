"""How far a run has come. It logs each step, and evaluates and saves when those are due."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from actors.rollout.tasks import GroupReport
from common.config import Config
from common.errors import LostError, VerbatimError
from common.messages import StepResult
from common.store import RunStore
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.monitoring.trackers import Sink
from verbatim.runtime import stopping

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
        self, config: Config, learner: "Learner", reporter: Reporter, console: Console, sinks: Sequence[Sink]
    ) -> None:
        self._config, self._learner, self._reporter, self._console = config, learner, reporter, console
        self._store, self._sinks = RunStore(config.run.dir), sinks
        self._logged = self._saved = self._store.saved_step
        self._tokens = max((record["num_tokens"] for record in self._store.metrics()), default=0)

    def remaining_steps(self) -> Iterator[int]:
        if self._store.lacks_evaluation(self._config.evaluates_after):
            self._publish({"step": self._logged} | self._evaluate(self._logged))
        for step in range(self._logged + 1, self._config.train.steps + 1):
            self._started = time.perf_counter()
            yield step
        self._reporter.finish()

    def record(self, step: int, reports: Sequence[GroupReport], result: StepResult) -> None:
        seconds = time.perf_counter() - self._started
        self._tokens += result.tokens + sum(report.tokens for report in reports)
        metrics = {"step": step} | self._reporter.summarise(reports, result, seconds)
        metrics |= {"step": step, "num_tokens": self._tokens, "step_time": seconds}  # whatever a reward has logged
        try:
            self._reporter.check_and_show(metrics)
            if self._config.evaluates_after(step):
                metrics |= self._evaluate(step)
        finally:  # a failed probe or evaluation must not cost the training that came before it
            self._store.record_step(metrics)
            self._logged = step
            self._publish(metrics)
        if step == self._config.train.steps or step % self._config.run.checkpoint_every == 0:
            self._save()
        self._reporter.judge(metrics)

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """However the run ends, its last logged step is saved, if the learner still has those weights."""
        try:
            yield
        except (VerbatimError, stopping.Stopped) as error:
            with suppress(LostError):
                if self._saved < self._logged and self._learner.can_save(self._logged):
                    self._save()
            if isinstance(error, stopping.Stopped):
                self._console.warn(f"stopped on request; the same command resumes after step {self._saved}")
            raise

    @stopping.deferred()
    def _save(self) -> None:
        self._learner.save()
        self._saved = self._logged
        self._store.prune(self._config.run.keep_checkpoints)

    def _evaluate(self, step: int) -> Metrics:
        self._console.doing("evaluating")
        self._store.record_evaluation(record := {"step": step} | self._reporter.evaluate(step))
        return {name: value for name, value in record.items() if name.startswith("eval_")}

    def _publish(self, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink(metrics)
