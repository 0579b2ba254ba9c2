"""Stops a run whose rewards never differ within a group, and says why one that did learn has gone flat."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from actors.rollout.tasks import GroupReport
from actors.user_code import UserCode
from common.config import Config
from common.errors import RunError
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.run_folder import RunFolder

MAX_SKIPPED_IN_A_ROW = 5
SOLVED_SHARE = 0.9  # of completions at the declared maximum
KEPT = (
    "step",
    "skipped",
    "grad_norm",
    "reward",
    "distill/abs_advantage",
    "distill/frac_masked",
    "reward_variance_within_groups",
    "frac_reward_max",
    "completions/frac_identical_groups",
)


class SignalGuard:
    def __init__(self, config: Config, folder: RunFolder, rewards: Mapping[str, UserCode], console: Console) -> None:
        self._config, self._folder, self._rewards, self._console = config, folder, rewards, console
        self._history = list(map(_brief, folder.metrics()))
        self._errors: Counter[tuple[str, str]] = Counter()
        self._skipped = 0
        self._has_spoken = False  # about the present flat stretch

    def note_errors(self, reports: Sequence[GroupReport]) -> None:
        self._errors.update(error for report in reports for error in report.errors)
        self._errors = Counter(dict(self._errors.most_common(100)))

    def is_dead(self, metrics: Metrics) -> bool:
        """Whether this step, which it has not seen yet, ends a whole window with no signal on an unsolved task."""
        return bool(window := self._flat_window(metrics)) and not self._is_solved(window)

    def after_step(self, metrics: Metrics) -> None:
        window = self._flat_window(metrics)
        self._history.append(_brief(metrics))
        self._skipped = self._skipped + 1 if metrics["skipped"] else 0
        if len(self._history) >= MAX_SKIPPED_IN_A_ROW:
            self._require_teaching(self._history[-MAX_SKIPPED_IN_A_ROW:])
        if self._skipped == MAX_SKIPPED_IN_A_ROW:
            raise RunError(self._diagnosis(f"{self._skipped} steps in a row trained nothing: {metrics['skipped']}"))
        if _has_signal(metrics):
            self._has_spoken = False
        elif window:
            self._flat(window)

    def at_end(self) -> None:
        """A run can be over before the guard has had its steps."""
        self._require_teaching(self._history)
        if self._history and not any(map(_has_signal, self._history)):
            self._flat(self._history)

    def _require_teaching(self, steps: Sequence[Metrics]) -> None:
        """Rewards could otherwise hide that a run distils nothing."""
        if steps and all(step.get("distill/frac_masked") == 1 for step in steps):
            raise RunError(self._diagnosis(f"in {len(steps)} step(s) in a row, the teacher could score no token"))

    def _flat_window(self, metrics: Metrics) -> list[Metrics]:
        """The whole window that this step ends, if none of it has a signal."""
        size = self._config.guard.dead_signal_steps
        window = [*self._history[-size:], metrics][-size:]
        return window if len(window) == size and not any(map(_has_signal, window)) else []

    def _flat(self, window: Sequence[Metrics]) -> None:
        if self._has_spoken:
            return
        self._has_spoken = True
        start = f"no group's rewards have differed in {len(window)} step(s)"
        if self._history[-1].get("distill/abs_advantage") is not None:
            self._console.warn(f"the student has given each token the teacher's logprob for {len(window)} step(s)")
        elif self._is_solved(window):
            self._console.warn(f"{start}: the task is solved, at the reward's maximum of {self._config.max_reward:g}")
        elif any(map(_has_signal, self._history)) and not self._config.teacher:
            self._console.warn(f"{start}: {self._why_it_stopped(window)}")
        else:
            cause = self._history[-1]["skipped"] or "no group had two trainable completions with different rewards"
            message = self._diagnosis(f"the run learned nothing in {len(self._history)} step(s): {cause}")
            if self._config.guard.dead_signal == "stop":
                raise RunError(f"{message}\nTo go on regardless, set guard.dead_signal: warn")
            self._console.warn(message)

    def _is_solved(self, window: Sequence[Metrics]) -> bool:
        best = self._config.max_reward
        # The mean serves for steps from before the maximum was declared.
        return (
            best is not None
            and fmean(s.get("frac_reward_max", s["reward"] is not None and s["reward"] >= best) for s in window)
            >= SOLVED_SHARE
        )

    def _why_it_stopped(self, window: Sequence[Metrics]) -> str:
        rewards = [step["reward"] for step in self._history if step["reward"] is not None]
        size = min(len(window), len(rewards))
        now, peak = fmean(rewards[-size:]), max(fmean(rewards[i : i + size]) for i in range(len(rewards) - size + 1))
        remedy = "Start again from an earlier checkpoint, with a lower train.lr or some train.kl_coef"
        if now < peak - abs(peak) / 2:
            return f"the policy has collapsed: its reward fell from {peak:.3g} to {now:.3g}. {remedy}"
        undeclared = f". If {now:.3g} is the best reward there is, it is solved: declare that as the reward's `max`"
        undeclared *= self._config.max_reward is None
        if fmean(step["completions/frac_identical_groups"] for step in window) >= 0.5:
            return f"the policy has collapsed at {now:.3g}: a group's samples are all the same. {remedy}{undeclared}"
        return (
            f"the policy is stuck at {now:.3g}: its samples differ, but score the same. "
            f"Try a reward with partial credit, or a larger rollout.group_size{undeclared}"
        )

    def _diagnosis(self, headline: str) -> str:
        if self._config.teacher:
            return f"{headline}\n`verbatim inspect {self._folder.path}` shows what was sampled, and what was masked"
        from verbatim.monitoring.diagnosis import diagnose  # here, as it loads transformers

        steps = [metrics["step"] for metrics in self._history[-self._config.guard.dead_signal_steps :]]
        return "\n".join([headline, *diagnose(self._config, steps, self._rewards, self._errors)])


def _brief(step: Metrics) -> Metrics:
    return {name: step[name] for name in KEPT if name in step}


def _has_signal(step: Metrics) -> bool:
    taught = step.get("distill/abs_advantage")
    return bool(step.get("grad_norm") and (taught or step.get("reward_variance_within_groups")))
