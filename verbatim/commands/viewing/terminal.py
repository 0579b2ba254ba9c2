"""Chooses episodes, and prints them token by token."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import islice, zip_longest

from common.errors import InputError
from common.images import MARK
from verbatim.commands.viewing import thumbnails
from verbatim.commands.viewing.archive import Archive, Filter, Token, Viewed, text_of
from verbatim.monitoring.console import Console, number
from verbatim.text import printable

CONTEXT_SHOWN = 4  # tokens at each end of a stretch that does not train


def choose(archive: Archive, step: int | str | None, wanted: Filter, limit: int) -> list[Viewed]:
    newest_first = archive.chosen(None)[::-1]
    if wanted.group is not None:
        if not re.fullmatch(r"\d+-\d+(-\d+)?", wanted.group):
            raise InputError(f"group {wanted.group!r:.80}: write it as STEP-SLOT, such as {archive.steps[-1]}-0")
        step = step or wanted.group.partition("-")[0]
    steps = newest_first if step is None else archive.chosen(step)
    return list(islice(archive.episodes(steps, wanted), limit or None))


def show(episodes: Sequence[Viewed], whole: bool, only_text: bool) -> None:
    console, drawn = Console(), set[str]()
    for episode in episodes:
        parts = "".join(f", {name} {number(value)}" for name, value in episode.rewards.items())
        parts += "" if episode.advantage is None else f"; advantage {episode.advantage:+.3f}"
        flags = {episode.finish_reason: True, "flat group": episode.is_flat, "not trained": not episode.trainable}
        notes = [note for note, applies in flags.items() if applies]
        reward = f"reward {number(episode.reward)}{parts}; " if episode.rewards else ""
        name = f"step {episode.step}, group {episode.group}, episode {episode.episode}, prompt_id {episode.prompt_id}"
        name += f", task {episode.task}" if episode.task else ""
        console.say(f"{name}: {reward}{', '.join(notes)}", "bold")
        if extras := {name: value for name, value in episode.extras.items() if name != "agent_error"}:
            console.say(f"extras {json.dumps(extras, ensure_ascii=False):.500}", "dim")
        _show_text(console, "error", str(episode.extras.get("agent_error", "")), "yellow")
        for image in episode.images:
            _show_text(
                console, "image", f"{image.mark} {image.size[0]} x {image.size[1]}, {image.tokens} tokens", "dim"
            )
            if image.mark not in drawn:
                drawn.add(image.mark)
                console.draw(partial(thumbnails.for_terminal, image.url))
        for row, branch in zip_longest(episode.rows, episode.branches):
            if branch:
                console.say(str(branch), "bold")
            start = next((at for at, token in enumerate(row) if token.mask), len(row))
            prompt = row[branch.shared if branch else 0 : start] if only_text else []
            _show_text(console, "prompt", text_of(prompt), "dim")
            _show_text(console, "text", text_of(row[start:]))
            _show_text(console, "answer", episode.answer if row is episode.rows[-1] else None)
            if not only_text:
                console.say(f"{'at':>6} {'ID':>7} mask {'logprob':>8} version  token")
                _show_row(console, row, whole)
        console.say()
    if not episodes:
        console.say("no episode matches")


def _show_text(console: Console, label: str, text: str | None, style: str | None = None) -> None:
    for index, line in enumerate(text.split("\n") if text else []):
        console.say(f"{'' if index else label:>6} | {line}", style)


def _show_row(console: Console, row: Sequence[Token], whole: bool) -> None:
    hidden: list[Token] = []
    for at, token in enumerate(row):
        if not (whole or any(near.mask for near in row[max(0, at - CONTEXT_SHOWN) : at + CONTEXT_SHOWN + 1])):
            hidden.append(token)
            continue
        if hidden:
            text = text_of(hidden)
            text = f"...{text[-300:]}" if len(text) > 300 else text
            console.say(f"{'':>6} ({len(hidden)} tokens with mask 0) {text}", "dim")
            hidden = []
        marks = [mark for mark, applies in (("tag", token.is_tag), ("not scored", token.chunk == 0)) if applies]
        if token.reads:
            marks.append(token.reads if MARK.fullmatch(token.reads) else printable(f'completes "{token.reads}"'))
        if token.teacher_logprob is not None:
            marks.append(f"teacher {token.teacher_logprob:.3f}")
        if token.becomes is not None:
            marks.append(f"drift to {token.becomes}")
        cells = f"{at:>6} {token.id:>7} {token.mask:>4} {number(token.logprob):>8} {number(token.version, 'd'):>7}"
        style = "yellow" if token.becomes is not None else "cyan" if token.is_tag else None if token.mask else "dim"
        quoted = printable(f'"{token.text}"')
        console.say(f"{cells}  {quoted:<16} {', '.join(marks)}".rstrip(), style)
