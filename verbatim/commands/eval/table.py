"""Prints evaluations side by side."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from actors.rollout.tasks import GroupReport
from common.config import Config
from common.data.examples import Example
from verbatim.commands.eval.figures import beside, shared_marks
from verbatim.monitoring.console import Console, number, reward_parts
from verbatim.monitoring.metrics import KL, Metrics

REASONS_SHOWN = 6


def show(
    console: Console,
    config: Config,
    summaries: Sequence[Metrics],
    rows: Sequence[Example],
    found: Sequence[Mapping[int, GroupReport]],
) -> None:
    line = partial(_line, summaries)
    for index, (summary, reports) in enumerate(zip(summaries, found, strict=True), 1):
        console.say(f"model {index}: {summary['model']}", "bold")
        for row in [row for row in rows if row.id in reports][: config.eval.show]:
            console.prompt(row.prompt)
            answer = reports[row.id].answers[0]
            console.answer(answer.text, reports[row.id].rewards[0], answer.earlier)
    names, settings, weights = list(summaries[0]), config.eval, config.reward_weights
    table = [["", *(f"model {index + 1}" for index in range(len(summaries)))]]
    if config.teacher:
        table += [line("reverse KL per byte (95%)", KL, ".3f"), line("masked", "distill/frac_masked")]
        table += [line("distinct bigrams", "completions/distinct_bigrams")]
    if weights:
        table += [*reward_lines(summaries, shared_marks(config)), line("unscored", "frac_unscored")]
    table += [line("cut off", "completions/clipped_ratio"), line("tokens", "completions/mean_length", ".1f")]
    if config.has_turns:
        table += [line("turns", "episodes/turns", ".1f"), line("failed tool calls", "tools/failure_frequency")]
    table += [line(f"has {name[5:-5]}", name) for name in names if name.startswith("tags/") and name.endswith("/rate")]
    table += [line("well formed", "well_formed")] if any("well_formed" in summary for summary in summaries) else []
    errors = [Counter[str](summary.get("format_errors")) for summary in summaries]
    for reason, _ in sum(errors, Counter[str]()).most_common(REASONS_SHOWN):
        table.append([f"  {reason[:60]}", *(str(counts[reason]) for counts in errors)])
    console.say()
    console.say(
        f"{summaries[0]['rows']} prompts, {settings.samples} sample(s) each, temperature {settings.temperature:g}"
    )
    console.table(table)
    if settings.samples > 1 and not settings.temperature:
        console.warn("at eval.temperature 0 a prompt's samples are all the same, so pass@k equals pass@1")


def reward_lines(summaries: Sequence[Metrics], marks: Mapping[str, float]) -> Iterator[list[str]]:
    """For the total, and then for each reward and each task."""
    names = dict.fromkeys(name for summary in summaries for name in summary)
    for name, label in ({"reward": "reward"} | reward_parts(names)).items():
        yield _line(summaries, f"{label} (95%)", name, ".3f")
        if len(summaries) > 1:
            yield _line(summaries, "  gain over model 1", beside(name, "gain_over_first"), "+.3f")
        mark = f" ({label} >= {marks[name]:g})" if name in marks else ""
        for key in (key for key in names if key.startswith(beside(name, "pass@"))):
            yield _line(summaries, f"  {key.rpartition('/')[2]}{mark}", key)


def _line(summaries: Sequence[Metrics], label: str, name: str, form: str = ".1%") -> list[str]:
    def spread(summary: Metrics) -> str:
        bounds = summary.get(f"{name}_interval")
        return number(summary.get(name), form) + (f" ({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")

    return [label, *map(spread, summaries)]
