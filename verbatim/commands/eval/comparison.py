"""Samples each model on the same prompts and seeds, and stores the results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from actors.rewards.builtin import FORMAT_ERROR
from actors.rewards.tag_format import answer_tags, format_error
from actors.rollout.tasks import GroupReport
from common.config import Config
from common.data.examples import Example
from common.errors import InputError, RunError
from common.files import write_atomically
from common.model.source import Source
from common.store import Record, RunStore, json_lines
from common.urls import Location
from verbatim.commands.eval.figures import format_figures, reward_figures, shared_marks
from verbatim.commands.eval.table import show
from verbatim.inputs import Inputs, read_inputs, stored_commits
from verbatim.monitoring import held_out
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics
from verbatim.runtime import cluster

FORMAT = 1

Reports = dict[int, GroupReport]  # by the row's ID


@dataclass(frozen=True)
class EvalResult:
    dir: Location  # it holds summary.json, and each sample in rows.jsonl
    models: list[Metrics]  # as in summary.json


def compare(config: Config, config_folder: Path) -> EvalResult:
    trained = [str(config.run.dir.resolve())] if RunStore(config.run.dir).saved_step else []
    sources = [_served(config, name) for name in config.eval.models or [config.model.name, *trained]]
    inputs, console = read_inputs(config, config_folder, "eval", sources), Console()
    found: list[Reports] = []
    models: list[Metrics] = []
    console.doing("starting Ray")
    with inputs.store.new_comparison() as folder, cluster.connected() as is_our_own:
        from verbatim.plan import resolve  # these need Ray, which a mistake in the files should not wait for
        from verbatim.runtime.startup import load_models, supervised

        for source in sources:
            student = source.taking_images() if any(row.images for row in inputs.held_out) else source
            own = replace(inputs, models=inputs.models | {"student": student})
            with supervised(own, not is_our_own, console) as supervisor:
                plan = resolve(own, supervisor)
                rollouts = load_models(plan, supervisor).rollouts
                console.doing(f"sampling {source.model.name}")
                reports = rollouts.evaluate(rollouts.prompts.for_evaluation(0, len(plan.held_out)))
            console.reward_errors(reports)
            found.append({row.id: report for row, report in zip(plan.held_out, reports, strict=True)})
            fingerprint, basis = plan.tokenizer.fingerprint, held_out.basis(plan)
            models.append({"model": source.model.name, "fingerprint": fingerprint, "basis": basis})
            summaries = _store(folder, inputs, models, found)  # after each, so that a later failure loses nothing
    show(console, config, summaries, inputs.held_out, found)
    console.say(f"each sample: {folder / 'rows.jsonl'}")
    if config.expects_rewards and all(summary["reward"] is None for summary in summaries):
        raise RunError("no sample got a reward: the rewards failed, or returned None")
    return EvalResult(folder, summaries)


def _served(config: Config, name: str) -> Source:
    model = config.model
    if name != model.name:  # an adapter knows its own quantisation, and a merged model must not be rounded again
        model = model.model_copy(update={"name": name, "revision": None, "quantization": None})
    return Source.of(model, stored_commits(config)).served()


def _store(folder: Location, inputs: Inputs, models: Sequence[Metrics], found: Sequence[Reports]) -> list[Metrics]:
    config, tags = inputs.config, inputs.tags
    # One tokenizer may have skipped a row that another took.
    rows = [row for row in inputs.held_out if all(row.id in reports for reports in found)]
    if not rows:
        raise InputError("data.eval: no prompt is short enough for all of the models")
    texts = [answer.text for reports in found for row in rows for answer in reports[row.id].answers]
    texts += [str(code.options) for task in inputs.tasks.values() for code in task.rewards.values()]
    expected = answer_tags(tags, (json.dumps(row.prompt, ensure_ascii=False, default=str) for row in rows), texts)
    if config.has_turns:  # only a reward can know which turn should have which tag
        expected = []
    summaries: list[Metrics] = []
    lines: list[Record] = []
    for model, reports in zip(models, found, strict=True):
        samples = [sample for row in rows for sample in _samples(row, reports[row.id], expected)]
        own, first = [reports[row.id] for row in rows], lines[: len(samples)]
        lines += [{"model": model["model"], **sample} for sample in samples]
        summary = reward_figures(config, own, samples, first) | format_figures(samples, tags)
        summaries.append({**model, "rows": len(rows), **summary})
    settings = config.model_dump(
        mode="json", include={"data", "tasks", "rewards", "tools", "environment", "agent", "episode", "eval", "teacher"}
    )
    settings["eval"] |= {"max_tokens": config.eval_max_tokens, "pass_reward": shared_marks(config).get("reward")}
    record = {"format": FORMAT, "seed": config.run.seed, **settings, "models": summaries}
    write_atomically(folder / "rows.jsonl", json_lines(lines))
    write_atomically(folder / "summary.json", json.dumps(record, indent=2).encode())
    return summaries


def _samples(row: Example, report: GroupReport, tags: Sequence[str]) -> list[Record]:
    samples = []
    for index, (answer, truncated) in enumerate(zip(report.answers, report.truncated, strict=True)):
        # A reward that judges the format knows best.
        verdict = {FORMAT_ERROR: format_error(answer.text, tags, truncated, {}, True)} if tags else {}
        samples.append(
            {
                "prompt_id": row.id,
                "sample": index,
                "task": row.task,
                "prompt": row.prompt,
                "answer": row.answer,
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
