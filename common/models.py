"""Loads a model the same way for the learner and for the torch engine."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common.config import ModelConfig
from common.cpu_linear import use_onednn
from common.errors import InputError, RunError
from common.hub import read_model_config, reading

ADAPTER_FILE = "adapter_model.safetensors"

# A causal language model of transformers, or PEFT's wrapper round one. Their attributes are dynamic.
Model = Any


def load_model(model: ModelConfig, dtype: torch.dtype, device: str, max_length: int) -> Model:
    """The model in eval mode, where it stays: dropout would part the learner from the sampler."""
    config = read_model_config(model)
    text = config.get_text_config()

    # For LongRoPE, transformers picks its factors by each batch's length, and vLLM once by the run's limit.
    rope = getattr(text, "rope_parameters", None) or {}
    short_factor = rope.get("short_factor")
    if short_factor and max_length > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]

    with reading(model) as options:
        result: Any = AutoModelForCausalLM.from_pretrained(
            model.name,
            config=config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,  # the alternative is a pickle
            attn_implementation="eager" if getattr(text, "attn_logit_softcapping", None) else None,  # SDPA cannot cap
            output_loading_info=True,
            **options,
        )
    loaded, report = result
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.name: {model.name} has no weights for {', '.join(missing[:5])}; they would be random")
    if short_factor:  # the frequencies are computed by now, and a saved config must be the original
        loaded.config.get_text_config().rope_parameters["short_factor"] = short_factor
    if device == "cpu" and dtype == torch.float32:
        use_onednn(loaded)
    return loaded.eval()


def without_wrapper(model: Model) -> Model:
    """The transformers model inside PEFT's wrapper, with the adapter's layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def adapter_tensors(model: Model) -> dict[str, torch.Tensor]:
    """The adapter's own storage, under its names in PEFT's files. PEFT's own function is too slow for every step."""
    return {name.replace(".default.", "."): p.detach() for name, p in model.named_parameters() if ".lora_" in name}


def load_adapter(model: Model, folder: Path) -> None:
    saved, own = load_file(folder / ADAPTER_FILE), adapter_tensors(model)
    if odd := saved.keys() ^ own.keys():
        raise RunError(f"the adapter in {folder} does not fit the model, for example at {min(odd)}")
    for name, tensor in own.items():
        tensor.copy_(saved[name])
