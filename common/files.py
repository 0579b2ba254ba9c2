"""Writes that survive a crash: a file or folder appears whole or not at all.

On a file system it is made under another name, and renamed. Object storage has no renaming. There a file is whole by
itself, and a folder that must be whole counts only once it has its manifest, which is written last and removed first.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from common.urls import Location, Url

MANIFEST = "manifest.json"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a place to make a file, or a folder of files that have been synced, which then becomes `path`."""
    partial = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def unfinished(folder: Location) -> Location:
    """Where its files go until it is published."""
    return folder if isinstance(folder, Url) else folder.with_name(f".{folder.name}.partial")


def publish(partial: Location, path: Location) -> None:
    if isinstance(partial, Path) and isinstance(path, Path):
        sync(partial)
        partial.replace(path)
        sync(path.parent)


def is_whole(folder: Location) -> bool:
    return (folder / MANIFEST).is_file() if isinstance(folder, Url) else folder.is_dir()


def write_atomically(path: Location, data: bytes) -> None:
    if isinstance(path, Url):
        path.write_bytes(data)
        return
    with atomically(path) as partial:
        partial.write_bytes(data)


def files_in(folder: Location) -> list[PurePosixPath]:
    """At any depth, and relative to the folder."""
    if isinstance(folder, Url):
        return [file.key.relative_to(folder.key) for file in folder.files()]
    return [PurePosixPath(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]


def copy_folder(source: Location, target: Location) -> None:
    remove(partial := unfinished(target))
    for name in sorted(files_in(source), key=lambda name: str(name) == MANIFEST):
        write_atomically(partial / name, (source / name).read_bytes())
    publish(partial, target)


def discard(folder: Location) -> None:
    """Removes it so that a crash leaves no part of it that counts."""
    if isinstance(folder, Url):
        (folder / MANIFEST).remove()
    else:
        folder = folder.rename(str(unfinished(folder)))
    remove(folder)


def sha256(path: Location) -> str:
    if isinstance(path, Url):
        return hashlib.sha256(path.read_bytes()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Location) -> None:
    if isinstance(path, Url):
        path.remove()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
