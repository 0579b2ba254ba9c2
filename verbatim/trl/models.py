"""A script's model is an object, and a run's processes read files. This takes weights from one to the other."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from common.config import ModelConfig
from common.errors import InputError, RunError
from common.model.adapters import load_lora, lora_tensors
from common.model.downloads import commit_of
from common.model.hub import read_model_config, reading
from common.model.loading import Model, without_wrapper
from common.model.source import ADAPTER_FILE, Source
from common.model.vocabulary_files import side_of
from common.model.wrappers import auto_class

ON_THE_CPU = {"device_map": None, "attn_implementation": None, "use_kernels": False, "use_safetensors": True}
VOLATILE = {"dtype", "use_cache", "pad_token_id", "_name_or_path"}  # keys of a config that change no logit


def read(files: ModelConfig, loader: Any = None, **options: Any) -> Any:
    """The model, or what the loader loads."""
    loader, plain = (loader, {}) if loader else (auto_class(read_model_config(files)), ON_THE_CPU)
    with reading(files) as own:
        own |= {"local_files_only": options.get("local_files_only", False)} if plain else {}  # it fetches the weights
        return loader.from_pretrained(files.name, **options | own | plain)


def as_files(model: Model, tokenizer: Any, origin: ModelConfig, folder: Path) -> dict[str, Any]:
    """The settings that name this model. What differs from the files that it came from is written to the folder."""
    _require_plain(model)
    with suppress(InputError, RunError):  # the object is enough, if its files are gone
        origin = origin.model_copy(update={"revision": commit_of(origin.name, origin.revision, {})})
    if not _is_stored(model, tokenizer, origin):
        origin = ModelConfig(name=str(folder / "model"))
        without_wrapper(model).save_pretrained(origin.name, state_dict=_base_weights(model))
        tokenizer.save_pretrained(origin.name)
    if not isinstance(model, PeftModel):
        return {"name": origin.name, "revision": origin.revision, "lora": None}
    config = replace(model.active_peft_config, base_model_name_or_path=origin.name, revision=origin.revision)
    config.save_pretrained(str(adapter := folder / "adapter"))
    save_file({name: tensor.detach().cpu() for name, tensor in lora_tensors(model).items()}, adapter / ADAPTER_FILE)
    return {"name": str(adapter), "lora": _lora(config)}


def as_resumed(model: Model, tokenizer: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint replaces all that trains, so only what is frozen has to be as it was."""
    _require_plain(model)
    config = model.active_peft_config if isinstance(model, PeftModel) else None
    if config and not _is_stored(model, tokenizer, base := Source.of(ModelConfig.model_validate(stored)).base):
        raise InputError(f"resume_from_checkpoint: that run was on {base.name}, whose weights or tokenizer differ")
    return {"name": stored["name"], "revision": stored["revision"], "lora": config and _lora(config)}


def load_checkpoint(model: Model, checkpoint: Path) -> None:
    """In place, as the script may hold the object under a name of its own."""
    if isinstance(model, PeftModel):
        load_lora(model, load_file(checkpoint / ADAPTER_FILE))
    else:
        model.load_state_dict(type(model).from_pretrained(checkpoint, dtype="auto").state_dict())


def _lora(config: Any) -> dict[str, Any]:
    return {"rank": config.r, "alpha": config.lora_alpha, "experts": bool(config.target_parameters)}


def _require_plain(model: Model) -> None:
    """Files hold a config and weights, but no layers of the user's own, and no choice of what is frozen."""
    base, is_adapted = without_wrapper(model), isinstance(model, PeftModel)
    with torch.device("meta"):
        plain = auto_class(base.config).from_config(deepcopy(base.config), trust_remote_code=bool(base._auto_class))
    layers = {name.replace(".base_layer", ""): type(layer) for name, layer in base.named_modules()}  # the innermost
    if odd := [name or "its class" for name, layer in plain.named_modules() if layers.get(name) is not type(layer)]:
        raise InputError(f"model: {odd[0]} is not what AutoModelForCausalLM builds, as the run will. Pass the name")
    if is_adapted and (list(model.peft_config) != ["default"] or any(map(side_of, lora_tensors(model)))):
        raise InputError("model: it must have one adapter, 'default', without the embedding or head in target_modules")
    if odd := [name for name, p in model.named_parameters() if p.requires_grad != (".lora_" in name or not is_adapted)]:
        raise InputError(f"model: change requires_grad of {odd[0]}, as either all weights or a whole adapter trains")


def _is_stored(model: Model, tokenizer: Any, files: ModelConfig) -> bool:
    """Whether these files hold this very tokenizer, and this model but for its adapter."""
    with suppress(InputError, RunError):  # they may be gone or out of reach, or be pickles
        stored = read(files, dtype="auto", local_files_only=True)
        own, theirs = _base_weights(model), stored.state_dict()
        is_alike = _description(without_wrapper(model), tokenizer) == _description(stored, read(files, AutoTokenizer))
        return is_alike and own.keys() == theirs.keys() and all(t.equal(theirs[n].to(t)) for n, t in own.items())
    return False


def _base_weights(model: Model) -> dict[str, torch.Tensor]:
    weights = without_wrapper(model).state_dict()
    return {name.replace(".base_layer", ""): tensor for name, tensor in weights.items() if ".lora_" not in name}


def _description(model: Model, tokenizer: Any) -> tuple[object, ...]:
    """All but the weights that decides which IDs a prompt gets, their logits, and where sampling stops."""
    text = model.config.to_json_string(use_diff=False)
    config = json.loads(text, object_hook=lambda part: {key: part[key] for key in part.keys() - VOLATILE})
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    templates = tokenizer.chat_template, getattr(tokenizer, "response_template", None)
    return config, model.generation_config.eos_token_id, backend, templates, tokenizer.bos_token, tokenizer.eos_token
