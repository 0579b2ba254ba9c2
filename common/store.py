"""The only code that knows where a run keeps its files. See docs/formats.md."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import yaml

from common.config import Role
from common.errors import InputError, RunError
from common.files import (
    MANIFEST,
    copy_folder,
    discard,
    files_in,
    is_whole,
    publish,
    remove,
    unfinished,
    write_atomically,
)
from common.locks import Lease, file_lock, wait_for
from common.spool import Spool
from common.tokenizer.frozen import FILE_NAME, FrozenTokenizer
from common.urls import Location, Url, is_within, location

if TYPE_CHECKING:  # a mistake in the config should not wait for it
    import pyarrow as pa

FORMAT = 1
MARKER, LOCK, SETTINGS, COMPARISONS = "run.json", ".lock", "config.yaml", "evals"
METRICS, EVALUATIONS, DIFFICULTY = "metrics.jsonl", "eval.jsonl", "difficulty.jsonl"
BEST, ORIGIN, CONSOLE = "best.json", "fork.json", "console.log"
LOGS = METRICS, EVALUATIONS, DIFFICULTY, CONSOLE
TOKENIZERS = {"student": ".", "teacher": "teacher"}  # the folders that hold them

Record = dict[str, Any]  # a line of a log, or another JSON object
T = TypeVar("T")

_spools: dict[Location, Spool] = {}  # of the runs in object storage that this process has locked


class Origin(NamedTuple):
    """Where a fork began."""

    run: str
    step: int
    identity: Record  # of that run

    @property
    def parent(self) -> "RunStore":
        """It may be gone, once the fork is made."""
        return RunStore(location(self.run))


@dataclass(frozen=True)
class RunStore:
    path: Location

    @property
    def is_run(self) -> bool:
        return (self.path / MARKER).is_file()

    @property
    def has_begun(self) -> bool:
        """If not, it is new, or an attempt that has nothing to lose."""
        return self.is_run and bool(self.saved_step not in (0, self.forked_step) or self.archive_steps())

    @property
    def owner(self) -> "RunStore | None":
        """The run of which this is a checkpoint, or the start."""
        run = RunStore(self.path.parent if self.path.name == "start" else self.path.parent.parent)
        is_placed = self.path == run.start or self.path.parent.name == "checkpoints"  # a key may not reach further
        return run if is_placed and run.is_run else None

    @property
    def is_unfinished(self) -> bool:
        """Whether this is a checkpoint in object storage that is being written or removed."""
        return isinstance(self.path, Url) and bool(self.owner) and not is_whole(self.path)

    def require_usable(self) -> None:
        if isinstance(self.path, Url) and self.path.is_file():
            raise InputError(f"run.dir: cannot use {self.path} as a folder: it is a file")
        try:
            names = {child.name for child in self.path.iterdir()} if self.path.exists() else set()
        except OSError as error:
            raise InputError(f"run.dir: cannot use {self.path} as a folder: {error.strerror}") from None
        if MARKER not in names and names - {LOCK, f".{MARKER}.partial", "lost+found", COMPARISONS}:
            raise InputError(f"run.dir: {self.path} holds files that are not a run's; choose an empty folder")

    @contextmanager
    def locked(self, timeout_s: float = 0) -> Iterator[None]:
        if isinstance(run := self.path, Path):
            with file_lock(run / LOCK, timeout_s):
                yield
            return
        with Spool.opened(run, wait_for(lambda: Lease.take(run / LOCK), run, timeout_s), LOGS) as _spools[run]:
            try:
                yield
            finally:
                del _spools[run]

    @property
    def lease(self) -> Lease | None:
        """What this process holds on a run in object storage."""
        return spool.lease if (spool := _spools.get(self.path)) else None

    # What the run is

    def identity(self) -> Record:
        try:
            marker = json.loads((self.path / MARKER).read_bytes())
            if marker["format"] != FORMAT:
                raise InputError(f"{self.path}: format {marker['format']} is newer than this release reads")
            return dict(marker["identity"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / MARKER} is damaged: {error}") from None

    def write_identity(self, identity: Record) -> None:
        self._write(MARKER, json.dumps({"format": FORMAT, "identity": identity}, indent=2).encode())

    @property
    def settings_file(self) -> Location:
        return self.path / SETTINGS

    def settings(self) -> Record:
        """The config of the run that this is, or is a checkpoint of. It is empty for any other folder."""
        with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
            if run := self if self.is_run else self.owner:
                return dict(yaml.safe_load(run.settings_file.read_bytes()))
        return {}

    def tokenizer(self, role: Role = "student") -> FrozenTokenizer:
        return FrozenTokenizer.read(self.path / TOKENIZERS[role])

    def begin(self, settings: Record, tokenizers: Mapping[Role, FrozenTokenizer]) -> None:
        """Drops the records of steps after the checkpoint, which has loaded by now. Those steps are trained again."""
        step, began_from = self.saved_step, self.settings().get("model", {}).get("name")
        if began_from and self.stands_in_for(location(began_from)):
            settings = settings | {"model": settings["model"] | {"name": began_from}}
        self._write_settings(settings)
        for name in (METRICS, EVALUATIONS, DIFFICULTY) if self.difficulty() else (METRICS, EVALUATIONS):
            self._write(name, json_lines(record for record in self._read(name) if step and record["step"] <= step))
        for later in (own for own in self.archive_steps() if own > step):
            remove(self.archive(later))
        for later in (own for own in self.held_out_steps() if own > step):
            remove(self.held_out(later))
        if not step:
            self._clear()
            for role, tokenizer in tokenizers.items():
                self._write(f"{TOKENIZERS[role]}/{FILE_NAME}", tokenizer.data)

    def keep_code(self, files: Mapping[Path, bytes]) -> list[Path]:
        """Stores the user's code for the steps to come. Returns the files that differ from the checkpoint's code."""
        step, root = self.saved_step, Path(os.path.commonpath([path.parent for path in files] or [Path()]))
        for unused in (first for first in _steps(self.path / "code", "") if first > step):
            remove(self.code(unused))
        folder = self.code(max(_steps(self.path / "code", ""), default=0))
        before = {Path(name): (folder / name).read_bytes() for name in files_in(folder) if name.suffix == ".py"}
        now = {path.relative_to(root): text for path, text in files.items()}
        if now and now != before:
            with self._writing():  # a part of it does no harm, as it is unused until the next checkpoint
                for path, text in now.items():
                    write_atomically(self.code(step + 1) / path, text)
        return sorted(path for path in before | now if before and before.get(path) != now.get(path))

    def code(self, first_step: int) -> Location:
        return self.path / "code" / f"step-{first_step:06d}"

    # Forks

    def origin(self, fork: Location | None = None) -> Origin | None:
        """Where this run was forked from. If it has nothing yet, where `fork` says that it will be."""
        if not fork or self.saved_step or self.has_begun:
            return self._load(ORIGIN, lambda fields: Origin(**fields)) if self.saved_step else None
        fork = fork.resolve()
        if not (parent := RunStore(fork.parent.parent if fork.parent.name == "checkpoints" else fork)).is_run:
            raise InputError(f"run.fork: {fork} is not a run, or a checkpoint in a run's folder")
        if not (steps := [own for own in parent.checkpoint_steps() if fork in (parent.path, parent.checkpoint(own))]):
            kept = ", ".join(parent.checkpoint(own).name for own in parent.checkpoint_steps())
            raise InputError(f"run.fork: there is no checkpoint at {fork}; the run has {kept or 'none yet'}")
        return Origin(str(parent.path), steps[-1], parent.identity())

    @property
    def forked_step(self) -> int:
        return origin.step if (origin := self.origin()) else 0

    def fork(self, origin: Origin, settings: Record) -> None:
        """The checkpoint comes last. Until it is there, this folder is an attempt that has nothing to lose."""
        parent, step = origin.parent, origin.step
        self._clear()
        self._write(ORIGIN, json.dumps(origin._asdict(), indent=2).encode())
        self._write_settings(settings)
        for name in (METRICS, EVALUATIONS, DIFFICULTY) if parent.difficulty() else (METRICS, EVALUATIONS):
            self._write(name, json_lines(record for record in parent._read(name) if record["step"] <= step))
        for name in (f"{folder}/{FILE_NAME}" for folder in TOKENIZERS.values()):
            if (parent.path / name).exists():
                self._write(name, (parent.path / name).read_bytes())
        code = [(parent.code(own), self.code(own)) for own in _steps(parent.path / "code", "") if own <= step]
        last = parent.checkpoint(step), self.checkpoint(step)
        self._upload_logs()
        for folder, copy in [*([(parent.start, self.start)] if is_whole(parent.start) else []), *code, last]:
            try:
                copy_folder(folder, copy)
            except OSError as error:
                raise RunError(f"run.fork: cannot copy {folder} to {self.path}: {error!s:.300}") from None

    def mark_evaluations_as_parents(self) -> None:
        """For a fork that scores in another way, whose own evaluations must not be compared with them."""
        marked = (record | {"basis": f"{record.get('basis', '')}/parent"} for record in self.evaluations())
        self._write(EVALUATIONS, json_lines(marked))

    # Checkpoints

    @property
    def start(self) -> Location:
        """What trains, as it was before the first step."""
        return self.path / "start"

    def stands_in_for(self, model: Location) -> bool:
        """Whether `start` is a copy of this checkpoint, or of one of this run's, and the original is gone."""
        began_from = location(self.settings().get("model", {}).get("name", ""))
        if not is_within(began_from, model.resolve()):
            return False
        is_gone = not began_from.exists() or RunStore(began_from).is_unfinished
        return is_gone and is_whole(self.start) and self.saved_step > 0

    def checkpoint(self, step: int) -> Location:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoint_steps(self) -> list[int]:
        if isinstance(folder := self.path / "checkpoints", Url):  # one listing, and not a request for each
            return _numbers(map(str, files_in(folder)), f"/{MANIFEST}")
        return _steps(folder, "")

    def commit(self, folder: Location, manifest: bytes) -> None:
        """Makes a checkpoint count, once the learner has written all its other files."""
        self._upload_logs()  # a checkpoint must never be ahead of the log
        with self._writing():
            write_atomically(unfinished(folder) / MANIFEST, manifest)
            publish(unfinished(folder), folder)

    @property
    def saved_step(self) -> int:
        """The step that the run would resume after."""
        return max(self.checkpoint_steps(), default=0)

    @property
    def best(self) -> Location | None:
        """The checkpoint that did best by `eval.best`, which may be `start`. None if the run holds no such weights."""
        path = self._load(BEST, lambda fields: self.checkpoint(fields["step"]) if fields["step"] else self.start)
        return path if path and is_whole(path) else None

    def record_best(self, step: int, metric: str, value: float) -> None:
        self._write(BEST, json_lines([{"step": step, "metric": metric, "value": value}]))

    def set_aside(self, damaged: Location) -> Location | None:
        """If it is the checkpoint to resume from, and an earlier one can take its place. Nothing is deleted."""
        if damaged != self.checkpoint(self.saved_step) or len(self.checkpoint_steps()) < 2:
            return None
        place = damaged.with_name(f"damaged-{damaged.name}-{int(time.time())}")
        if isinstance(damaged, Path):
            return damaged.rename(str(place))
        copy_folder(damaged, place)
        discard(damaged)
        return place

    def prune(self, keep: int | None = None) -> None:
        """Removes unfinished checkpoints, and all but the best and the last so many."""
        for path in set(map(self.checkpoint, self.checkpoint_steps()[:-keep])) - {self.best} if keep else ():
            with suppress(OSError):  # it is tried again after the next one
                discard(path)
        whole = set(map(self.checkpoint, self.checkpoint_steps()))
        begun: Iterable[Location] = (self.path / "checkpoints").glob(unfinished(self.path / "step-*").name)
        for path in set(begun) - whole:
            with suppress(OSError):
                remove(path)

    # The archive of trajectories

    def archive(self, step: int) -> Location:
        return self.path / "trajectories" / f"step-{step:06d}.parquet"

    def archive_steps(self) -> list[int]:
        return _steps(self.path / "trajectories", r"\.parquet")

    def held_out(self, step: int) -> Location:
        """The samples of the evaluation after this step."""
        return self.path / "held_out" / f"step-{step:06d}.parquet"

    def held_out_steps(self) -> list[int]:
        return _steps(self.path / "held_out", r"\.parquet")

    def read_archive(self, step: int, is_held_out: bool = False) -> "pa.Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        path = self.held_out(step) if is_held_out else self.archive(step)
        try:
            return pq.ParquetFile(pa.BufferReader(path.read_bytes())).read()
        except (OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None

    def write_archive(self, step: int, table: "pa.Table", is_held_out: bool = False) -> None:
        import pyarrow.parquet as pq

        from common.trajectory import PIXELS

        table = table.select([name for name in table.column_names if name != PIXELS])  # the files give them again
        pq.write_table(table, file := BytesIO(), compression="zstd")
        with self._writing():
            write_atomically(self.held_out(step) if is_held_out else self.archive(step), file.getvalue())

    # Logs

    def record_step(self, metrics: Record) -> None:
        self._append(METRICS, metrics)

    def record_evaluation(self, record: Record) -> None:
        self._append(EVALUATIONS, record)

    def record_difficulty(self, record: Record) -> None:
        self._append(DIFFICULTY, record)

    def difficulty(self) -> list[Record]:
        return self._read(DIFFICULTY)

    def metrics(self) -> list[Record]:
        return self._read(METRICS)

    def evaluations(self) -> list[Record]:
        return self._read(EVALUATIONS)

    def lacks_evaluation(self, is_due: Callable[[int], bool]) -> bool:
        """Whether the step that the run would resume after is due an evaluation that it has not had."""
        return is_due(step := self.saved_step) and all(record["step"] != step for record in self.evaluations())

    @property
    def tensorboard(self) -> Path:
        return self._own_logs / "tensorboard"

    @property
    def console_log(self) -> Path:
        return self._own_logs / CONSOLE

    def wandb_id(self) -> str:
        """It is kept, so that a resume goes on in the same run there."""
        if not (self.path / "wandb-id").exists():
            self._write("wandb-id", uuid.uuid4().hex.encode())
        return (self.path / "wandb-id").read_bytes().decode()

    @contextmanager
    def new_comparison(self) -> Iterator[Location]:
        """The next numbered folder for `verbatim eval`. It stays only if something was written in it."""
        try:
            for folder in (self.path / COMPARISONS / f"{number:03d}" for number in count(1)):
                folder.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    folder.mkdir()
                    break
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {folder.parent}: {error.strerror}") from None
        try:
            yield folder
        finally:
            if not any(folder.iterdir()):
                remove(folder)

    def _read(self, name: str) -> list[Record]:
        # What follows the last newline is nothing, or a line that a crash cut short.
        lines = path.read_bytes().split(b"\n")[:-1] if (path := self._file(name)).exists() else []
        try:
            records = [json.loads(line) for line in lines if line.strip()]
            if not all(isinstance(record, dict) and isinstance(record.get("step"), int) for record in records):
                raise ValueError("it has no step")
        except ValueError as error:
            raise InputError(f"{path} has a line that is not a record ({error}); mend or remove that line") from None
        return records

    def _load(self, name: str, parse: Callable[[Record], T]) -> T | None:
        try:
            return parse(json.loads(path.read_bytes())) if (path := self.path / name).exists() else None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}); mend or remove it") from None

    def _clear(self) -> None:
        """Of what an attempt that saved no checkpoint has left."""
        for name in (f"start/{MANIFEST}", "start", "code", "held_out", BEST, ORIGIN, DIFFICULTY):
            remove(self._file(name))
        remove(self.path / DIFFICULTY)  # in object storage, the above removed only this machine's copy
        remove(unfinished(self.start))

    @property
    def _own_logs(self) -> Path:
        """Where the process that holds the lock writes them."""
        return self.path if isinstance(self.path, Path) else _spools[self.path].folder

    def _file(self, name: str) -> Location:
        return (self._own_logs if name in LOGS and self.lease else self.path) / name

    def _upload_logs(self) -> None:
        if self.lease:
            _spools[self.path].upload()

    def _write_settings(self, settings: Record) -> None:
        self._write(SETTINGS, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())

    def _write(self, name: str, data: bytes) -> None:
        with self._writing():
            write_atomically(self._file(name), data)

    def _append(self, name: str, record: Record) -> None:
        if self.lease:
            _spools[self.path].check()
        with self._writing(), (self._own_logs / name).open("ab") as file:
            file.write(json_lines([record]))
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the log

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write in {self.path}: {error.strerror}") from None


def json_lines(records: Iterable[Record]) -> bytes:
    return "".join(json.dumps(record, default=str) + "\n" for record in records).encode()


def _steps(folder: Location, suffix: str) -> list[int]:
    return _numbers((path.name for path in folder.glob("step-*")), suffix)


def _numbers(names: Iterable[str], suffix: str) -> list[int]:
    matches = (re.fullmatch(rf"step-(\d{{6,}}){suffix}", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)
