"""The statistics of an evaluation."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import comb
from statistics import fmean

import numpy as np

from actors.rewards.builtin import FORMAT_ERROR
from actors.rollout.tasks import GroupReport
from common.config import Config
from common.store import Record
from verbatim.monitoring.metrics import KL, Metrics, summarise

RESAMPLES = 2000


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - comb(samples - passed, k) / comb(samples, k)


def interval(values: Sequence[float]) -> list[float] | None:
    """95% for the mean, by bootstrap. There is a value per prompt, as one prompt's samples are not independent."""
    if len(values) < 2:
        return None
    random, array = np.random.RandomState(0), np.array(values)
    means = [random.choice(array, len(array)).mean() for _ in range(RESAMPLES)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def pass_reward(config: Config) -> float:
    if config.eval.pass_reward is not None:
        return config.eval.pass_reward
    own = (1 if config.episode.max_reward is None else config.episode.max_reward) if config.environment else 0
    return own + sum(r.weight * (1 if r.maximum is None else r.maximum) for r in config.rewards if r.weight > 0)


def reward_figures(config: Config, reports: Sequence[GroupReport], first: Sequence[GroupReport] | None) -> Metrics:
    def mean(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    summary = summarise([replace(r, tag_counts={}) for r in reports], config.max_reward)
    if error := summary.get(f"{KL}_error"):
        summary[f"{KL}_interval"] = [summary[KL] - 1.96 * error, summary[KL] + 1.96 * error]
    if not config.reward_weights:
        return summary
    means = [mean(report.rewards) for report in reports]
    summary |= {"reward": mean(means), "reward_interval": interval([m for m in means if m is not None])}
    if first:
        pairs = zip(means, (mean(report.rewards) for report in first), strict=True)
        gains = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
        summary |= {"gain_over_first": mean(gains), "gain_over_first_interval": interval(gains)}
    size, least = config.eval.samples, pass_reward(config) - 1e-9
    passed = [sum(reward is not None and reward >= least for reward in report.rewards) for report in reports]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        summary[f"pass@{k}"] = fmean(pass_at(k, size, right) for right in passed)
    return summary


def format_figures(samples: Sequence[Record], tags: Sequence[str]) -> Metrics:
    """Tags are looked for in the text, so that a model which has no IDs for them can be compared."""
    said = [[s["completion"], *(m["content"] for m in s["earlier"] if m["role"] == "assistant")] for s in samples]
    summary: Metrics = {f"tags/{tag}/rate": fmean(tag in "\n".join(turns) for turns in said) for tag in tags}
    if verdicts := [sample["extras"][FORMAT_ERROR] for sample in samples if FORMAT_ERROR in sample["extras"]]:
        summary["well_formed"] = fmean(not verdict for verdict in verdicts)
        summary["format_errors"] = dict(Counter(map(str, filter(None, verdicts))).most_common())
    return summary
