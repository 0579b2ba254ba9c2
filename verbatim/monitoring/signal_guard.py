"""Stops a run whose rewards never differ within a group, and says why one that did learn has gone flat."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from actors.rollout.tasks import GroupReport
from common.errors import RunError
from verbatim.inputs import Inputs
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics

MAX_SKIPPED_IN_A_ROW = 5
SOLVED_SHARE = 0.9  # of completions at the declared maximum


@dataclass(frozen=True)
class Signal:
    """What the guard keeps of a step."""

    step: int
    skipped: str | None
    reward: float | None
    teaches: bool
    is_untaught: bool  # the teacher could score no token
    has_teacher_scores: bool
    at_maximum: float | None  # the share of completions
    identical: float  # the share of groups

    @classmethod
    def of(cls, step: Metrics) -> Self:
        taught = step.get("distill/abs_advantage")
        return cls(
            step["step"],
            step["skipped"],
            step.get("reward"),
            teaches=bool(step.get("grad_norm") and (taught or step.get("reward_variance_within_groups"))),
            is_untaught=step.get("distill/frac_masked") == 1,
            has_teacher_scores=taught is not None,
            at_maximum=step.get("frac_reward_max"),
            identical=step.get("completions/frac_identical_groups") or 0,
        )


class SignalGuard:
    def __init__(self, inputs: Inputs, console: Console) -> None:
        self._inputs, self._console = inputs, console
        self._settings, self._best = inputs.config.guard, inputs.config.max_reward
        self._history = list(map(Signal.of, inputs.store.metrics()))
        self._errors: Counter[tuple[str, str]] = Counter()
        self._skipped = 0
        self._has_spoken = False  # about the present flat stretch

    def note_errors(self, reports: Sequence[GroupReport]) -> None:
        self._errors.update(error for report in reports for error in report.errors)
        self._errors = Counter(dict(self._errors.most_common(100)))

    def is_dead(self, metrics: Metrics) -> bool:
        """Whether this step, which it has not seen yet, ends a whole window with no signal on an unsolved task."""
        return bool(window := self._flat_window(Signal.of(metrics))) and not self._is_solved(window)

    def after_step(self, metrics: Metrics) -> None:
        window = self._flat_window(step := Signal.of(metrics))
        self._history.append(step)
        self._skipped = self._skipped + 1 if step.skipped else 0
        if len(self._history) >= MAX_SKIPPED_IN_A_ROW:
            self._require_teaching(self._history[-MAX_SKIPPED_IN_A_ROW:])
        if self._skipped == MAX_SKIPPED_IN_A_ROW:
            raise RunError(self._diagnosis(f"{self._skipped} steps in a row trained nothing: {step.skipped}"))
        if step.teaches:
            self._has_spoken = False
        elif window:
            self._flat(window)

    def at_end(self) -> None:
        """A run can be over before the guard has had its steps."""
        self._require_teaching(self._history)
        if self._history and not any(step.teaches for step in self._history):
            self._flat(self._history)

    def _require_teaching(self, steps: Sequence[Signal]) -> None:
        """Rewards could otherwise hide that a run distils nothing."""
        if steps and all(step.is_untaught for step in steps):
            raise RunError(self._diagnosis(f"in {len(steps)} step(s) in a row, the teacher could score no token"))

    def _flat_window(self, last: Signal) -> list[Signal]:
        """The whole window that this step ends, if none of it has a signal."""
        size = self._settings.dead_signal_steps
        window = [*self._history[-size:], last][-size:]
        return window if len(window) == size and not any(step.teaches for step in window) else []

    def _flat(self, window: Sequence[Signal]) -> None:
        if self._has_spoken:
            return
        self._has_spoken = True
        start = f"no group's rewards have differed in {len(window)} step(s)"
        if window[-1].has_teacher_scores:
            self._console.warn(f"the student has given each token the teacher's logprob for {len(window)} step(s)")
        elif self._is_solved(window):
            self._console.warn(f"{start}: the task is solved, at the reward's maximum of {self._best:g}")
        elif any(step.teaches for step in self._history) and self._inputs.kind != "distill":
            self._console.warn(f"{start}: {self._why_it_stopped(window)}")
        else:
            cause = window[-1].skipped or "no group had two trainable completions with different rewards"
            message = self._diagnosis(f"the run learned nothing in {len(self._history)} step(s): {cause}")
            if self._settings.dead_signal == "stop":
                raise RunError(f"{message}\nTo go on regardless, set guard.dead_signal: warn")
            self._console.warn(message)

    def _is_solved(self, window: Sequence[Signal]) -> bool:
        if self._best is None:
            return False
        # The mean reward serves for steps from before the maximum was declared.
        shares = (
            s.reward is not None and s.reward >= self._best if s.at_maximum is None else s.at_maximum for s in window
        )
        return fmean(shares) >= SOLVED_SHARE

    def _why_it_stopped(self, window: Sequence[Signal]) -> str:
        rewards = [step.reward for step in self._history if step.reward is not None]
        size = min(len(window), len(rewards))
        now, peak = fmean(rewards[-size:]), max(fmean(rewards[i : i + size]) for i in range(len(rewards) - size + 1))
        remedy = "Start again from an earlier checkpoint, with a lower train.lr or some train.kl_coef"
        if now < peak - abs(peak) / 2:
            return f"the policy has collapsed: its reward fell from {peak:.3g} to {now:.3g}. {remedy}"
        hint = f". If {now:.3g} is the best reward there is, it is solved: declare that as the reward's `max`"
        hint = hint if self._best is None else ""
        if fmean(step.identical for step in window) >= 0.5:
            return f"the policy has collapsed at {now:.3g}: a group's samples are all the same. {remedy}{hint}"
        return (
            f"the policy is stuck at {now:.3g}: its samples differ, but score the same. "
            f"Try a reward with partial credit, or a larger rollout.group_size{hint}"
        )

    def _diagnosis(self, headline: str) -> str:
        if self._inputs.kind == "distill":
            return (
                f"{headline}\n`verbatim inspect {self._inputs.store.path}` shows what was sampled, and what was masked"
            )
        from verbatim.monitoring.diagnosis import diagnose  # here, as it loads transformers

        steps = [step.step for step in self._history[-self._settings.dead_signal_steps :]]
        return "\n".join([headline, *diagnose(self._inputs, steps, self._errors)])
