"""What a run prints: a line per step, and in a terminal a live bar below them."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from actors.tasks import GroupReport
from verbatim.metrics import Metrics
from verbatim.text import printable

EXCERPT = 200
ERRORS_SHOWN = 3


class Display:
    def __init__(self, steps: int, done: int) -> None:
        self._steps = steps
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
        self._bar = Progress(
            *columns,
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        if self._console.is_terminal:
            self._bar.start()

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, text: str, style: str | None = None) -> None:
        encoding = self._console.encoding  # a model may write what the locale cannot
        self._console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)
        if not self._console.is_terminal:
            self.say(f"{activity} ...")

    def step(self, metrics: Metrics) -> None:
        gap = metrics["sampling/sampling_logp_difference/mean"]
        if gap is None:
            gap = metrics.get("sampling/probe_logp_difference/mean")
        self.say(
            f"step {metrics['step']:>{len(str(self._steps))}}/{self._steps}"
            f"  reward {_number(metrics['reward'], '.3f')}"
            f"  flat {metrics['frac_reward_zero_std']:4.0%}"
            f"  length {metrics['completions/mean_length']:5.1f}"
            f"  cut {metrics['completions/clipped_ratio']:4.0%}"
            f"  gap {_number(gap, '.0e')}"
            f"  {metrics['step_time']:.1f} s"
        )
        if metrics["skipped"]:
            self.warn(f"step {metrics['step']} was skipped: {metrics['skipped']}")
        self._bar.update(self._task, completed=metrics["step"], description="training")

    def reward_errors(self, reports: Sequence[GroupReport]) -> None:
        counts = Counter(error for report in reports for error in report.errors)
        for (name, cause), count in counts.most_common(ERRORS_SHOWN):
            self.warn(f"reward {name} left {count} completion(s) unscored: {cause}")
        if others := sum(count for _, count in counts.most_common()[ERRORS_SHOWN:]):
            self.warn(f"and {others} more reward error(s)")

    def evaluation(self, record: dict[str, Any]) -> None:
        reward = _number(record["eval_reward"], ".3f")
        self.say(f"held-out reward after step {record['step']}: {reward} on {record['rows']} prompts", "bold")
        self._examples(record["examples"])
        self._bar.update(self._task, description="training")

    def summary(self, evaluations: Sequence[dict[str, Any]], checkpoint: Path) -> None:
        if len(evaluations) > 1:
            first, last = evaluations[0], evaluations[-1]
            before, after = (_number(record["eval_reward"], ".3f") for record in (first, last))
            self.say(f"held-out reward: {before} after step {first['step']}, {after} after step {last['step']}", "bold")
        self.say(f"weights: {checkpoint}")

    def _examples(self, examples: Sequence[dict[str, Any]]) -> None:
        for example in examples:
            prompt = example["prompt"]
            question = prompt if isinstance(prompt, str) else prompt[-1].get("content", "")
            answer = example["completion"]
            self.say(f"  prompt  {'...' * (len(question) > EXCERPT)}{question[-EXCERPT:]}", "dim")
            self.say(f"  {_number(example['reward'], '<6.2f')}  {answer[:EXCERPT]}{'...' * (len(answer) > EXCERPT)}")


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
