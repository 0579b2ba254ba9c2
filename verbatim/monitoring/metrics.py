"""Turns the groups' reports into metrics, under TRL's names where TRL has the metric."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from statistics import fmean, stdev, variance
from typing import Any

from actors.rollout.tasks import Distance, GroupReport, ToolUse
from common.groups import REWARD_ROUNDING, is_flat
from common.tokenizer.drift import Drift

Metrics = dict[str, Any]  # by their names in metrics.jsonl
KL = "distill/reverse_kl_per_byte"
OF_REWARDS = "reward_variance_within_groups", "frac_reward_zero_std", "frac_unscored"
OF_TASKS = re.compile(r"reward|frac_reward_zero_std|completions/(mean_length|clipped_ratio)|rewards/.*/mean")


def summarise(reports: Sequence[GroupReport], max_reward: float | None) -> Metrics:
    """A figure that has nothing to be computed from is None."""
    rewards = [reward for report in reports for reward in report.rewards]
    lengths = [length for report in reports for length in report.lengths]
    truncated = [flag for report in reports for flag in report.truncated]
    terminated = [length for length, flag in zip(lengths, truncated, strict=True) if not flag]
    groups = [report for report in reports if len(report.rewards) > 1]  # one sample cannot differ from itself
    metrics = {
        "reward": _of(fmean, rewards),
        "reward_std": _of(stdev, rewards, least=2),
        "reward_variance_within_groups": _of(fmean, (_of(variance, report.rewards, least=2) for report in reports)),
        "frac_reward_zero_std": fmean(bool(is_flat(report.rewards)) for report in reports),
        "frac_unscored": fmean(reward is None for reward in rewards),
        "completions/clipped_ratio": fmean(truncated),
        "completions/frac_identical_groups": _of(fmean, (group.distinct == 1 for group in groups)),
        "completions/distinct_bigrams": _of(fmean, (share for report in reports for share in report.distinct_bigrams)),
    }
    if distances := [report.distance for report in reports if report.distance]:
        metrics |= _from_the_teacher(distances)
        if not any(report.reward_values for report in reports):
            metrics = {name: value for name, value in metrics.items() if name not in OF_REWARDS}
    if max_reward is not None:
        metrics["frac_reward_max"] = fmean(r is not None and r >= max_reward - REWARD_ROUNDING for r in rewards)
    drift = sum((report.drift for report in reports), Drift())
    metrics["drift/completions"] = drift.changed_completions / drift.completions
    metrics["drift/tokens"] = drift.changed_tokens / drift.tokens
    if uses := [report for report in reports if report.tool_use]:
        use = sum((report.tool_use for report in reports if report.tool_use), ToolUse())
        episodes = sum(len(report.rewards) for report in uses)
        metrics |= {
            "episodes/turns": use.turns / episodes,
            "episodes/rows": use.sequences / episodes,
            "episodes/frac_at_turn_limit": use.at_turn_limit / episodes,
            "episodes/cut_replies": use.cut_replies,
            "tools/call_frequency": use.calls / episodes,
            "tools/failure_frequency": len(use.errors) / use.calls if use.calls else None,
        }
        if use.later_turns:
            metrics["episodes/frac_spliced"] = 1 - len(use.breaks) / use.later_turns
    for tag in reports[0].tag_counts:
        metrics[f"tags/{tag}/rate"] = sum(report.tag_counts[tag] for report in reports) / len(rewards)
    functions: dict[str, Callable[..., Any]] = {"mean": fmean, "min": min, "max": max}
    for label, function in functions.items():
        metrics[f"completions/{label}_length"] = _of(function, lengths)
        metrics[f"completions/{label}_terminated_length"] = _of(function, terminated)
    for name in dict.fromkeys(name for report in reports for name in report.reward_values):
        values = [value for report in reports for value in report.reward_values.get(name, ())]
        metrics[f"rewards/{name}/mean"] = _of(fmean, values)
        metrics[f"rewards/{name}/std"] = _of(stdev, values, least=2)
        within = (_of(variance, report.reward_values.get(name, ()), least=2) for report in reports)
        metrics[f"rewards/{name}/variance_within_groups"] = _of(fmean, within)
        metrics[f"rewards/{name}/errors"] = sum(failed == name for report in reports for failed, _ in report.errors)
    for task in sorted({report.task for report in reports} - {""}):
        own = summarise([replace(report, task="") for report in reports if report.task == task], None)
        metrics[f"tasks/{task}/share"] = fmean(report.task == task for report in reports)
        metrics |= {f"tasks/{task}/{name}": value for name, value in own.items() if OF_TASKS.fullmatch(name)}
    return metrics | {name: value for name, value in _logged(reports).items() if name not in metrics}


def _from_the_teacher(distances: Sequence[Distance]) -> Metrics:
    total, count = sum(distances, Distance()), len(distances)
    kl = total.nats / total.bytes if total.bytes else None
    error = None
    if kl is not None and count > 1:  # of a ratio, with each group as one draw
        error = math.sqrt(sum((d.nats - kl * d.bytes) ** 2 for d in distances) * count / (count - 1)) / total.bytes
    return {KL: kl, f"{KL}_error": error, "distill/frac_masked": total.masked / total.tokens}


def _logged(reports: Sequence[GroupReport]) -> Metrics:
    """By the rewards themselves."""
    logged = defaultdict(list)
    for name, value in (entry for report in reports for entry in report.logged):
        logged[name].append(value if math.isfinite(value) else None)
    return {name: _of(fmean, values) for name, values in logged.items()}


def _of(function: Callable[..., Any], values: Iterable[float | None], least: int = 1) -> float | None:
    known = [value for value in values if value is not None]
    return function(known) if len(known) >= least else None
