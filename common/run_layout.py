"""Where a run keeps its checkpoints, its archive and its evaluations."""

import re
from pathlib import Path

MARKER = "run.json"
COMPARISONS = "evals"


def start_path(run: Path) -> Path:
    return run / "start"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:06d}"


def archive_path(run: Path, step: int) -> Path:
    return run / "trajectories" / f"step-{step:06d}.parquet"


def checkpoint_steps(run: Path) -> list[int]:
    return _steps(run / "checkpoints", r"step-(\d{6,})")


def archive_steps(run: Path) -> list[int]:
    return _steps(run / "trajectories", r"step-(\d{6,})\.parquet")


def _steps(folder: Path, pattern: str) -> list[int]:
    return sorted(int(match[1]) for path in folder.glob("step-*") if (match := re.fullmatch(pattern, path.name)))
