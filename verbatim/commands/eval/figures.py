"""The statistics of an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import comb
from statistics import fmean

import numpy as np

from actors.rewards.builtin import FORMAT_ERROR
from actors.rollout.tasks import GroupReport
from common.config import AGENT, ENVIRONMENT, Config
from common.store import Record
from verbatim.monitoring.metrics import KL, Metrics, summarise

RESAMPLES = 2000

Values = Mapping[int, Sequence[float | None]]  # of each sample, by its row's ID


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


def pass_marks(config: Config) -> dict[str, dict[str, float]]:
    """What a sample needs in order to pass, by the name of the mean and then by task. A penalty has no such mark."""
    marks: dict[str, dict[str, float]] = defaultdict(dict)
    for name, task in config.all_tasks.items():
        known, total = {ENVIRONMENT: task.max_environment_reward}, 0.0
        known[AGENT] = task.max_environment_reward or (0 if task.rewards else None)  # it may return no number
        known |= {reward.name: reward.maximum for reward in task.rewards}
        for reward, weight in task.reward_weights.items():
            if weight >= 0:
                marks[f"rewards/{reward}/mean"][name] = most = 1 if (own := known[reward]) is None else own
                total += weight * most
        total = total if config.eval.pass_reward is None else config.eval.pass_reward
        marks["reward"][name] = marks[f"tasks/{name}/reward"][name] = total
    return marks


def shared_marks(config: Config) -> dict[str, float]:
    """Those that are the same for every task that has them."""
    return {name: min(own.values()) for name, own in pass_marks(config).items() if len(set(own.values())) == 1}


def beside(name: str, figure: str) -> str:
    """The name of another figure of the reward, or of the task, whose mean has this name."""
    return name[: name.rfind("/") + 1] + figure


def paired_figures(samples: Sequence[Record], first: Sequence[Record] | None) -> Metrics:
    """The total, each reward and each task: its mean, and its gain over the `first` samples of the same rows."""
    summary: Metrics = {}
    others = _values(first or [])
    for name, values in _values(samples).items():
        ours, theirs = _means(values), _means(others.get(name, {}))
        figures = {name: list(ours.values())}
        if first:
            figures[beside(name, "gain_over_first")] = [ours[row] - theirs[row] for row in ours if row in theirs]
        for figure, own in figures.items():
            summary |= {figure: fmean(own) if own else None, f"{figure}_interval": interval(own)}
    return summary


def _values(samples: Iterable[Record]) -> Mapping[str, Values]:
    """By the name of their mean."""
    found: dict[str, dict[int, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        own = {"reward": sample["reward"]} | {f"rewards/{name}/mean": v for name, v in sample["rewards"].items()}
        own |= {f"tasks/{sample['task']}/reward": sample["reward"]} if sample.get("task") else {}
        for name, value in own.items():
            found[name][sample["prompt_id"]].append(value)
    return found


def _means(values: Values) -> dict[int, float]:
    known = {row: [value for value in own if value is not None] for row, own in values.items()}
    return {row: fmean(own) for row, own in known.items() if own}


def reward_figures(
    config: Config, reports: Sequence[GroupReport], samples: Sequence[Record], first: Sequence[Record] | None
) -> Metrics:
    summary = summarise([replace(r, tag_counts={}) for r in reports], config.max_reward)
    if error := summary.get(f"{KL}_error"):
        summary[f"{KL}_interval"] = [summary[KL] - 1.96 * error, summary[KL] + 1.96 * error]
    if not config.reward_weights:
        return summary
    summary |= paired_figures(samples, first)
    size, marks, tasks = config.eval.samples, pass_marks(config), {s["prompt_id"]: s["task"] for s in samples}
    for name, values in _values(samples).items():
        rows = _means(values) if name.startswith("rewards/") else values  # a reward may abstain from some
        if least := {row: marks[name][tasks[row]] - 1e-9 for row in rows if tasks[row] in marks[name]}:
            passed = [sum(value is not None and value >= least[row] for value in values[row]) for row in least]
            for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
                summary[beside(name, f"pass@{k}")] = fmean(pass_at(k, size, right) for right in passed)
    return summary


def format_figures(samples: Sequence[Record], tags: Sequence[str]) -> Metrics:
    """Tags are looked for in the text, so that a model which has no IDs for them can be compared."""
    said = [[s["completion"], *(m["content"] for m in s["earlier"] if m["role"] == "assistant")] for s in samples]
    summary: Metrics = {f"tags/{tag}/rate": fmean(tag in "\n".join(turns) for turns in said) for tag in tags}
    if verdicts := [sample["extras"][FORMAT_ERROR] for sample in samples if FORMAT_ERROR in sample["extras"]]:
        summary["well_formed"] = fmean(not verdict for verdict in verdicts)
        summary["format_errors"] = dict(Counter(map(str, filter(None, verdicts))).most_common())
    return summary
