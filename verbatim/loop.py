"""The training loop. Stages differ in where a step's trajectories come from, and in what they report."""

from typing import Protocol

from common.config import Config
from verbatim.exporter import Exporter
from verbatim.metrics import Metrics
from verbatim.run_folder import RunFolder
from verbatim.team import Team


class Stage(Protocol):
    def begin(self) -> None: ...

    def train(self, step: int, tokens_before: int) -> Metrics: ...

    def evaluate(self, step: int) -> Metrics:
        """The record for eval.jsonl."""

    def judge(self, metrics: Metrics) -> None:
        """Sees each step once it is stored, and may end the run."""

    def finish(self) -> None: ...


def run(stage: Stage, config: Config, team: Team, folder: RunFolder, exporter: Exporter) -> None:
    def evaluate(step: int) -> Metrics:
        record = {"step": step} | stage.evaluate(step)
        folder.record_evaluation(record)
        metrics = {name: value for name, value in record.items() if name.startswith("eval_")}
        exporter.publish(metrics)
        return metrics

    stage.begin()
    if folder.lacks_evaluation:
        evaluate(folder.step)
    tokens = max((record["num_tokens"] for record in folder.metrics()), default=0)

    for step in range(folder.step + 1, config.train.steps + 1):
        metrics = stage.train(step, tokens)
        tokens = metrics["num_tokens"]
        try:
            if config.evaluates_after(step):
                metrics |= evaluate(step)
        finally:  # a failed evaluation must not cost the training that came before it
            folder.record_step(metrics)
            exporter.publish(metrics)
            if step == config.train.steps or step % config.run.checkpoint_every == 0:
                team.save()
        stage.judge(metrics)
    stage.finish()
