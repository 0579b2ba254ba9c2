"""`verbatim compare`: the paired figures of `verbatim eval`, from samples that are already stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from common.errors import InputError
from common.store import Record
from common.urls import Location, location
from verbatim.commands.eval.figures import paired_figures
from verbatim.commands.eval.table import reward_lines
from verbatim.commands.viewing.archive import Archive, rewards_of
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import Metrics


@dataclass(frozen=True)
class Evaluation:
    name: str
    samples: list[Record]  # as in rows.jsonl
    basis: str | None
    settings: Record

    @property
    def scoring(self) -> list[tuple[object, ...]]:
        sections = self.settings, *self.settings.get("tasks", {}).values()
        return [(r["name"], r["weight"], r["options"]) for section in sections for r in section.get("rewards", [])]


def compare(names: Sequence[str]) -> list[Metrics]:
    if len(names) < 2:
        raise InputError("name at least two evaluations, such as runs/a@0 runs/a@60")
    first, *others = evaluations = list(map(_read, names))
    for other in others:
        _require_same_rows(first, other)
    console, rows, summaries = Console(), len({sample["prompt_id"] for sample in first.samples}), list[Metrics]()
    for number, own in enumerate(evaluations, 1):
        console.say(f"model {number}: {own.name}, {len(own.samples)} samples of {rows} prompts", "bold")
        if own.basis and first.basis and own.basis != first.basis:
            console.warn("it differs from model 1 in how it was sampled, or in a column of its rows")
        if own.scoring != first.scoring:
            console.warn("it differs from model 1 in its rewards, their weights or their options")
        if unscored := sum(sample["reward"] is None for sample in own.samples):
            console.warn(f"{unscored} of its samples are unscored, and are left out of its means")
        figures = paired_figures(own.samples, first.samples if summaries else None)
        summaries.append({"model": own.name, "rows": rows, **figures})
    console.table([["", *(f"model {index + 1}" for index in range(len(names)))], *reward_lines(summaries, {})])
    return summaries


def _read(name: str) -> Evaluation:
    place, _, number = name.rpartition("@")
    if not (place and number.isdecimal()) or location(name).is_dir():
        place, number = name, ""
    folder = location(place)
    found = (_of_eval if (folder / "summary.json").exists() else _of_run)(folder, int(number) if number else None)
    if all(sample["reward"] is None for sample in found.samples):
        raise InputError(f"{found.name} has no sample with a reward, so there is nothing to compare")
    return found


def _of_run(run: Location, step: int | None) -> Evaluation:
    archive = Archive(run, is_held_out=True)
    step = archive.chosen(step)[-1]
    facts = (table.drop_columns(["token_ids", "loss_mask", "logprobs"]).to_pylist() for table in archive.groups(step))
    samples = [
        row | {"prompt": json.loads(row["messages"])["prompt"], "rewards": rewards_of(row)}
        for rows in facts
        for row in rows
        if not row["row_index"]
    ]
    bases = {record["step"]: record.get("basis") for record in archive.store.evaluations()}
    return Evaluation(f"{run}@{step}", samples, bases.get(step), archive.store.settings())


def _of_eval(folder: Location, number: int | None) -> Evaluation:
    try:
        settings = json.loads((folder / "summary.json").read_bytes())
        models, lines = settings["models"], (folder / "rows.jsonl").read_bytes().splitlines()
        if not 1 <= (number := len(models) if number is None else number) <= len(models):
            raise InputError(f"{folder} has no model {number}; it has 1 to {len(models)}")
        model = models[number - 1]
        size = model["rows"] * settings["eval"]["samples"]  # by place, as one model may have been named twice
        if len(lines) != size * len(models):
            raise ValueError("rows.jsonl does not have the samples that summary.json counts")
        samples = list(map(json.loads, lines[(number - 1) * size : number * size]))
        return Evaluation(f"{folder}@{number} ({model['model']})", samples, model.get("basis"), settings)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} cannot be read as a folder of `verbatim eval`: {error}") from None


def _require_same_rows(first: Evaluation, other: Evaluation) -> None:
    """By their prompts and, unless an earlier release left those out, their answers."""
    keys = [key for key in ("prompt", "answer") if key in first.samples[0] and key in other.samples[0]]
    ours, theirs = ({s["prompt_id"]: [s[key] for key in keys] for s in own.samples} for own in (first, other))
    if differing := [row for row in ours | theirs if ours.get(row) != theirs.get(row)]:
        raise InputError(
            f"{first.name} and {other.name} were not measured on the same rows: they have {len(ours)} and "
            f"{len(theirs)}, and differ first at prompt_id {min(differing)}. Sample both with one `verbatim eval`"
        )
