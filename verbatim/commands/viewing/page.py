"""One HTML file for one or more runs. It fetches nothing, and text from a model reaches it only as data."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from common.errors import InputError
from common.files import write_atomically
from common.store import RunStore
from common.urls import Location
from verbatim.commands.viewing import charts, thumbnails
from verbatim.commands.viewing.archive import Archive, Filter, Viewed, lengths
from verbatim.identity import flattened
from verbatim.monitoring.console import number, reward_parts
from verbatim.monitoring.held_out import comparable
from verbatim.monitoring.metrics import KL, Metrics

SIGNATURE = b'<meta name="generator" content="Verbatim">'
STEPS_SHOWN = 12
ALWAYS_SHOWN = "model.name", "train.lr"
FIGURES = {"reward": "held-out reward", KL: "held-out KL per byte", "loss": "held-out loss"}


def write(runs: Sequence[Location], out: Path, tokens: int) -> None:
    if not runs:
        raise InputError("name at least one run")
    archives = [Archive(run) for run in runs]
    try:
        if out.exists() and SIGNATURE not in out.read_bytes()[:1000]:
            raise InputError(f"{out} is not a report, and was left as it is; choose another --out")
        write_atomically(out, render(archives, tokens).encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None


def render(archives: Sequence[Archive], tokens: int) -> str:
    paths = [archive.store.path for archive in archives]
    short = [path.resolve().name for path in paths]
    names = short if len(set(short)) == len(short) else list(map(str, paths))
    logs = [(archive.store.metrics(), comparable(archive.store.evaluations())) for archive in archives]
    splits = [charts.time_split(name, steps) for name, (steps, _) in zip(names, logs, strict=True)]
    episodes = [_sampled(archive, tokens // len(archives)) for archive in archives]
    images: dict[str, str] = {}  # each is in the page once
    for episode in (episode for own in episodes for episode in own):
        shown = episode.pop("images")
        images |= {own.mark: thumbnails.for_page(own.url) for own in shown if own.mark not in images}
    style, script, template = (
        files(__package__).joinpath(f"page.{kind}").read_text() for kind in ("css", "js", "html")
    )
    return (
        Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            names=names,
            summary=_summary(paths, logs),
            charts=[*charts.curves(logs), *filter(None, splits)],
            box=charts,
            episodes=episodes,
            images=images,
            style=style,
            script=script,
            policy=f"default-src 'none'; img-src data:; style-src '{_hash(style)}'; script-src '{_hash(script)}'",
        )
    )


def _summary(paths: Sequence[Location], logs: Sequence[tuple[list[Metrics], list[Metrics]]]) -> list[list[str]]:
    """Their results, and the settings in which they differ."""
    rows = [["steps", *(str(len(steps)) for steps, _ in logs)]]
    parts = reward_parts(key for _, own in logs for record in own for key in record)
    for key, label in (FIGURES | {key: f"held-out {label}" for key, label in parts.items()}).items():
        found = [
            [f"{number(value)} at step {e['step']}" for e in own if (value := e.get(f"eval_{key}")) is not None]
            for _, own in logs
        ]
        if any(found):
            rows.append([label, *(" \u2192 ".join(own[:1] + own[1:][-1:]) or "-" for own in found)])
    bases = [f"{own[-1].get('rows')} ({own[-1].get('basis', 'no basis')})" if own else "-" for _, own in logs]
    left_out = [len(RunStore(path).evaluations()) - len(own) for path, (_, own) in zip(paths, logs, strict=True)]
    if len(set(bases)) > 1 or any(left_out):
        rows.append(["held-out rows (basis)", *bases])
        rows.append(["evaluations left out, as their basis differs", *map(str, left_out)])
    rows.append(["minutes in steps", *(f"{sum(s.get('step_time', 0) for s in steps) / 60:.1f}" for steps, _ in logs)])
    settings = [dict(flattened(RunStore(path).settings())) for path in paths]
    for key in dict.fromkeys(key for own in settings for key in own):
        cells = [own.get(key) for own in settings]
        if key in ALWAYS_SHOWN or (key != "run.dir" and any(cell != cells[0] for cell in cells)):
            rows.append([key, *(cell if isinstance(cell, str) else json.dumps(cell, default=str) for cell in cells)])
    return rows


def _sampled(archive: Archive, tokens: int) -> list[dict[str, Any]]:
    """Evenly spread steps, each with its first episodes. One that overruns the step's share loses its middle."""
    every = archive.steps
    count = min(STEPS_SHOWN, len(every), tokens)
    steps = [every[-1 - round(index * (len(every) - 1) / max(1, count - 1))] for index in range(count)]
    found = []
    for index, step in enumerate(steps):
        room = share = tokens // (count - index)
        for rows, flat in archive.stored(step, Filter()):
            if (size := sum(lengths(rows))) <= room:
                found.append(_compact(archive.viewed(rows, flat, 0, size)))
            else:
                start, stop = (room + 1) // 2, size - room // 2
                head, tail = archive.viewed(rows, flat, 0, start), archive.viewed(rows, flat, stop, size)
                left_out = {"after_rows": len(head.rows), "tokens": stop - start}
                ends = replace(head, rows=head.rows + tail.rows, branches=head.branches + tail.branches)
                found.append(_compact(ends) | {"left_out": left_out})
            if (room := max(0, room - size)) <= share // 10:  # too little to show much of another
                break
        tokens -= share - room
    return found


def _compact(episode: Viewed) -> dict[str, object]:
    """A token is the list of its fields, up to the last that it has. page.js names them."""

    def fields(values: list[object]) -> list[object]:
        while values[-1] is None or values[-1] is False:
            values.pop()
        return [round(value, 3) if isinstance(value, float) else value for value in values]

    rows = [[fields(list(vars(token).values())) for token in row] for row in episode.rows]
    extras = dict(episode.extras)
    facts = {name: value for name, value in vars(episode).items() if name not in ("prompt", "completion")}
    return facts | {
        "rows": rows,
        "branches": list(map(str, episode.branches)),
        "error": str(extras.pop("agent_error", ""))[-2000:],
        "extras": json.dumps(extras, ensure_ascii=False)[:2000] if extras else "",
        "answer": (episode.answer or "")[:200],
        "has_drift": episode.has_drift,
    }


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
