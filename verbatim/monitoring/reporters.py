"""What a run measures and shows of each step, of each evaluation, and at its end."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from actors.rollout.tasks import GroupReport
from common.messages import GAP, LOW_TAG_PROBABILITY, PROBE_GAP, Gap, StepResult
from common.trajectory import to_table
from verbatim.monitoring import held_out
from verbatim.monitoring.console import number
from verbatim.monitoring.display import Display
from verbatim.monitoring.metrics import KL, Metrics, summarise
from verbatim.monitoring.signal_guard import SignalGuard
from verbatim.plan import RunPlan
from verbatim.runtime.demonstrations import Demonstrations
from verbatim.runtime.rollouts import Rollouts

ROWS_FOR_TAGS = 64


class SamplingReporter:
    """For GRPO and distillation."""

    def __init__(self, plan: RunPlan, rollouts: Rollouts, display: Display) -> None:
        self._config, self._store, self._rollouts, self._display = plan.config, plan.store, rollouts, display
        self._plan, self._basis = plan, held_out.basis(plan)
        self._guard, self._first = SignalGuard(plan, display), plan.store.saved_step + 1
        # What an evaluation is summed up by.
        self._figures = [
            name for name, has in ((KL, plan.config.teacher), ("reward", plan.config.reward_weights)) if has
        ]

    def summarise(self, reports: Sequence[GroupReport], result: StepResult, seconds: float) -> Metrics:
        self._display.reward_errors(reports)
        self._guard.note_errors(reports)
        sampled = sum(sum(report.lengths) for report in reports)
        times = {phase: max(report.seconds[phase] for report in reports) for phase in reports[0].seconds}
        return {
            **summarise(reports, self._config.max_reward),
            **result.metrics,
            "refilled_groups": len(reports) - self._config.train.groups_per_step,
            "skipped": result.skipped,
            "rollout_actors": len(self._rollouts.supervisor.serving),
            "sampled_tokens": sampled,
            "prefilled_tokens": sum(report.prefilled for report in reports),
            "sampled_tokens_per_second": sampled / seconds,
            **{f"time/{phase}": value for phase, value in (times | self._rollouts.seconds).items()},
        }

    def check_and_show(self, metrics: Metrics) -> None:
        """Probes the engines when due: a step measures the gap only on what it trains, and for all engines at once."""
        step, metrics["dead_signal"] = metrics["step"], int(self._guard.is_dead(metrics))
        # The step's own gap is that of its first minibatch, which may have been flat.
        is_unchecked = not metrics["trained_tokens"] or (
            self._config.train.minibatches > 1 and metrics[f"{GAP}/mean"] is None
        )
        is_due = step == self._first or step % self._config.guard.probe_every == 0 or is_unchecked
        if is_due and (gaps := self._rollouts.probe(step)):
            metrics |= Gap(*map(max, zip(*gaps, strict=True))).metrics(PROBE_GAP)
        self._display.grpo_step(metrics)

    def evaluate(self, step: int) -> Metrics:
        tasks = self._rollouts.prompts.for_evaluation(step, len(self._plan.held_out))
        reports = self._rollouts.evaluate(tasks)
        student, teacher = self._plan.tokenizer, self._plan.tokenizers.get("teacher")
        fingerprints = student.fingerprint, teacher.fingerprint if teacher else None
        tables = [to_table(report.group, *fingerprints) for report in reports if report.group]
        self._store.write_archive(step, pa.concat_tables(tables, promote_options="default"), is_held_out=True)
        summary = {f"eval_{name}": value for name, value in summarise(reports, self._config.max_reward).items()}
        examples = [
            {"prompt": task.example.prompt, "completion": a.text, "reward": report.rewards[0], "earlier": a.earlier}
            for task, report in zip(tasks[: self._config.eval.show], reports, strict=False)
            for a in report.answers[:1]
        ]
        record = {"rows": len(tasks), "basis": self._basis, **summary, "examples": examples}
        self._display.reward_errors(reports)
        self._display.held_out(self._figures, step, record, self._config.max_reward)
        start, *_ = held_out.comparable([*self._store.evaluations(), record])
        if warning := held_out.fall(start, record, self._config.reward_weights):
            self._display.warn(warning)
        return record

    def judge(self, metrics: Metrics) -> None:
        self._guard.after_step(metrics)

    def finish(self) -> None:
        self._guard.at_end()
        self._display.change(self._figures, self._store.evaluations())


@dataclass(frozen=True)
class SftReporter:
    plan: RunPlan
    demonstrations: Demonstrations
    display: Display

    def summarise(self, reports: Sequence[GroupReport], result: StepResult, seconds: float) -> Metrics:
        return result.metrics

    def check_and_show(self, metrics: Metrics) -> None:
        self.display.sft_step(metrics, self.plan.tokenizer.tags)

    def evaluate(self, step: int) -> Metrics:
        found = self.demonstrations.measure(self.plan.held_out).metrics(self.plan.tokenizer.tags)
        record: Metrics = {"rows": len(self.plan.held_out), "basis": held_out.basis(self.plan)}
        record |= {f"eval_{name}": value for name, value in found.items()}
        self.display.held_out(["loss"], step, record)
        return record

    def judge(self, metrics: Metrics) -> None:
        """Every step has tokens to learn from, and the learner refuses a gradient that is not finite."""

    def finish(self) -> None:
        """The loss can look healthy while no tag is ever written, as tags are few among the tokens."""
        evaluations, rows = self.plan.store.evaluations(), self.plan.train
        self.display.change(["loss"], evaluations)
        if not (tags := self.plan.tokenizer.tags):
            return
        if self.plan.held_out:
            where, found = "held-out", {tag: evaluations[-1][f"eval_tags/{tag}/probability"] for tag in tags}
        else:
            likelihood = self.demonstrations.measure(rows[:: max(1, len(rows) // ROWS_FOR_TAGS)])
            where, found = "training", {tag: likelihood.probability(tag) for tag in tags}
        cells = [[tag, "in no answer" if p is None else number(p)] for tag, p in found.items()]
        self.display.table([["tag", f"probability where it belongs, on {where} rows"], *cells])
        if low := [tag for tag, p in found.items() if p is not None and p < LOW_TAG_PROBABILITY]:
            self.display.warn(
                f"{', '.join(low)}: below {LOW_TAG_PROBABILITY}, so most samples will be malformed whatever the loss "
                "says, and GRPO may get no signal. Train for more steps, or raise train.tag_lr"
            )
        if all(p is None for p in found.values()):
            self.display.warn("no tag is in any of these answers. Check that the data spells them as model.tags does")
