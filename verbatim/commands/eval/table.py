"""Prints evaluations side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence

from actors.rollout.tasks import GroupReport
from common.config import Config
from common.data.examples import Example
from verbatim.commands.eval.figures import pass_reward
from verbatim.monitoring.console import Console, number
from verbatim.monitoring.metrics import KL, Metrics

REASONS_SHOWN = 6


def show(
    console: Console,
    config: Config,
    summaries: Sequence[Metrics],
    rows: Sequence[Example],
    found: Sequence[Mapping[int, GroupReport]],
) -> None:
    def spread(summary: Metrics, name: str, form: str) -> str:
        bounds = summary.get(f"{name}_interval")
        return number(summary.get(name), form) + (f" ({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")

    def line(label: str, name: str, form: str = ".1%") -> list[str]:
        return [label, *(spread(summary, name, form) for summary in summaries)]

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
        table += [line("reward (95%)", "reward", ".3f")]
        table += [line("gain over model 1", "gain_over_first", "+.3f")] if len(summaries) > 1 else []
        table += [line(f"  {name}", f"rewards/{name}/mean", ".3f") for name in weights if len(weights) > 1]
        table += [
            line(f"{name} (reward >= {pass_reward(config):g})", name) for name in names if name.startswith("pass@")
        ]
        table += [line("unscored", "frac_unscored")]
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
