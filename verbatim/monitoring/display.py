"""What a run prints: a line per step, and in a terminal a live bar below them."""

from collections.abc import Iterable, Sequence

from rich import progress

from common.messages import GAP, PROBE_GAP
from verbatim.monitoring.console import Console, number, reward_parts
from verbatim.monitoring.held_out import comparable
from verbatim.monitoring.metrics import KL, Metrics

LABELS = {KL: "reverse KL per byte"}
OPTIONAL = {"episodes/turns": "turns {:.1f}", "staleness/mean": "lag {:.1f}", "refilled_groups": "refilled {}"}


class Display(Console):
    def __init__(self, steps: int, done: int) -> None:
        super().__init__()
        self._steps = steps
        columns = progress.SpinnerColumn(), progress.TextColumn("{task.description}"), progress.BarColumn()
        counts = progress.MofNCompleteColumn(), progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
        self._bar = progress.Progress(
            *columns, *counts, console=self._console, transient=True, refresh_per_second=4, speed_estimate_period=3600
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        if self._console.is_terminal:
            self._bar.start()

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def doing(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)
        if not self._console.is_terminal:
            super().doing(activity)

    def grpo_step(self, metrics: Metrics) -> None:
        gap = metrics.get(f"{PROBE_GAP}/mean") if metrics[f"{GAP}/mean"] is None else metrics[f"{GAP}/mean"]
        parts = []
        if KL in metrics:
            advantage = f"advantage {number(metrics.get('distill/advantage'))}"
            parts.append(advantage if metrics[KL] is None else f"KL {metrics[KL]:.3f}")
            parts.append(f"masked {metrics['distill/frac_masked']:4.0%}")
        if "frac_unscored" in metrics:
            parts.append(f"reward {number(metrics['reward'])}{_parts(metrics)}{_unscored(metrics['frac_unscored'])}")
            parts.append(f"flat {metrics['frac_reward_zero_std']:4.0%}")
        parts += [
            f"length {metrics['completions/mean_length']:5.1f}",
            f"cut {metrics['completions/clipped_ratio']:4.0%}",
        ]
        parts.append(f"gap {number(gap, '.0e')}")
        parts += [label.format(metrics[name]) for name, label in OPTIONAL.items() if metrics.get(name)]
        self._step(metrics, "  ".join(parts))
        if metrics["skipped"]:
            self.warn(f"step {metrics['step']} was skipped: {metrics['skipped']}")

    def sft_step(self, metrics: Metrics, tags: Iterable[str]) -> None:
        found = [(p, tag) for tag in tags if (p := metrics[f"tags/{tag}/probability"]) is not None]
        weakest = "  weakest tag {:.3f} {}".format(*min(found)) if found else ""
        self._step(metrics, f"loss {metrics['loss']:.3f}{weakest}")

    def held_out(self, names: Sequence[str], step: int, record: Metrics, best: float | None = None) -> None:
        for name in names:
            figure, rows = number(record[f"eval_{name}"]), f"on {record['rows']} rows"
            if name == "reward":
                figure += ("" if best is None else f" of {best:g}") + _parts(record, "eval_")
                rows += _unscored(record["eval_frac_unscored"])
            elif error := record.get(f"eval_{name}_error"):
                figure += f" (standard error {error:.3f})"
            self.say(f"held-out {LABELS.get(name, name)} after step {step}: {figure} {rows}", "bold")
        for example in record.get("examples", []):
            self.prompt(example["prompt"])
            self.answer(example["completion"], example["reward"], example["earlier"])
        self._bar.update(self._task, description="training")

    def change(self, names: Sequence[str], evaluations: Sequence[Metrics]) -> None:
        alike = comparable(evaluations)
        parts = reward_parts(name for record in alike for name in record)
        labels = LABELS | parts
        for name in [*names, *parts] if len(alike) > 1 else ():
            first, last = (f"{number(e.get(f'eval_{name}'))} after step {e['step']}" for e in (alike[0], alike[-1]))
            self.say(f"held-out {labels.get(name, name)}: {first}, {last}", "bold")
        if others := [str(record["step"]) for record in evaluations if record not in alike]:
            self.say(f"not compared, as its rows or settings differ: the evaluation after step {', '.join(others)}")

    def _step(self, metrics: Metrics, figures: str) -> None:
        step = metrics["step"]
        self.say(f"step {step:>{len(str(self._steps))}}/{self._steps}  {figures}  {metrics['step_time']:.1f} s")
        self._bar.update(self._task, completed=step, description="training")


def _parts(metrics: Metrics, prefix: str = "") -> str:
    parts = [f"{label} {number(metrics.get(prefix + name))}" for name, label in reward_parts(metrics).items()]
    return f" ({', '.join(parts)})" if parts else ""


def _unscored(share: float) -> str:
    return f" ({share:.0%} unscored)" if share else ""
