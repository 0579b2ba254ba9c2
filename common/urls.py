"""A place in object storage, with the part of `Path`'s interface that a run needs. See docs/storage.md."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from common.errors import InputError, RunError
from common.outages import patiently

# `Path` makes one slash of two.
OTHER_URL = re.compile(r"\s*([a-z][a-z0-9]+://|(gs|gcs|az|abfss?|hdfs|https?):/)", re.IGNORECASE)

T = TypeVar("T")


class Listed(NamedTuple):
    size: int
    modified: float  # by the store's clock


@dataclass(frozen=True, order=True)
class Url:
    """It is no `os.PathLike`, so that code which needs a local file fails, and makes no folder called `s3:`."""

    key: PurePosixPath  # which begins with the bucket

    @classmethod
    def parse(cls, text: object) -> "Url | None":
        """None for a local path. One slash will do, as `Path` makes that of two."""
        if not (match := re.fullmatch(r"\s*s3:/+(.*)", str(text), re.IGNORECASE | re.DOTALL)):
            if OTHER_URL.match(str(text)):
                raise InputError(f"{text}: only s3:// URLs are supported. Other stores need their S3 endpoint")
            return None
        if not re.fullmatch(r"\w[\w.-]*(/.*)?", match[1]) or ".." in PurePosixPath(match[1]).parts:
            raise InputError(f"{text!s:.200}: write it as s3://BUCKET/FOLDER, with no `..`, password or port")
        return cls(PurePosixPath(match[1]))

    def __str__(self) -> str:
        return f"s3://{self.key}"

    def __truediv__(self, name: "str | Path | PurePosixPath") -> "Url":
        return Url(self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def parent(self) -> "Url":
        return Url(self.key.parent) if self.key.parts[1:] else self

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    def is_absolute(self) -> bool:
        return True

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return self._call(lambda store, key: store.get_file_info(key).is_file)

    def is_dir(self) -> bool:
        return self._call(lambda store, key: store.get_file_info(key).type.name == "Directory")

    def iterdir(self) -> Iterator["Url"]:
        return (Url(PurePosixPath(info.path)) for info in self._list(recursive=False))

    def glob(self, pattern: str) -> Iterator["Url"]:
        """The pattern is for one name."""
        return (child for child in self.iterdir() if child.key.match(pattern))

    def files(self) -> dict["Url", Listed]:
        """All that are under this folder, at any depth, or this file alone."""
        own = self._call(lambda store, key: store.get_file_info(key))
        infos = [own] if own.is_file else [info for info in self._list(recursive=True) if info.is_file]
        return {Url(PurePosixPath(info.path)): Listed(info.size, info.mtime.timestamp()) for info in infos}

    def read_bytes(self) -> bytes:
        def read(store: Any, key: str) -> bytes:
            with store.open_input_file(key) as file:
                return file.read()

        return self._call(read)

    def write_bytes(self, data: bytes) -> None:
        """An object appears whole or not at all."""

        def write(store: Any, key: str) -> None:
            with store.open_output_stream(key, compression=None) as file:
                file.write(data)

        self._change(write)

    def mkdir(self, parents: bool = True, exist_ok: bool = False) -> None:
        """A store has no folders, so this matters only to claim a name."""
        if not exist_ok:
            if self.exists():
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self))
            self._call(lambda store, key: store.create_dir(key))

    def remove(self) -> None:
        """A file, or a folder with all that is in it. It need not exist."""

        def remove(store: Any, key: str) -> None:
            if (kind := store.get_file_info(key).type.name) != "NotFound":
                (store.delete_file if kind == "File" else store.delete_dir)(key)

        self._change(remove)

    def download(self, folder: Path, is_wanted: Callable[[str], bool] = lambda name: True) -> Path:
        """Brings a copy under `folder` up to date, once for all the processes of a node, and returns it."""
        files = {folder / url.key: (url, listed) for url, listed in self.files().items()}
        for gone in [path for path in (folder / self.key).rglob("[!.]*") if path.is_file() and path not in files]:
            gone.unlink(missing_ok=True)
        for path, (url, listed) in files.items():
            if is_wanted(str(url.key.relative_to(self.key))):
                url._update(path, listed)
        return folder / self.key

    def _update(self, path: Path, listed: Listed) -> None:
        def copy(store: Any, key: str) -> None:
            with store.open_input_file(key) as source, partial.open("wb") as file:
                shutil.copyfileobj(source, file, 2**26)

        partial = path.with_name(f".{path.name}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.with_name(f".{path.name}.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not path.exists() or Listed(path.stat().st_size, path.stat().st_mtime) != listed:
                    self._call(copy)
                    os.utime(partial, (listed.modified, listed.modified))
                    partial.replace(path)
        except OSError as error:
            raise RunError(f"cannot copy {self} to {path}: {error.strerror}. XDG_CACHE_HOME sets that place") from None

    def _list(self, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self._call(lambda store, key: store.get_file_info(FileSelector(key, True, recursive)))

    def _call(self, action: Callable[[Any, str], T]) -> T:
        return patiently(lambda: action(_file_system(self.key.parts[0]), str(self.key)), self)

    def _change(self, action: Callable[[Any, str], None]) -> None:
        """The guard is asked at each try, as the run may have a new writer by the end of an outage."""

        def guarded(store: Any, key: str) -> None:
            for guard in list(guards):
                guard(self)
            action(store, key)

        self._call(guarded)


Location = Path | Url
guards: set[Callable[[Url], None]] = set()  # each raises if this process may not write or remove what is there


@cache
def _file_system(bucket: str) -> Any:
    from pyarrow.fs import FileSystem, S3FileSystem  # here, so that a mistake in a config does not wait for it

    return S3FileSystem(
        region=FileSystem.from_uri(f"s3://{bucket}")[0].region,
        endpoint_override=os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
        allow_delayed_open=True,  # a small file then takes one request
        request_timeout=30,  # a write that is given up on may yet land, over a later one. The default is 3 s
    )


def location(text: "str | Location") -> Location:
    return Url.parse(text) or expanded(str(text))


def expanded(path: str | Path) -> Path:
    """With `~` as a shell reads it: the name of no user stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_within(inner: Location, outer: Location) -> bool:
    return PurePosixPath(str(inner)).is_relative_to(str(outer))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "verbatim", "s3")


def local(place: "str | Location", is_wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """The path itself, or this node's copy of what is at a URL."""
    return url.download(cache_folder(), is_wanted) if (url := Url.parse(place)) else Path(str(place))
