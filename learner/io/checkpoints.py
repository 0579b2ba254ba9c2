"""A checkpoint is one folder: the weights, the optimiser, the tokenizer, and a manifest of their hashes.

Its files hold whole tensors, so transformers and PEFT load it, and so do any number of ranks. The ranks share the
writing of the files, and each reads only its own rows back.
"""

import hashlib
import zlib
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from common.errors import InputError
from common.files import atomically, partial_path, sync
from common.model import manifest
from common.model.manifest import Manifest
from common.tokenizer.frozen import FrozenTokenizer
from learner.io.weights import Content, Files, as_bytes, on_cpu
from learner.model.sharding import Ranks


def save(folder: Path, step: int, files: Files, tokenizer: FrozenTokenizer, base: str, ranks: Ranks) -> None:
    with nullcontext(partial_path(folder)) if ranks.index else atomically(folder) as partial:
        if not ranks.index:
            partial.mkdir()
        ranks.gather(None)
        hashes: dict[str, str] = {}
        own: list[tuple[str, Content]] = []
        for number, (name, content) in enumerate(chain(files, tokenizer.files().items())):
            if number % ranks.count == ranks.index:
                own.append((name, on_cpu(content)))
            del content  # before the next is gathered
            if number % ranks.count == ranks.count - 1:  # each has one, so all write at once
                hashes |= _write(partial, own)
        hashes |= _write(partial, own)
        hashes = {name: digest for part in ranks.gather(hashes) for name, digest in part.items()}
        if not ranks.index:
            _write(partial, [(manifest.FILE_NAME, Manifest(step, tokenizer.fingerprint, base).with_hashes(hashes))])


def verify(folder: Path, tokenizer: FrozenTokenizer, base: str, ranks: Ranks) -> int:
    """The checkpoint's step, if it is whole and belongs to this tokenizer and this base model."""
    saved = Manifest.verified(folder, lambda name: zlib.crc32(name.encode()) % ranks.count == ranks.index)
    ranks.gather(None)  # nobody reads a file before it has been checked
    tokenizer.require_same(FrozenTokenizer.read(folder), f"the checkpoint {folder}")
    if saved.base_model != base:
        raise InputError(f"{folder} was trained from other weights than model.name has now; use another run.dir")
    return saved.step


def _write(folder: Path, files: list[tuple[str, Content]]) -> dict[str, str]:
    """Empties the list. Returns the hashes."""
    hashes = {}
    while files:
        name, content = files.pop()
        (folder / name).write_bytes(data := as_bytes(content))
        sync(folder / name)
        hashes[name] = hashlib.sha256(data).hexdigest()
    return hashes
