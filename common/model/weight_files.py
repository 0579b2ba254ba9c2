"""A model's safetensors files, in a folder or from the hub."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open

from common.config import ModelConfig
from common.model.downloads import fetch, name_here
from common.model.hub import reading

INDEX = "model.safetensors.index.json"


def weight_files(model: ModelConfig) -> list[Path]:
    index = fetch(model, INDEX)
    with reading(model):
        names = set(json.loads(index.read_bytes()).get("weight_map", {}).values()) if index else set()
        paths = {name: fetch(model, name) for name in sorted(names or ["model.safetensors"])}
        if missing := [name for name, path in paths.items() if not path]:
            raise OSError(f"It has no file {missing[0]}")
    return list(filter(None, paths.values()))


def fetched(model: ModelConfig) -> str:
    """The model's folder on this node, with its weights in it."""
    name_here(model)
    return model.name if Path(model.name).is_dir() else str(weight_files(model)[0].parent)


def is_stored_in_bf16(model: ModelConfig) -> bool:
    with reading(model), safe_open(weight_files(model)[0], "pt") as file:
        return any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys())  # noqa: SIM118  # not a dict


def digest(model: ModelConfig) -> str:
    """Tells one base model from another by a sample of every tensor, however they are named, sharded or rounded."""
    hashes = set()
    for path in weight_files(model):
        with reading(model), safe_open(path, "pt") as file:
            for values in (file.get_tensor(name).flatten() for name in file.keys()):  # noqa: SIM118  # not a dict
                sample = values[:: max(1, len(values) // 1021)].to(torch.bfloat16).float()
                hashes.add(hashlib.sha256(sample.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(hashes))).hexdigest()
