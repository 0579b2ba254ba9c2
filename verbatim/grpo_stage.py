"""Learning from samples as a stage of the training loop: GRPO, distillation, or both."""

import time
from dataclasses import dataclass
from functools import cached_property

from common.config import Config
from verbatim.monitoring.display import Display
from verbatim.monitoring.metrics import KL, Metrics, logged_by_rewards, summarise
from verbatim.monitoring.signal_guard import SignalGuard
from verbatim.plan import Prepared
from verbatim.prompts import Prompts
from verbatim.run_folder import RunFolder
from verbatim.runtime.startup import Team


@dataclass
class Grpo:
    config: Config
    prepared: Prepared
    team: Team
    folder: RunFolder
    display: Display
    guard: SignalGuard

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.config, self.prepared.train, self.prepared.held_out)

    @property
    def figures(self) -> list[str]:
        """What an evaluation is summed up by."""
        return [KL] * bool(self.config.teacher) + ["reward"] * bool(self.config.reward_weights)

    def begin(self) -> None:
        self.team.bring_engines_up(self.folder.step)
        self.probe(self.folder.step)

    def gather(self, step: int) -> None:
        self._started, train = time.perf_counter(), self.config.train
        self.team.keep_tokenizer()
        # The engines have version `step` - 1 by now, which is new enough for this many steps.
        steps = range(step, min(step + train.max_staleness, train.steps) + 1)
        self._reports = self.team.fleet.collect(steps, self.prompts.for_group)

    def train(self, step: int, tokens_before: int) -> Metrics:
        started, reports, collected = self._started, self._reports, time.perf_counter()
        result = self.team.train_step(step)
        if suspicion := result.suspicion:
            self.display.warn(f"{suspicion}. That is too few to tell, so the engines are probed before it is applied")
            result = self.team.settle_step(step, result, self.prompts.for_probe(step - 1))
        trained = time.perf_counter()
        self.team.fleet.update()
        ended = time.perf_counter()

        self.display.reward_errors(reports)
        self.guard.note_errors(reports)
        sampled = sum(sum(report.lengths) for report in reports)
        metrics = {
            "step": step,
            **summarise(reports, self.config.max_reward),
            **result.metrics,
            "refilled_groups": len(reports) - self.config.train.groups_per_step,
            "skipped": result.skipped,
            "num_tokens": tokens_before + sum(report.tokens for report in reports),
            "sampled_tokens": sampled,
            "sampled_tokens_per_second": sampled / (ended - started),
            "step_time": ended - started,
            "time/generation": max(report.generation_s for report in reports),
            "time/rewards": max(report.rewards_s for report in reports),
            "time/waiting": collected - started,
            "time/weight_update": ended - trained,
        }
        if self.config.teacher:
            metrics["time/teacher"] = max(report.teacher_s for report in reports)
        metrics |= {name: value for name, value in logged_by_rewards(reports).items() if name not in metrics}
        # The step itself measures the gap, but only on the groups that it trains and for all engines at once.
        if step == self.folder.step + 1 or step % self.config.guard.probe_every == 0 or not metrics["trained_tokens"]:
            metrics |= self.probe(step)
        metrics["dead_signal"] = int(self.guard.is_dead(metrics))
        self.display.grpo_step(metrics)
        return metrics

    def probe(self, step: int) -> Metrics:
        gaps = self.team.fleet.probe(self.prompts.for_probe(step))
        return {f"sampling/probe_logp_difference/{n}": max(gap[n] for gap in gaps) for n in ("mean", "max") if gaps}

    def evaluate(self, step: int) -> Metrics:
        self.display.doing("evaluating")
        tasks = self.prompts.for_evaluation(step, self.config.eval.show)
        reports = self.team.fleet.evaluate(tasks)
        summary = logged_by_rewards(reports) | summarise(reports, self.config.max_reward)
        examples = [
            {"prompt": task.row.prompt, "completion": report.answers[0].text, "reward": report.rewards[0]}
            | {"earlier": report.answers[0].earlier}
            for task, report in zip(tasks, reports, strict=True)
            if report.answers
        ]
        record = {"rows": len(tasks), **{f"eval_{k}": value for k, value in summary.items()}, "examples": examples}
        self.display.reward_errors(reports)
        self.display.held_out(self.figures, step, record, self.config.max_reward)
        return record

    def judge(self, metrics: Metrics) -> None:
        self.guard.after_step(metrics)

    def finish(self) -> None:
        self.guard.at_end()
        self.display.change(self.figures, self.folder.evaluations())
