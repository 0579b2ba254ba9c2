"""The training loop. Stages differ in where a step's trajectories come from, and in what they report."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from common.config import Config
from common.errors import LostError, RunError
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.monitoring.trackers import Sink
from verbatim.run_folder import RunFolder
from verbatim.runtime import stopping
from verbatim.runtime.startup import Team


class Stage(Protocol):
    def begin(self) -> None: ...

    def gather(self, step: int) -> None:
        """Returns once the learner has the step's trajectories."""

    def train(self, step: int, tokens_before: int) -> Metrics: ...

    def evaluate(self, step: int) -> Metrics:
        """The record for eval.jsonl."""

    def judge(self, metrics: Metrics) -> None:
        """Sees each step once it is stored, and may end the run."""

    def finish(self) -> None: ...


def run(stage: Stage, config: Config, team: Team, folder: RunFolder, console: Console, sinks: Sequence[Sink]) -> None:
    done = saved = folder.step

    def publish(metrics: Metrics) -> None:
        for sink in sinks:
            sink(metrics)

    def evaluate(step: int) -> Metrics:
        record = {"step": step} | stage.evaluate(step)
        folder.record_evaluation(record)
        return {name: value for name, value in record.items() if name.startswith("eval_")}

    @stopping.deferred()
    def save() -> None:
        nonlocal saved
        if done > saved:
            team.save()
            saved = done
            folder.prune()

    def save_what_is_left() -> None:
        with suppress(LostError):
            if team.fleet.abandon():
                save()

    try:
        stage.begin()
        if folder.lacks_evaluation:
            publish({"step": done} | evaluate(done))
        tokens = max((record["num_tokens"] for record in folder.metrics()), default=0)

        for step in range(done + 1, config.train.steps + 1):
            try:
                stage.gather(step)
            except RunError:
                save_what_is_left()
                raise
            with stopping.deferred():  # from here until its record, the learner is ahead of the log
                metrics = stage.train(step, tokens)
            tokens = metrics["num_tokens"]
            try:
                if config.evaluates_after(step):
                    metrics |= evaluate(step)
            finally:  # a failed evaluation must not cost the training that came before it
                folder.record_step(metrics)
                done = step
                publish(metrics)
                if step == config.train.steps or step % config.run.checkpoint_every == 0:
                    save()
            stage.judge(metrics)
        stage.finish()
    except stopping.Stopped:
        save_what_is_left()
        console.warn(f"stopped on request; the same command resumes after step {saved}")
        raise
