"""What trains, as the files of a PEFT adapter or of a transformers model.

They are made one at a time, so that no process ever holds a whole large model. Every rank must read to the end.
"""

import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy, deepcopy
from itertools import groupby
from pathlib import Path

import numpy as np
import peft
import torch
from safetensors.torch import save
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from common.model.adapters import PREFIX, ROWS_SUFFIX, Adapter, lora_tensors
from common.model.loading import Model
from common.model.source import ADAPTER_FILE
from common.model.weight_files import INDEX
from learner.model.sharding import whole

BUCKET_BYTES = 2**28

Content = bytes | dict[str, Tensor]  # tensors become bytes only on the rank that needs them
Files = Iterator[tuple[str, Content]]


def host_copy(content: Content) -> Content:
    """Later steps do not change it."""
    if isinstance(content, bytes):
        return content
    return {name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in content.items()}


def as_bytes(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    return save({name: tensor.cpu().contiguous() for name, tensor in content.items()}, {"format": "pt"})


def for_engines(model: Model, dtype: torch.dtype) -> Files:
    if not isinstance(model, peft.PeftModel):
        yield from _model_files(model, dtype)
        return
    tags, rows = model.tag_rows, {}
    if tags:
        rows = {
            side: dict(zip(tags.ids.tolist(), whole(matrix), strict=True)) for side, matrix in tags.matrices.items()
        }
    adapter = Adapter(_lora_config(model), _whole(lora_tensors(model), dtype), rows)
    yield from _written_by(adapter.config.save_pretrained)
    yield from adapter.files_for_engine().items()


def for_checkpoint(model: Model) -> Files:
    if not isinstance(model, peft.PeftModel):
        yield from _model_files(model, torch.float32)
        return
    config, tensors = copy(_lora_config(model)), lora_tensors(model)
    if rows := model.tag_rows:
        config.trainable_token_indices = {name: rows.ids.tolist() for name in rows.layer_names.values()}
        tensors |= {PREFIX + name + ROWS_SUFFIX: rows.matrices[side] for side, name in rows.layer_names.items()}
    yield from _written_by(config.save_pretrained)
    yield ADAPTER_FILE, _whole(tensors)


def in_files(
    tensors: Mapping[str, Tensor], stem: str, suffix: str, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """A layer is never split between files, as an architecture may store several of its tensors as one."""
    files: list[dict[str, Tensor]] = [{}]
    size = 0
    for _, layer in groupby(tensors, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        part = {name: tensors[name] for name in layer}
        added = sum(tensor.numel() * (dtype or tensor.dtype).itemsize for tensor in part.values())
        if size and size + added > BUCKET_BYTES:
            files.append({})
            size = 0
        files[-1] |= part
        size += added
    for number, part in enumerate(files, 1):
        yield f"{stem}-{number:05d}-of-{len(files):05d}{suffix}" if files[1:] else stem + suffix, _whole(part, dtype)


def model_tensors(model: Model, dtype: torch.dtype) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Under the names that they have in the architecture's own files. Tied weights appear once."""
    first_names = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = dict(reversed(first_names.values()))
    for name, tensors in in_files(state, "model", ".safetensors", dtype):
        yield name, revert_weight_conversion(model, tensors)


def in_buckets(files: Iterable[tuple[str, Content]]) -> Iterator[tuple[list[tuple[str, np.ndarray]], bool]]:
    """Pieces of the files, with at most `BUCKET_BYTES` together, and whether they are the last."""
    pieces: list[tuple[str, np.ndarray]] = []
    room = BUCKET_BYTES
    for name, content in files:
        rest = np.frombuffer(as_bytes(content), np.uint8)  # which receivers read from the object store without a copy
        while len(rest) > room:
            yield [*pieces, (name, rest[:room])], False
            pieces, rest, room = [], rest[room:], BUCKET_BYTES
        pieces.append((name, rest))
        room -= len(rest)
    yield pieces, True


def _model_files(model: Model, dtype: torch.dtype) -> Files:
    places: dict[str, str] = {}
    for name, tensors in model_tensors(model, dtype):
        places |= dict.fromkeys(tensors, name)
        yield name, tensors
    if len(set(places.values())) > 1:
        yield INDEX, json.dumps({"metadata": {}, "weight_map": places}, indent=2).encode()

    def write_settings(folder: str) -> None:
        config = deepcopy(model.config)
        config.dtype, config.architectures = dtype, [type(model).__name__]
        if model._auto_class:
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))

    yield from _written_by(write_settings)


def _lora_config(model: Model) -> peft.LoraConfig:
    return model.peft_config["default"]


def _whole(tensors: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
    """What does not train, such as a router's bias in fp32, keeps its dtype."""
    return {name: whole(tensor, dtype if tensor.requires_grad else None) for name, tensor in tensors.items()}


def _written_by(write: Callable[[str], object]) -> list[tuple[str, Content]]:
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return [(path.name, path.read_bytes()) for path in sorted(Path(folder).iterdir())]
