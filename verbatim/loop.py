"""The training loop."""

import time
from dataclasses import dataclass

from common.config import Config
from common.errors import RunError
from verbatim.display import Display
from verbatim.exporter import Exporter
from verbatim.metrics import Metrics, logged_by_rewards, summarise
from verbatim.prompts import Prompts
from verbatim.run_folder import RunFolder
from verbatim.team import Team

MAX_SKIPPED_IN_A_ROW = 5


@dataclass(frozen=True)
class Loop:
    config: Config
    prompts: Prompts
    team: Team
    folder: RunFolder
    display: Display
    exporter: Exporter

    def run(self) -> None:
        config, done = self.config, self.folder.step
        if done:
            self.team.update_engines()
        self.probe(done)
        if self.folder.lacks_evaluation:
            self.evaluate(done)
        tokens = max((record["num_tokens"] for record in self.folder.metrics()), default=0)
        skipped = 0

        for step in range(done + 1, config.train.steps + 1):
            metrics = self.train(step, tokens)
            tokens = metrics["num_tokens"]
            # The step itself measures the gap, but only on the groups that it trains and for all engines at once.
            if step == done + 1 or step % config.guard.probe_every == 0 or not metrics["trained_tokens"]:
                metrics |= self.probe(step)
            self.display.step(metrics)
            try:
                if config.evaluates_after(step):
                    metrics |= self.evaluate(step)
            finally:  # a failed evaluation must not cost the training that came before it
                self.folder.record_step(metrics)
                self.exporter.publish(metrics)
                if step == config.train.steps or step % config.run.checkpoint_every == 0:
                    self.team.save()

            skipped = skipped + 1 if metrics["skipped"] else 0
            if skipped == MAX_SKIPPED_IN_A_ROW:
                raise RunError(f"{skipped} steps in a row trained nothing: {metrics['skipped']}")

    def train(self, step: int, tokens_before: int) -> Metrics:
        started = time.perf_counter()
        reports, result = self.team.train_step(self.prompts.for_step(step))
        trained = time.perf_counter()
        self.team.update_engines()
        ended = time.perf_counter()

        self.display.reward_errors(reports)
        sampled = sum(sum(report.lengths) for report in reports)
        metrics = {
            "step": step,
            **summarise(reports),
            **result.metrics,
            "skipped": result.skipped,
            "num_tokens": tokens_before + sampled + sum(r.prompt_length * len(r.lengths) for r in reports),
            "sampled_tokens": sampled,
            "sampled_tokens_per_second": sampled / (ended - started),
            "step_time": ended - started,
            "time/generation": max(report.generation_s for report in reports),
            "time/weight_update": ended - trained,
        }
        return metrics | {name: value for name, value in logged_by_rewards(reports).items() if name not in metrics}

    def probe(self, step: int) -> Metrics:
        gaps = self.team.probe(self.prompts.for_probe(step))
        return {f"sampling/probe_logp_difference/{name}": max(gap[name] for gap in gaps) for name in ("mean", "max")}

    def evaluate(self, step: int) -> Metrics:
        if not (tasks := self.prompts.for_evaluation(step)):
            return {}
        self.display.doing("evaluating")
        # In slices, so that the deadline is a slice's and not that of a file of any size.
        size = max(1, 4 * self.config.rollout.max_sequences // self.config.eval.samples) * self.config.rollout.actors
        reports = [r for start in range(0, len(tasks), size) for r in self.team.evaluate(tasks[start : start + size])]
        summary = logged_by_rewards(reports) | summarise(reports)
        metrics = {f"eval_{name}": value for name, value in summary.items()}
        examples = [
            {"prompt": task.row.prompt, "completion": report.example, "reward": report.rewards[0]}
            for task, report in zip(tasks, reports, strict=True)
            if task.wants_example
        ]
        record = {"step": step, "rows": len(tasks), **metrics, "examples": examples}
        self.folder.record_evaluation(record)
        self.exporter.publish(metrics)
        self.display.reward_errors(reports)
        self.display.evaluation(record)
        return metrics
