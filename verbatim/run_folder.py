"""A run's folder: who may write to it, whether a config continues it, and its two logs. See docs/formats.md."""

import fcntl
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from common import frozen
from common.config import Config
from common.errors import InputError, RunError
from common.files import sha256, write_atomically
from common.frozen import FrozenTokenizer
from common.run_layout import archive_path, archive_steps, checkpoint_path, checkpoint_steps

FORMAT = 1
MARKER, LOCK, METRICS, EVALUATIONS = "run.json", ".lock", "metrics.jsonl", "eval.jsonl"

# These say where, how fast and how long a run trains, but not what it learns, so a resume may change them.
FREE_SETTINGS = (
    *("scoring.", "eval.", "guard.", "resources.", "metrics.", "rollout.vllm"),
    *("run.dir", "run.checkpoint_every", "run.timeout_s", "data.eval", "model.dtype", "model.trust_remote_code"),
    *("rollout.engine", "rollout.actors", "rollout.max_sequences"),
    *("train.steps", "train.micro_batch_tokens", "train.gradient_checkpointing"),
)


class RunFolder:
    def __init__(self, config: Config) -> None:
        """Takes the folder for this run, and changes nothing in it that an earlier attempt left."""
        self.path = config.run.dir
        self._config = config
        self._identity = identity(config)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {path.name for path in self.path.iterdir()} - {LOCK, f".{MARKER}.partial", "lost+found"}
            if names and MARKER not in names:
                raise InputError(f"run.dir: {self.path} holds files that are not a run's; choose an empty folder")
            self._lock = (self.path / LOCK).open("a")
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path} as a folder: {error.strerror}") from None
        try:
            self._claim()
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
        is_due = self._config.data.eval and self._config.evaluates_after(self.step)
        return bool(is_due) and all(record["step"] != self.step for record in self.evaluations())

    def stored_tokenizer(self) -> FrozenTokenizer | None:
        return FrozenTokenizer.read(self.path) if self.step else None

    def store_tokenizer(self, tokenizer: FrozenTokenizer) -> None:
        if not self.step:
            write_atomically(self.path / frozen.FILE_NAME, tokenizer.data)

    def begin(self) -> None:
        """Drops the records of steps after the checkpoint, which has loaded by now. Those steps are trained again."""
        settings = yaml.safe_dump(self._config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", settings.encode())
        for name in (METRICS, EVALUATIONS):
            kept = [record for record in self._read(name) if self.step and record["step"] <= self.step]
            write_atomically(self.path / name, "".join(map(_line, kept)).encode())
        for step in archive_steps(self.path):
            if step > self.step:
                archive_path(self.path, step).unlink()

    def record_step(self, metrics: dict[str, Any]) -> None:
        self._append(METRICS, metrics)

    def record_evaluation(self, record: dict[str, Any]) -> None:
        self._append(EVALUATIONS, record)

    def metrics(self) -> list[dict[str, Any]]:
        return self._read(METRICS)

    def evaluations(self) -> list[dict[str, Any]]:
        return self._read(EVALUATIONS)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"run.dir: another process is training in {self.path}") from None
        except OSError as error:  # some network file systems have no locks
            warnings.warn(f"cannot lock {self.path} ({error.strerror}); start no second run in it", stacklevel=1)
        self.step = max(checkpoint_steps(self.path), default=0)
        if self.step or archive_steps(self.path):
            self._require_same_run()
        else:  # new, or an attempt that failed before its first step and has nothing to lose
            marker = {"format": FORMAT, "identity": self._identity}
            write_atomically(self.path / MARKER, json.dumps(marker, indent=2).encode())

    def _require_same_run(self) -> None:
        try:
            marker = json.loads((self.path / MARKER).read_bytes())
            if marker["format"] != FORMAT:
                raise InputError(f"{self.path}: format {marker['format']} is newer than this release reads")
            before = marker["identity"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / MARKER} is damaged: {error}") from None
        now = self._identity
        if changed := [key for key in before | now if before.get(key) != now.get(key)]:
            lines = "".join(f"\n  {key}: was {before.get(key)!r}, is now {now.get(key)!r}" for key in changed)
            raise InputError(
                f"run.dir: {self.path} holds a run with other settings.{lines}\n"
                f"Choose another run.dir, or resume with the run's own: verbatim train {self.path / 'config.yaml'}"
            )

    def _read(self, name: str) -> list[dict[str, Any]]:
        path = self.path / name
        # What follows the last newline is nothing, or a line that a crash cut short.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} has a line that is not JSON ({error}); mend or remove that line") from None

    def _append(self, name: str, record: dict[str, Any]) -> None:
        try:
            with (self.path / name).open("a", encoding="utf-8") as file:
                file.write(_line(record))
                file.flush()
                os.fsync(file.fileno())  # a checkpoint must never be ahead of the log
        except OSError as error:
            raise RunError(f"cannot write {self.path / name}: {error.strerror}") from None


def identity(config: Config) -> dict[str, Any]:
    """What must stay the same within a run. It has no paths, since each submitted job unpacks to a new one."""
    values = config.model_dump(mode="json")
    values["data"]["train"] = f"content {sha256(config.data.train)[:16]}"
    if config.model.lora:
        values["model"]["lora"]["alpha"] = config.model.lora.effective_alpha
    if template := config.model.chat_template:
        values["model"]["chat_template"] = f"content {sha256(template)[:16]}"
    if Path(config.model.name).is_absolute():  # the learner compares the weights themselves
        values["model"]["name"] = Path(config.model.name).name
    for reward in values["rewards"]:
        reward["function"] = Path(reward["function"]).name
    return {key: value for key, value in _flatten(values) if not key.startswith(FREE_SETTINGS)}


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, default=str) + "\n"
