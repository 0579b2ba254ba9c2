"""Small messages between the run loop, the learner and the engines."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WeightUpdate:
    """One version of what trains: a PEFT adapter's folder, or a whole model's."""

    version: int  # the number of steps trained
    fingerprint: str
    files: dict[str, Any]  # file name to the object reference of its bytes


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float | None]
    skipped: str | None = None  # why the weights were left as they were
