"""Builds the trainable model, and writes what trains as a folder that PEFT, transformers or an engine reads."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from common.adapters import PREFIX, ROWS_SUFFIX, Adapter, load_lora, lora_tensors
from common.config import ModelConfig
from common.errors import InputError
from common.frozen import FrozenTokenizer
from common.models import Model, grow
from common.source import ADAPTER_FILE, Source
from learner.tag_rows import TagRows, start_rows

SHARD_SIZE = "512MB"


def make_trainable(model: Model, source: Source, tokenizer: FrozenTokenizer, seed: int) -> Model:
    """The base model as a stage starts from it: with rows for the tags, and a new or an inherited adapter."""
    tags = tokenizer.tags
    grow(model, tokenizer.rows_needed)
    inherited = source.frozen()
    if not (inherited and inherited.fingerprint == tokenizer.fingerprint):  # else they were new in an earlier stage
        start_rows(model, {tags[tag]: pieces for tag, pieces in tokenizer.fields()["new_tags"].items()})
    if not source.model.lora:
        return model
    rows = TagRows(model, tokenizer.row_ids) if tokenizer.row_ids else None
    adapter = Adapter.read(source, tokenizer.row_ids) if source.adapter else None
    model = add_lora(model, source.base, seed, adapter)
    model.tag_rows = rows
    if adapter:
        load_adapter(model, adapter)
    return model


def add_lora(model: Model, settings: ModelConfig, seed: int, like: Adapter | None = None) -> Model:
    lora = settings.lora
    assert lora
    torch.manual_seed(seed)
    if like:
        config = like.config
    else:
        targets = _target_layers(model, lora.targets)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.effective_alpha, target_modules=targets
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it for GPT-2
            # The adapter is fp32 whatever the base is.
            return peft.get_peft_model(model, config, revision=settings.revision).eval()
    except ValueError as error:
        raise InputError(f"{'the adapter does not fit its base model' if like else 'model.lora'}: {error}") from None


def _target_layers(model: Model, targets: list[str] | None) -> list[str]:
    """The text decoder's linear layers. vLLM refuses the vision towers and fused experts of PEFT's "all-linear"."""
    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = [name for name, m in model.named_modules() if m in decoder and isinstance(m, torch.nn.Linear | Conv1D)]
    matches = {target: [name for name in linear if f".{name}".endswith(f".{target}")] for target in targets or []}
    for target, names in matches.items():
        if not names:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linear))
            raise InputError(f"model.lora.targets: the decoder has no linear layer called {target!r}; it has {known}")
    return [name for names in matches.values() for name in names] or linear


def load_adapter(model: Model, adapter: Adapter) -> None:
    load_lora(model, adapter.lora)
    if model.tag_rows:
        model.tag_rows.load(adapter.rows)


def trainable_copy(model: Model) -> dict[torch.nn.Parameter, Tensor]:
    return {parameter: parameter.detach().clone() for parameter in model.parameters() if parameter.requires_grad}


@contextmanager
def swapped(values: Mapping[torch.nn.Parameter, Tensor]) -> Iterator[None]:
    """The parameters have these values for a while. Nothing is copied."""
    own = {parameter: parameter.data for parameter in values}
    try:
        for parameter, value in values.items():
            parameter.data = value
        yield
    finally:
        for parameter, value in own.items():
            parameter.data = value


def save_for_engines(model: Model, folder: Path, dtype: torch.dtype) -> None:
    if isinstance(model, peft.PeftModel):
        rows = model.tag_rows.rows() if model.tag_rows else {}
        Adapter(_lora_config(model), lora_tensors(model), rows).write_for_engine(folder)
    else:
        _save_whole(model, folder, dtype)


def save_weights(model: Model, folder: Path) -> None:
    if not isinstance(model, peft.PeftModel):
        _save_whole(model, folder, torch.float32)
        return
    config, tensors = copy(_lora_config(model)), lora_tensors(model)
    if rows := model.tag_rows:
        config.trainable_token_indices = {name: rows.ids.tolist() for name in rows.layer_names.values()}
        tensors |= {
            PREFIX + name + ROWS_SUFFIX: rows.matrices[side].detach() for side, name in rows.layer_names.items()
        }
    config.save_pretrained(str(folder))
    save_file(tensors, folder / ADAPTER_FILE)


def _lora_config(model: Model) -> peft.LoraConfig:
    return model.peft_config["default"]


def _save_whole(model: Model, folder: Path, dtype: torch.dtype) -> None:
    # Tied weights must stay one tensor, or the folder would hold them as two.
    copies: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to("cpu", dtype if tensor.requires_grad else tensor.dtype)
        state[name] = copies[id(tensor)]
    model.save_pretrained(folder, state_dict=state, max_shard_size=SHARD_SIZE)
