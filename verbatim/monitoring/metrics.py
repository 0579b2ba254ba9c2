"""Turns the groups' reports into metrics, under TRL's names where TRL has the metric."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev, variance
from typing import Any

from actors.rollout.tasks import Distance, GroupReport
from common.tokenizer.drift import Drift

Metrics = dict[str, Any]
FLAT_STD = 1e-8
KL = "distill/reverse_kl_per_byte"
OF_REWARDS = "reward_variance_within_groups", "frac_reward_zero_std", "frac_unscored"


def summarise(reports: Sequence[GroupReport], max_reward: float | None) -> Metrics:
    """A figure that has nothing to be computed from is None."""
    rewards = [reward for report in reports for reward in report.rewards]
    variances = [_of(variance, report.rewards, least=2) for report in reports]
    lengths = [length for report in reports for length in report.lengths]
    truncated = [flag for report in reports for flag in report.truncated]
    terminated = [length for length, flag in zip(lengths, truncated, strict=True) if not flag]
    metrics = {
        "reward": _of(fmean, rewards),
        "reward_std": _of(stdev, rewards, least=2),
        "reward_variance_within_groups": _of(fmean, variances),
        "frac_reward_zero_std": fmean(value is not None and math.sqrt(value) <= FLAT_STD for value in variances),
        "frac_unscored": fmean(reward is None for reward in rewards),
        "completions/clipped_ratio": fmean(truncated),
        "completions/frac_identical_groups": fmean(report.distinct == 1 for report in reports),
    }
    metrics["completions/distinct_bigrams"] = _of(fmean, (s for report in reports for s in report.distinct_bigrams))
    if distances := [report.distance for report in reports if report.distance]:
        metrics |= _from_the_teacher(distances)
        if not reports[0].reward_values:
            metrics = {name: value for name, value in metrics.items() if name not in OF_REWARDS}
    if max_reward is not None:
        metrics["frac_reward_max"] = fmean(r is not None and r >= max_reward - FLAT_STD for r in rewards)
    drift = Drift.total(report.drift for report in reports)
    metrics["drift/completions"] = drift.changed_completions / drift.completions
    metrics["drift/tokens"] = drift.changed_tokens / drift.tokens
    if uses := [report.tool_use for report in reports if report.tool_use]:
        calls = sum(use.calls for use in uses)
        metrics |= {
            "episodes/turns": sum(use.turns for use in uses) / len(rewards),
            "episodes/rows": sum(use.rows for use in uses) / len(rewards),
            "episodes/frac_at_turn_limit": sum(use.at_turn_limit for use in uses) / len(rewards),
            "episodes/cut_replies": sum(use.cut_replies for use in uses),
            "tools/call_frequency": calls / len(rewards),
            "tools/failure_frequency": sum(len(use.errors) for use in uses) / calls if calls else None,
        }
    for tag in reports[0].tag_counts:
        metrics[f"tags/{tag}/rate"] = sum(report.tag_counts[tag] for report in reports) / len(rewards)
    functions: dict[str, Callable[..., Any]] = {"mean": fmean, "min": min, "max": max}
    for label, function in functions.items():
        metrics[f"completions/{label}_length"] = _of(function, lengths)
        metrics[f"completions/{label}_terminated_length"] = _of(function, terminated)
    for name in reports[0].reward_values:
        values = [value for report in reports for value in report.reward_values[name]]
        metrics[f"rewards/{name}/mean"] = _of(fmean, values)
        metrics[f"rewards/{name}/std"] = _of(stdev, values, least=2)
        within = (_of(variance, report.reward_values[name], least=2) for report in reports)
        metrics[f"rewards/{name}/variance_within_groups"] = _of(fmean, within)
        metrics[f"rewards/{name}/errors"] = sum(failed == name for report in reports for failed, _ in report.errors)
    return metrics


def _from_the_teacher(distances: Sequence[Distance]) -> Metrics:
    total, count = sum(distances, Distance()), len(distances)
    kl = total.nats / total.bytes if total.bytes else None
    error = None
    if kl is not None and count > 1:  # of a ratio, with each group as one draw
        error = math.sqrt(sum((d.nats - kl * d.bytes) ** 2 for d in distances) * count / (count - 1)) / total.bytes
    return {KL: kl, f"{KL}_error": error, "distill/frac_masked": total.masked / total.tokens}


def logged_by_rewards(reports: Sequence[GroupReport]) -> Metrics:
    logged = defaultdict(list)
    for name, value in (entry for report in reports for entry in report.logged):
        logged[name].append(value if math.isfinite(value) else None)
    return {name: _of(fmean, values) for name, values in logged.items()}


def _of(function: Callable[..., Any], values: Iterable[float | None], least: int = 1) -> float | None:
    known = [value for value in values if value is not None]
    return function(known) if len(known) >= least else None
