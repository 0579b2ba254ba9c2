"""`verbatim eval`: rollouts without a learner, for each of several models on the same prompts and seeds."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import comb
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from actors.builtin_rewards import FORMAT_ERROR
from actors.tag_format import answer_tags, format_error
from actors.tasks import GroupReport
from common.config import Config, LoraConfig, ModelConfig
from common.data import PromptRow
from common.errors import InputError, RunError
from common.files import write_atomically
from common.run_layout import COMPARISONS, checkpoint_steps
from common.source import Source
from verbatim import cluster, startup
from verbatim.metrics import Metrics, logged_by_rewards, summarise
from verbatim.printer import Printer, number
from verbatim.prompts import Prompts

FORMAT = 1
RESAMPLES = 2000
REASONS_SHOWN = 6

Reports = dict[int, GroupReport]  # by the row's ID


@dataclass(frozen=True)
class EvalResult:
    dir: Path  # it holds summary.json, and each sample in rows.jsonl
    models: list[Metrics]  # as in summary.json


def compare(config: Config, config_folder: Path) -> EvalResult:
    config, printer = startup.with_absolute_folder(config), Printer()
    names = config.eval.models or [config.model.name, *[str(config.run.dir)] * bool(checkpoint_steps(config.run.dir))]
    models = [_served(config.model, name) for name in names]
    tags = list(dict.fromkeys([*startup.known_tags(models), *config.model.tags]))
    inputs = startup.read_inputs(config, config_folder, "eval", tags)
    folder = _new_folder(config.run.dir / COMPARISONS)

    found: list[Reports] = []
    fingerprints = []
    try:
        printer.doing("starting Ray")
        with cluster.connected() as is_our_own:
            for model in models:
                own = config.model_copy(update={"model": model})
                with startup.placed(own, "eval", not is_our_own, printer) as team:
                    prepared = startup.prepare(team, own, inputs, None, printer)
                    printer.doing(f"sampling {model.name}")
                    team.load_models(prepared.max_length, 0)
                    rows = prepared.held_out
                    reports = team.evaluate(Prompts(own, [], rows).for_evaluation(0, len(rows)))
                printer.reward_errors(reports)
                found.append({row.id: report for row, report in zip(rows, reports, strict=True)})
                fingerprints.append(prepared.tokenizer.fingerprint)
                # After each model, so that a later one's failure loses nothing.
                summaries = _store(folder, config, list(zip(models, fingerprints, strict=False)), found, inputs, tags)
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    _show(printer, config, summaries, inputs.held_out, found)
    printer.say(f"each sample: {folder / 'rows.jsonl'}")
    if all(summary["reward"] is None for summary in summaries):
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    return EvalResult(folder, summaries)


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


def _served(settings: ModelConfig, name: str) -> ModelConfig:
    """The model as it is: with its own adapter or none, and with no tags added."""
    revision = settings.revision if name == settings.name else None
    changes: dict[str, Any] = {"name": name, "revision": revision, "tags": [], "lora": LoraConfig.model_validate({})}
    source = Source.of(settings.model_copy(update=changes))
    return source.continued() if source.adapter else source.model.model_copy(update={"lora": None})


def _new_folder(parent: Path) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for index in count(1):
            try:
                (parent / f"{index:03d}").mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {parent}: {error.strerror}") from None
    return parent / f"{index:03d}"


def _store(
    folder: Path,
    config: Config,
    models: Sequence[tuple[ModelConfig, str]],
    found: Sequence[Reports],
    inputs: startup.Inputs,
    tags: list[str],
) -> list[Metrics]:
    rows = [
        row for row in inputs.held_out if all(row.id in reports for reports in found)
    ]  # one tokenizer may have skipped a row
    if not rows:
        raise InputError(f"{config.data.eval}: no prompt is short enough for all of the models")
    texts = [answer.text for reports in found for row in rows for answer in reports[row.id].answers]
    texts += [code.text() for code in inputs.rewards.values()]
    expected = answer_tags(tags, (json.dumps(row.prompt, ensure_ascii=False) for row in rows), texts)
    summaries: list[Metrics] = []
    lines = []
    for (model, fingerprint), reports in zip(models, found, strict=True):
        samples = [sample for row in rows for sample in _samples(row, reports[row.id], expected)]
        lines += [json.dumps({"model": model.name, **sample}, default=str) + "\n" for sample in samples]
        own, first = ([part[row.id] for row in rows] for part in (reports, found[0]))
        summary = _rewards(config, own, first if summaries else None) | _formats(samples, tags)
        summaries.append({"model": model.name, "fingerprint": fingerprint, "rows": len(rows), **summary})
    settings = config.model_dump(mode="json", include={"data", "rewards", "eval"})
    settings["eval"] |= {"max_tokens": config.eval_max_tokens, "pass_reward": _pass_reward(config)}
    record = {"format": FORMAT, "seed": config.run.seed, **settings, "models": summaries}
    write_atomically(folder / "rows.jsonl", "".join(lines).encode())
    write_atomically(folder / "summary.json", json.dumps(record, indent=2).encode())
    return summaries


def _samples(row: PromptRow, report: GroupReport, tags: Sequence[str]) -> list[dict[str, Any]]:
    samples = []
    for index, (answer, truncated) in enumerate(zip(report.answers, report.truncated, strict=True)):
        # A reward that judges the format knows best.
        verdict = {FORMAT_ERROR: format_error(answer.text, tags, truncated, {}, True)} if tags else {}
        samples.append(
            {
                "prompt_id": row.id,
                "sample": index,
                "prompt": row.prompt,
                "completion": answer.text,
                "completion_ids": answer.token_ids,
                "earlier": answer.earlier,
                "finish_reason": answer.finish_reason,
                "reward": report.rewards[index],
                "rewards": {name: values[index] for name, values in report.reward_values.items()},
                "extras": verdict | answer.extras,
            }
        )
    return samples


def _pass_reward(config: Config) -> float:
    if config.eval.pass_reward is not None:
        return config.eval.pass_reward
    own = (1 if config.episode.max_reward is None else config.episode.max_reward) if config.environment else 0
    return own + sum(r.weight * (1 if r.maximum is None else r.maximum) for r in config.rewards if r.weight > 0)


def _rewards(config: Config, reports: Sequence[GroupReport], first: Sequence[GroupReport] | None) -> Metrics:
    def mean(values: Sequence[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return fmean(known) if known else None

    means = [mean(report.rewards) for report in reports]
    summary = logged_by_rewards(reports) | summarise([replace(r, tag_counts={}) for r in reports], config.max_reward)
    summary |= {"reward": mean(means), "reward_interval": interval([m for m in means if m is not None])}
    if first:
        pairs = zip(means, (mean(report.rewards) for report in first), strict=True)
        gains = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
        summary |= {"gain_over_first": mean(gains), "gain_over_first_interval": interval(gains)}
    size, least = config.eval.samples, _pass_reward(config) - 1e-9
    passed = [sum(reward is not None and reward >= least for reward in report.rewards) for report in reports]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        summary[f"pass@{k}"] = fmean(pass_at(k, size, right) for right in passed)
    return summary


def _formats(samples: Sequence[dict[str, Any]], tags: Sequence[str]) -> Metrics:
    """Tags are looked for in the text, so that a model which has no IDs for them can be compared."""
    summary: Metrics = {f"tags/{tag}/rate": fmean(tag in sample["completion"] for sample in samples) for tag in tags}
    if verdicts := [sample["extras"][FORMAT_ERROR] for sample in samples if FORMAT_ERROR in sample["extras"]]:
        summary["well_formed"] = fmean(not verdict for verdict in verdicts)
        summary["format_errors"] = dict(Counter(map(str, filter(None, verdicts))).most_common())
    return summary


def _show(
    printer: Printer, config: Config, summaries: Sequence[Metrics], rows: Sequence[PromptRow], found: Sequence[Reports]
) -> None:
    def spread(summary: Metrics, name: str, form: str) -> str:
        bounds = summary.get(f"{name}_interval")
        return number(summary.get(name), form) + (f" ({bounds[0]:{form}} to {bounds[1]:{form}})" if bounds else "")

    def line(label: str, name: str, form: str = ".1%") -> list[str]:
        return [label, *(spread(summary, name, form) for summary in summaries)]

    for index, (summary, reports) in enumerate(zip(summaries, found, strict=True), 1):
        printer.say(f"model {index}: {summary['model']}", "bold")
        for row in [row for row in rows if row.id in reports][: config.eval.show]:
            printer.prompt(row.prompt)
            answer = reports[row.id].answers[0]
            printer.answer(answer.text, reports[row.id].rewards[0], answer.earlier)
    names, settings, weights = list(summaries[0]), config.eval, config.reward_weights
    table = [["", *(f"model {index + 1}" for index in range(len(summaries)))], line("reward (95%)", "reward", ".3f")]
    table += [line("gain over model 1", "gain_over_first", "+.3f")] * (len(summaries) > 1)
    table += [line(f"  {name}", f"rewards/{name}/mean", ".3f") for name in weights if len(weights) > 1]
    table += [line(f"{name} (reward >= {_pass_reward(config):g})", name) for name in names if name.startswith("pass@")]
    table += [line("unscored", "frac_unscored"), line("cut off", "completions/clipped_ratio")]
    table += [line("tokens", "completions/mean_length", ".1f")]
    if config.has_turns:
        table += [line("turns", "episodes/turns", ".1f"), line("failed tool calls", "tools/failure_frequency")]
    table += [line(f"has {name[5:-5]}", name) for name in names if name.startswith("tags/") and name.endswith("/rate")]
    table += [line("well formed", "well_formed")] * any("well_formed" in summary for summary in summaries)
    errors = [Counter[str](summary.get("format_errors")) for summary in summaries]
    for reason, _ in sum(errors, Counter[str]()).most_common(REASONS_SHOWN):
        table.append([f"  {reason[:60]}", *(str(counts[reason]) for counts in errors)])
    printer.say()
    printer.say(
        f"{summaries[0]['rows']} prompts, {settings.samples} sample(s) each, temperature {settings.temperature:g}"
    )
    printer.table(table)
    if settings.samples > 1 and not settings.temperature:
        printer.warn("at eval.temperature 0 a prompt's samples are all the same, so pass@k equals pass@1")
