"""A checkpoint is one folder: the weights, the optimiser, the tokenizer, and a manifest of their hashes.

Its files hold whole tensors, so transformers and PEFT load it, and so do any number of ranks. The ranks share the
writing of the files, and each reads only its own rows back.
"""

import hashlib
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common.errors import DamagedError, InputError
from common.files import unfinished, write_atomically
from common.model.manifest import Manifest
from common.tokenizer.frozen import FrozenTokenizer
from common.urls import Location, Url, cache_folder
from learner.io.weights import Content, Files, as_bytes, host_copy
from learner.io.writer import Writer
from learner.model.sharding import Ranks


@dataclass(frozen=True)
class Share:
    """One rank's files of a checkpoint, which may still be on their way."""

    manifest: Manifest
    hashes: dict[str, Future[str]]

    def written(self) -> dict[str, str]:
        wait(self.hashes.values())  # so that nothing is written after a failure has been reported
        return {name: future.result() for name, future in self.hashes.items()}


def write(folder: Location, manifest: Manifest, files: Files, ranks: Ranks, writer: Writer) -> Share:
    """Copies this rank's share of the files to host memory, and hands it to the writer."""
    hashes, own = {}, list[tuple[str, Content]]()

    def hand_over() -> None:
        while own:
            name, content = own.pop()
            size = len(content) if isinstance(content, bytes) else sum(tensor.nbytes for tensor in content.values())
            hashes[name] = writer.submit(partial(_write, unfinished(folder) / name, content), size)

    for number, (name, content) in enumerate(files):
        if number % ranks.count == ranks.index:
            own.append((name, host_copy(content)))
        del content  # before the next is gathered
        if number % ranks.count == ranks.count - 1:  # each has one, so those with a full buffer wait at the same time
            hand_over()
    hand_over()
    return Share(manifest, hashes)


@contextmanager
def on_this_node(folder: Location | None, ranks: Ranks) -> Iterator[Path | None]:
    """A checkpoint in object storage is downloaded once for each node, and kept only until all ranks have read it."""
    if not isinstance(folder, Url):
        yield folder
        return
    try:
        yield (copy := folder.download(cache_folder() / ".resumed"))
    except DamagedError as error:
        if error.folder != copy:
            raise
        shutil.rmtree(copy, ignore_errors=True)
        raise DamagedError(str(error).replace(str(copy), str(folder)), folder) from None
    ranks.gather(None)
    shutil.rmtree(copy, ignore_errors=True)


def verify(folder: Path, tokenizer: FrozenTokenizer, base: str, ranks: Ranks) -> int:
    """The checkpoint's step, if it is whole and belongs to this tokenizer and this base model."""
    saved = Manifest.verified(folder, lambda name: zlib.crc32(name.encode()) % ranks.count == ranks.index)
    ranks.gather(None)  # nobody reads a file before it has been checked
    tokenizer.require_same(FrozenTokenizer.read(folder), f"the checkpoint {folder}")
    if saved.base_model != base:
        raise InputError(f"{folder} was trained from other weights than model.name has now; use another run.dir")
    return saved.step


def _write(path: Location, content: Content) -> str:
    write_atomically(path, data := as_bytes(content))
    return hashlib.sha256(data).hexdigest()
