"""A model's embedding and head as they lie in its safetensors files, so that the rest need not be loaded."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from common.config import ModelConfig
from common.errors import InputError
from common.model.downloads import fetch
from common.model.hub import read_model_config, reading
from common.model.weight_files import INDEX, weight_files

Side = Literal["input", "output"]
Rows = dict[Side, dict[int, Tensor]]  # by token ID; a tied head has none of its own
# Gemma 4 has a second table with a row for each token, and a key of its config for their number. It grows with the
# embedding, but holds no tag's rows. Gemma 3n's is shorter than the vocabulary, and is not read for the IDs beyond it.
PER_LAYER_TABLE, PER_LAYER_ROWS = "embed_tokens_per_layer", "vocab_size_per_layer_input"


def side_of(name: str) -> Side | None:
    """Whether a tensor of this name belongs to the embedding, the head, or neither."""
    if re.search(r"\.\d+\.", name) or PER_LAYER_TABLE in name:
        return None
    if re.search(r"(^|\.)(lm_head|embed_out|output)\.", name):
        return "output"
    return "input" if re.search(r"embed|(^|\.)wte\.", name) else None


def grown(tensor: Tensor, rows: int) -> Tensor:
    """New rows are the mean row, whose logit is an ordinary one."""
    mean = tensor.mean(0, keepdim=True, dtype=torch.float32).to(tensor.dtype)
    return torch.cat([tensor, mean.expand(rows - len(tensor), *tensor.shape[1:])])


def claims_tie(model: ModelConfig) -> bool:
    config = read_model_config(model)
    return any(getattr(part, "tie_word_embeddings", False) for part in (config, config.get_text_config()))


def is_tied(model: ModelConfig) -> bool:
    """As transformers decides it: two different matrices stay apart, whatever the config claims."""
    if not claims_tie(model):
        return False
    matrices = read_matrices(model)
    return "output" not in matrices or torch.equal(matrices["input"], matrices["output"])


def read_matrices(model: ModelConfig) -> dict[Side, Tensor]:
    """The embedding, and the head if the files hold one."""
    matrices: dict[Side, Tensor] = {}
    for path, name in _vocabulary_tensors(model):
        with safe_open(path, "pt") as file:
            if (side := side_of(name)) and (tensor := file.get_tensor(name)).ndim == 2:
                matrices.setdefault(side, tensor)
    if not matrices:
        raise InputError(f"{model.name}: no embedding in its files has as many rows as its config's vocab_size")
    if "input" not in matrices:  # of two tied matrices, either may be the one that was saved
        return {"input": matrices["output"]}
    return matrices


def write_grown(model: ModelConfig, rows: int, folder: Path) -> None:
    """The model with more rows. Files that do not change are linked, not copied."""
    changing = list(_vocabulary_tensors(model)) if rows > read_model_config(model).get_text_config().vocab_size else []
    for path in weight_files(model):
        if names := [name for holder, name in changing if holder == path]:
            tensors = load_file(path)
            tensors |= {name: grown(tensors[name], rows) for name in names}
            save_file(tensors, folder / path.name, {"format": "pt"})
        else:
            (folder / path.name).symlink_to(path.resolve())
    config_file = fetch(model, "config.json")
    assert config_file, "the config was read above"
    code = list(config_file.parent.glob("*.py")) if model.trust_remote_code else []
    for path in filter(None, [fetch(model, INDEX), *code]):
        (folder / path.name).symlink_to(path.resolve())
    config, text = json.loads(config_file.read_bytes()), read_model_config(model).get_text_config()
    sizes = [key for key in ("vocab_size", PER_LAYER_ROWS) if getattr(text, key, None) == text.vocab_size]
    config.get("text_config", config).update(dict.fromkeys(sizes, rows))
    (folder / "config.json").write_text(json.dumps(config))


def _vocabulary_tensors(model: ModelConfig) -> Iterator[tuple[Path, str]]:
    rows = read_model_config(model).get_text_config().vocab_size
    for path in weight_files(model):
        with reading(model), safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118  # not a dict
        tables = [name for name in shapes if side_of(name) or PER_LAYER_TABLE in name]
        yield from ((path, name) for name in tables if shapes[name][:1] == [rows])
