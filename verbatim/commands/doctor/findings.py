"""What the doctor finds, and how it is printed."""

from dataclasses import dataclass
from typing import Literal

from verbatim.monitoring.console import Console

FORMAT = 1
STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "not tried": "dim"}

Verdict = Literal["pass", "warn", "fail", "not tried"]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    message: str
    remedy: str = ""  # unless it passed
    gap: float | None = None  # the mean absolute logprob gap, where one was measured
    log: str | None = None  # after a failure, the file with what the libraries printed


@dataclass(frozen=True)
class DoctorResult:
    verdict: Verdict  # the worst of those that were tried
    device: str
    dtype: str
    seconds: float
    findings: list[Finding]
    format: int = FORMAT


def show(finding: Finding) -> None:
    console = Console()
    console.say(f"{finding.verdict:<10} {finding.check:<14} {finding.message}", STYLES[finding.verdict])
    for label, text in {"remedy": finding.remedy, "log": finding.log}.items():
        if text:
            console.say(f"{'':<25} {label}: {text}")


def show_summary(result: DoctorResult) -> None:
    untried = ", ".join(finding.check for finding in result.findings if finding.verdict == "not tried")
    summary = f"verdict: {result.verdict}, on {result.device} in {result.dtype}, after {result.seconds:.0f} s"
    Console().say(f"{summary}. Not tried: {untried}" if untried else summary, "bold")
