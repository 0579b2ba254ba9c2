"""A run's folder: who may write to it, and its two logs. See docs/formats.md."""

import fcntl
import json
import os
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from common.config import Config, Role, RunKind
from common.errors import InputError, RunError
from common.files import partial_path, write_atomically
from common.run_layout import (
    COMPARISONS,
    MARKER,
    archive_path,
    archive_steps,
    checkpoint_path,
    checkpoint_steps,
    start_path,
)
from common.tokenizer import frozen
from common.tokenizer.frozen import FrozenTokenizer
from verbatim.identity import require_same_run, write_marker

LOCK, METRICS, EVALUATIONS = ".lock", "metrics.jsonl", "eval.jsonl"
TOKENIZERS = {"student": ".", "teacher": "teacher"}  # the folders that hold them


class RunFolder:
    def __init__(self, config: Config, command: RunKind = "train") -> None:
        """Takes the folder for this run, and changes nothing in it that an earlier attempt left."""
        self.path = config.run.dir
        self._config = config
        inspect_folder(config, command)  # before the lock is made, and again once it is held
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / LOCK).open("a")
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path} as a folder: {error.strerror}") from None
        try:
            self._claim(command)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    @property
    def last_checkpoint(self) -> Path:
        return checkpoint_path(self.path, checkpoint_steps(self.path)[-1])

    @property
    def lacks_evaluation(self) -> bool:
        """Whether the step that the run starts from is due an evaluation that it has not had."""
        return self._config.evaluates_after(self.step) and all(
            record["step"] != self.step for record in self.evaluations()
        )

    def rewind(self) -> int:
        """The next attempt starts from the last checkpoint."""
        self._remove_unfinished()
        self.step = max(checkpoint_steps(self.path), default=0)
        return self.step

    def set_aside(self, damaged: Path) -> Path | None:
        """If it is the checkpoint to resume from, and an earlier one can take its place. Nothing is deleted."""
        if damaged != checkpoint_path(self.path, self.step) or len(checkpoint_steps(self.path)) < 2:
            return None
        place = damaged.rename(damaged.with_name(f"damaged-{damaged.name}-{int(time.time())}"))
        self.rewind()
        return place

    def prune(self) -> None:
        """Called once a new checkpoint is on the disk. Each old one goes whole, under a name that nothing reads."""
        keep = self._config.run.keep_checkpoints
        for path in (
            checkpoint_path(self.path, step) for step in (checkpoint_steps(self.path)[:-keep] if keep else [])
        ):
            with suppress(OSError):  # it is tried again after the next one
                path.rename(partial_path(path))
        self._remove_unfinished()

    def stored_tokenizers(self) -> dict[Role, FrozenTokenizer]:
        roles: list[Role] = ["student", "teacher"] if self._config.teacher else ["student"]
        return {role: FrozenTokenizer.read(self.path / TOKENIZERS[role]) for role in roles if self.step}

    def store_tokenizers(self, tokenizers: Mapping[Role, FrozenTokenizer]) -> None:
        for role, tokenizer in tokenizers.items() if not self.step else ():
            self._write(str(Path(TOKENIZERS[role], frozen.FILE_NAME)), tokenizer.data)

    def begin(self) -> None:
        """Drops the records of steps after the checkpoint, which has loaded by now. Those steps are trained again."""
        settings = yaml.safe_dump(self._config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        self._write("config.yaml", settings.encode())
        for name in (METRICS, EVALUATIONS):
            kept = [record for record in read_log(self.path / name) if self.step and record["step"] <= self.step]
            self._write(name, "".join(map(_line, kept)).encode())
        for step in archive_steps(self.path):
            if step > self.step:
                archive_path(self.path, step).unlink()
        if not self.step:
            shutil.rmtree(start_path(self.path), ignore_errors=True)

    def record_step(self, metrics: dict[str, Any]) -> None:
        self._append(METRICS, metrics)

    def record_evaluation(self, record: dict[str, Any]) -> None:
        self._append(EVALUATIONS, record)

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.path / METRICS)

    def evaluations(self) -> list[dict[str, Any]]:
        return read_log(self.path / EVALUATIONS)

    def _remove_unfinished(self) -> None:
        for path in self.path.glob("checkpoints/.*.partial"):
            shutil.rmtree(path, ignore_errors=True)

    def _claim(self, command: RunKind) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"run.dir: another process is training in {self.path}") from None
        except OSError as error:  # some network file systems have no locks
            warnings.warn(f"cannot lock {self.path} ({error.strerror}); start no second run in it", stacklevel=1)
        self.step = inspect_folder(self._config, command)
        self._remove_unfinished()  # before anything is written, as they may be what filled the disk
        if not (self.step or archive_steps(self.path)):  # new, or an attempt that has nothing to lose
            with self._writing():
                write_marker(self._config, command)

    def _write(self, name: str, data: bytes) -> None:
        with self._writing():
            write_atomically(self.path / name, data)

    def _append(self, name: str, record: dict[str, Any]) -> None:
        with self._writing(), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write in {self.path}: {error.strerror}") from None


def inspect_folder(config: Config, command: RunKind) -> int:
    """The step that the run would resume after. It raises if the folder is not this run's to use."""
    path = config.run.dir
    try:
        names = {child.name for child in path.iterdir()} if path.exists() else set()
    except OSError as error:
        raise InputError(f"run.dir: cannot use {path} as a folder: {error.strerror}") from None
    if MARKER not in names and names - {LOCK, f".{MARKER}.partial", "lost+found", COMPARISONS}:
        raise InputError(f"run.dir: {path} holds files that are not a run's; choose an empty folder")
    step = max(checkpoint_steps(path), default=0)
    if not step and Path(config.model.name).is_relative_to(path):
        raise InputError(f"model.name: {config.model.name} is inside run.dir; each stage needs a folder of its own")
    if step or archive_steps(path):
        require_same_run(config, command)
    return step


def read_log(path: Path) -> list[dict[str, Any]]:
    # What follows the last newline is nothing, or a line that a crash cut short.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        records = [json.loads(line) for line in lines if line.strip()]
        if not all(isinstance(record, dict) and isinstance(record.get("step"), int) for record in records):
            raise ValueError("it has no step")
    except ValueError as error:
        raise InputError(f"{path} has a line that is not a record ({error}); mend or remove that line") from None
    return records


def stored_settings(folder: Path) -> dict[str, Any]:
    """The config of the run that this is, or is a checkpoint of. It is empty for any other folder."""
    for run in (folder, folder.parent.parent):
        with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            if (run / MARKER).exists():
                return dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    return {}


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, default=str) + "\n"
