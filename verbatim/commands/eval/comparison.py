"""`verbatim eval`: rollouts without a learner, for each of several models on the same prompts and seeds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from actors.rewards.builtin import FORMAT_ERROR
from actors.rewards.tag_format import answer_tags, format_error
from actors.rollout.tasks import GroupReport
from common.config import Config, ModelConfig
from common.data.examples import Example
from common.errors import InputError, RunError
from common.files import write_atomically
from common.model.source import Source
from common.run_layout import COMPARISONS, checkpoint_steps
from verbatim import plan as startup
from verbatim.commands.eval.figures import format_figures, pass_reward, reward_figures
from verbatim.commands.eval.table import show
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.prompts import Prompts
from verbatim.runtime import cluster

FORMAT = 1

Reports = dict[int, GroupReport]  # by the row's ID


@dataclass(frozen=True)
class EvalResult:
    dir: Path  # it holds summary.json, and each sample in rows.jsonl
    models: list[Metrics]  # as in summary.json


def compare(config: Config, config_folder: Path) -> EvalResult:
    config, console = startup.with_absolute_folder(config), Console()
    names = config.eval.models or [config.model.name, *[str(config.run.dir)] * bool(checkpoint_steps(config.run.dir))]
    models = [_served(config.model, name) for name in names]
    tags = list(dict.fromkeys([*startup.known_tags(models), *config.model.tags]))
    inputs = startup.read_inputs(config, config_folder, "eval", tags)
    folder = _new_folder(config.run.dir / COMPARISONS)

    found: list[Reports] = []
    fingerprints = []
    try:
        console.doing("starting Ray")
        with cluster.connected() as is_our_own:
            for model in models:
                own = config.model_copy(update={"model": model})
                with startup.placed(own, "eval", not is_our_own, console) as team:
                    prepared = startup.prepare(team, own, inputs, {}, console)
                    console.doing(f"sampling {model.name}")
                    team.load_models(prepared.longest, 0)
                    rows = prepared.held_out
                    reports = team.fleet.evaluate(Prompts(own, [], rows).for_evaluation(0, len(rows)))
                console.reward_errors(reports)
                found.append({row.id: report for row, report in zip(rows, reports, strict=True)})
                fingerprints.append(prepared.tokenizer.fingerprint)
                # After each model, so that a later one's failure loses nothing.
                summaries = _store(folder, config, list(zip(models, fingerprints, strict=False)), found, inputs, tags)
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
    show(console, config, summaries, inputs.held_out, found)
    console.say(f"each sample: {folder / 'rows.jsonl'}")
    if config.reward_weights and all(summary["reward"] is None for summary in summaries):
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    return EvalResult(folder, summaries)


def _served(settings: ModelConfig, name: str) -> ModelConfig:
    revision = settings.revision if name == settings.name else None
    return Source.of(settings.model_copy(update={"name": name, "revision": revision})).served()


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
    # One tokenizer may have skipped a row that another took.
    rows = [row for row in inputs.held_out if all(row.id in reports for reports in found)]
    if not rows:
        raise InputError(f"{config.data.eval}: no prompt is short enough for all of the models")
    texts = [answer.text for reports in found for row in rows for answer in reports[row.id].answers]
    texts += [code.text() for code in inputs.rewards.values()]
    expected = answer_tags(tags, (json.dumps(row.prompt, ensure_ascii=False) for row in rows), texts)
    if config.has_turns:  # only a reward can know which turn should have which tag
        expected = []
    summaries: list[Metrics] = []
    lines = []
    for (model, fingerprint), reports in zip(models, found, strict=True):
        samples = [sample for row in rows for sample in _samples(row, reports[row.id], expected)]
        lines += [json.dumps({"model": model.name, **sample}, default=str) + "\n" for sample in samples]
        own, first = ([part[row.id] for row in rows] for part in (reports, found[0]))
        summary = reward_figures(config, own, first if summaries else None) | format_figures(samples, tags)
        summaries.append({"model": model.name, "fingerprint": fingerprint, "rows": len(rows), **summary})
    settings = config.model_dump(
        mode="json", include={"data", "rewards", "tools", "environment", "episode", "eval", "teacher"}
    )
    settings["eval"] |= {"max_tokens": config.eval_max_tokens, "pass_reward": pass_reward(config)}
    record = {"format": FORMAT, "seed": config.run.seed, **settings, "models": summaries}
    write_atomically(folder / "rows.jsonl", "".join(lines).encode())
    write_atomically(folder / "summary.json", json.dumps(record, indent=2).encode())
    return summaries


def _samples(row: Example, report: GroupReport, tags: Sequence[str]) -> list[dict[str, Any]]:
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
