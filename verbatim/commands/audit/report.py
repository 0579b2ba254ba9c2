"""An audit's result, and how it is printed."""

from dataclasses import dataclass, field
from typing import Literal

from common.chat.prefixes import PrefixReport
from verbatim.monitoring.console import Console, number

FORMAT = 1
OTHERS_SHOWN = 40


@dataclass(frozen=True)
class Token:
    text: str
    id: int
    special: bool
    is_tag: bool
    rows: dict[str, dict[str, str | None]]  # for "input", and for "output" if the head has its own
    probability: float | None = None  # where it belongs in the data's answers
    count: int = 0  # how often it belongs there


@dataclass(frozen=True)
class Finding:
    kind: Literal["special_tags", "frozen_rows", "low_probability", "tokenizer_drift", "tying", "stopping", "code"]
    fails: bool  # if not, it is a note
    message: str
    remedy: str = ""


@dataclass(frozen=True)
class DriftExample:
    sampled: list[int]
    encoded: list[int]
    sampled_pieces: list[str]
    encoded_pieces: list[str]


@dataclass(frozen=True)
class DriftReport:
    completions: int
    changed_completions: int
    tokens: int
    changed_tokens: int
    max_tokens: int
    temperature: float
    examples: list[DriftExample]


@dataclass(frozen=True)
class AuditResult:
    model: str
    base: str | None  # of an adapter
    verdict: Literal["pass", "fail", "unknown"]
    ids: int
    rows: int
    spare_rows: int
    tied: bool
    stop_ids: dict[int, str]
    tokens: list[Token]
    findings: list[Finding] = field(default_factory=list)
    template: PrefixReport | None = None
    drift: DriftReport | None = None
    format: int = FORMAT


def show(result: AuditResult) -> None:
    console = Console()
    console.say(f"model      {result.model}" + (f", an adapter on {result.base}" if result.base else ""))
    tying = "tied to the head" if result.tied else "not tied to the head"
    console.say(f"embedding  {result.rows} rows for {result.ids} IDs, {result.spare_rows} spare; {tying}")
    console.say(f"stops at   {', '.join(f'{text} ({token})' for token, text in result.stop_ids.items()) or 'nothing'}")
    others = [token for token in result.tokens if not token.is_tag]
    if shown := [token for token in result.tokens if token.is_tag] + others[:OTHERS_SHOWN]:
        console.say()
        heading = ["ID", "added token", "tag", "special", *(f"{side} row" for side in shown[0].rows), "probability"]
        console.table([heading, *map(_cells, shown)])
    if len(others) > OTHERS_SHOWN:
        console.say(f"and {len(others) - OTHERS_SHOWN} more that are not tags; --json has all")
    if result.template is not None:
        console.say()
        console.table(
            [["kind of turn", "the template keeps the earlier IDs"], *([k, str(v)] for k, v in result.template.items())]
        )
    if drift := result.drift:
        console.say()
        completions = f"{drift.changed_completions} of {drift.completions} completions"
        tokens = f"{drift.changed_tokens} of {drift.tokens} tokens"
        shares = drift.changed_completions / drift.completions, drift.changed_tokens / drift.tokens
        changed = f"{completions} ({shares[0]:.1%}) and {tokens} ({shares[1]:.2%})"
        console.say(f"drift: at temperature {drift.temperature:g}, encoding again would change {changed}", "bold")
        for e in drift.examples:
            console.say(f"  {e.sampled[:8]} {e.sampled_pieces[:8]} becomes {e.encoded[:8]} {e.encoded_pieces[:8]}")
    for finding in result.findings:
        console.say()
        first, *rest = finding.message.split("\n")
        console.say(f"{'FAULT' if finding.fails else 'note'}: {first}", "red" if finding.fails else None)
        for line in [*rest, f"Remedy: {finding.remedy}"] if finding.remedy else rest:
            console.say(f"  {line}")
    reason = ". Weights cannot prove that a tag was learned: give --data FILE, with tags in its answers"
    if not any(token.is_tag for token in result.tokens):
        reason = ". No fault was found, and there is no tag to measure; --tag names one"
    console.say()
    console.say(f"verdict: {result.verdict}{reason if result.verdict == 'unknown' else ''}", "bold")


def _cells(token: Token) -> list[str]:
    rows = [f"{row['origin']}" + (f", still {row['start']}" if row["start"] else "") for row in token.rows.values()]
    rows = [row if token.is_tag else row.replace("left out", "model") for row in rows]
    flags = ["yes" if flag else "no" for flag in (token.is_tag, token.special)]
    return [str(token.id), token.text, *flags, *rows, number(token.probability)]
