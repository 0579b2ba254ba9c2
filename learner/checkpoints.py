"""A checkpoint is one folder: the weights, the optimiser, the frozen tokenizer, and a manifest of their hashes."""

import json
from pathlib import Path

from safetensors.torch import save_file

from common import frozen
from common.errors import InputError
from common.files import atomically, sha256
from common.frozen import FrozenTokenizer
from common.models import Model
from learner.optimizer import Optimizer
from learner.weights import save_weights

FORMAT = 1
MANIFEST = "manifest.json"
# Not `.safetensors`, or vLLM would read it as part of the model.
OPTIMIZER_FILE = "optimizer.state"


def save(folder: Path, step: int, model: Model, optimizer: Optimizer, tokenizer: FrozenTokenizer, base: str) -> None:
    with atomically(folder) as partial:
        partial.mkdir()
        save_weights(model, partial)
        save_file(optimizer.state(), partial / OPTIMIZER_FILE)
        (partial / frozen.FILE_NAME).write_bytes(tokenizer.data)
        manifest = {
            "format": FORMAT,
            "step": step,
            "fingerprint": tokenizer.fingerprint,
            "base_model": base,
            "files": {path.name: sha256(path) for path in sorted(partial.iterdir())},
        }
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))


def verify(folder: Path, tokenizer: FrozenTokenizer, base: str) -> int:
    """The checkpoint's step, if it is whole and belongs to this tokenizer and this base model."""
    remedy = "Move this checkpoint out of the folder to resume from the one before it"
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise InputError(f"{folder}: format {manifest['format']} is newer than this release reads")
        for name, expected in manifest["files"].items():
            if sha256(folder / name) != expected:
                raise InputError(f"{folder / name} is damaged: its hash is not the one that was saved. {remedy}")
        step, saved_base = manifest["step"], manifest["base_model"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged: {error}. {remedy}") from None
    tokenizer.require_same(FrozenTokenizer.read(folder), f"the checkpoint {folder}")
    if saved_base != base:
        raise InputError(f"{folder} was trained from other weights than model.name has now; use another run.dir")
    return step
