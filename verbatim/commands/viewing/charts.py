"""Lays a report's curves out in the coordinates of an SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from statistics import fmean

from common.messages import GAP
from verbatim.monitoring.console import reward_parts
from verbatim.monitoring.metrics import KL, Metrics

LEFT, RIGHT, TOP, BOTTOM = 52, 350, 8, 150
MOST_POINTS = 400
CURVES = {
    KL: "KL per byte",
    "reward_variance_within_groups": "Reward variance within groups",
    "frac_reward_zero_std": "Share of flat groups",
    f"{GAP}/mean": "Logprob gap, sampler to learner",
    "completions/mean_length": "Tokens in a completion",
    "completions/clipped_ratio": "Share cut off",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "drift/completions": "Share with drift, in a sample",
    "loss": "Loss",
}
PHASES = {"time/waiting": "rollouts", "time/learner": "learner", "time/weight_update": "weight update"}

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Mark:
    kind: str  # line, dots or area
    colour: int
    points: Points
    labels: list[str]


@dataclass(frozen=True)
class Chart:
    title: str
    marks: list[Mark]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    legend: Sequence[str] = ()


def curves(runs: Sequence[tuple[Sequence[Metrics], Sequence[Metrics]]]) -> list[Chart]:
    """Each run is its steps and its evaluations. The latter are dots."""
    charts = []
    parts = reward_parts(key for steps, found in runs for record in (*steps, *found) for key in record)
    rewards = {"reward": "Reward"} | {key: f"Reward: {label}" for key, label in parts.items()}
    for key, title in (rewards | CURVES).items():
        series = [("line", colour, part) for colour, (steps, _) in enumerate(runs) for part in _lines(steps, key)]
        if key in (*rewards, KL, "loss", "completions/clipped_ratio"):
            series += [("dots", colour, _points(found, f"eval_{key}")) for colour, (_, found) in enumerate(runs)]
        if series := [entry for entry in series if entry[2]]:
            charts.append(_chart(f"{title} (dots: held out)" if series[-1][0] == "dots" else title, series))
    return charts


def time_split(name: str, steps: Sequence[Metrics]) -> Chart | None:
    timed = [step for step in steps if _points([step], "time/learner")]
    if not timed:
        return None
    heights = [list(accumulate(step.get(key) or 0 for key in PHASES)) for step in timed]
    series = [
        ("area", index, _thinned([(step["step"], stack[index]) for step, stack in zip(timed, heights, strict=True)]))
        for index in reversed(range(len(PHASES)))
    ]
    return _chart(f"Seconds a step: {name}", series, list(PHASES.values()))


def _points(records: Sequence[Metrics], key: str) -> Points:
    known = (record for record in records if isinstance(record.get(key), int | float))
    return [(record["step"], record[key]) for record in known if math.isfinite(record[key])]


def _lines(records: Sequence[Metrics], key: str) -> list[Points]:
    """A line breaks at a step that has no value, unless it is drawn from means."""
    if len(points := _points(records, key)) > MOST_POINTS:
        return [_thinned(points)]
    stretches = groupby(enumerate(points), lambda entry: entry[1][0] - entry[0])
    return [[point for _, point in stretch] for _, stretch in stretches]


def _thinned(points: Points) -> Points:
    size = -(-len(points) // MOST_POINTS) or 1
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]


def _chart(title: str, series: Sequence[tuple[str, int, Points]], legend: Sequence[str] = ()) -> Chart:
    steps, values = zip(*(point for *_, points in series for point in points), strict=True)
    xs, ys = _ticks(0, max(*steps, 4)), _ticks(min(0, *values), max(0, *values))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    marks = []
    for kind, colour, points in series:
        placed = [(x(step), y(value)) for step, value in points]
        if kind == "area":
            placed = [(placed[0][0] - 1, y(0)), *placed, (placed[-1][0] + 1, y(0))]
        marks.append(Mark(kind, colour, placed, [f"step {step:g}: {value:.4g}" for step, value in points]))
    return Chart(title, marks, [(x(v), f"{v:g}") for v in xs], [(y(v), f"{v:.3g}") for v in ys], legend)


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    high = high if high - low > 1e-30 else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    size = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    return [index * size for index in range(math.floor(low / size), math.ceil(high / size - 1e-9) + 1)]
