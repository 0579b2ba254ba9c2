"""A checkpoint is one folder: the weights, the optimiser, the tokenizer, and a manifest of their hashes."""

from pathlib import Path

from safetensors.torch import save_file

from common.errors import InputError
from common.files import atomically
from common.frozen import FrozenTokenizer
from common.manifest import Manifest
from common.models import Model
from common.source import OPTIMIZER_FILE
from learner.optimizer import Optimizer
from learner.weights import save_weights


def save(
    folder: Path, step: int, model: Model, optimizer: Optimizer | None, tokenizer: FrozenTokenizer, base: str
) -> None:
    with atomically(folder) as partial:
        partial.mkdir()
        save_weights(model, partial)
        if optimizer:
            save_file(optimizer.state(), partial / OPTIMIZER_FILE)
        tokenizer.write(partial)
        Manifest(step, tokenizer.fingerprint, base).write(partial)


def verify(folder: Path, tokenizer: FrozenTokenizer, base: str) -> int:
    """The checkpoint's step, if it is whole and belongs to this tokenizer and this base model."""
    manifest = Manifest.verified(folder)
    tokenizer.require_same(FrozenTokenizer.read(folder), f"the checkpoint {folder}")
    if manifest.base_model != base:
        raise InputError(f"{folder} was trained from other weights than model.name has now; use another run.dir")
    return manifest.step
