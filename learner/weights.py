"""Builds the trainable model, and writes what trains as a folder that PEFT or transformers reads."""

import hashlib
import warnings
from pathlib import Path

import peft
import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from common.config import LoraConfig
from common.errors import InputError
from common.models import ADAPTER_FILE, Model, adapter_tensors

SHARD_SIZE = "512MB"


def add_lora(model: Model, lora: LoraConfig, seed: int) -> Model:
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.effective_alpha,
        target_modules=_target_layers(model, lora.targets),
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it for GPT-2
            return peft.get_peft_model(model, config).eval()  # the adapter is fp32 whatever the base is
    except ValueError as error:
        raise InputError(f"model.lora: {error}") from None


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


def save_weights(model: Model, folder: Path, dtype: torch.dtype = torch.float32) -> None:
    if isinstance(model, peft.PeftModel):
        model.peft_config["default"].save_pretrained(str(folder))
        save_file(adapter_tensors(model), folder / ADAPTER_FILE)
        return
    # Tied weights must stay one tensor, or the folder would hold them as two.
    copies: dict[int, torch.Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().to("cpu", dtype if tensor.requires_grad else tensor.dtype)
        state[name] = copies[id(tensor)]
    model.save_pretrained(folder, state_dict=state, max_shard_size=SHARD_SIZE)


def digest(model: Model) -> str:
    """Tells one base model from another by a sample of every weight, whatever dtype it was loaded in."""
    result = hashlib.sha256()
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        sample = values[:: max(1, len(values) // 1021)].to(torch.bfloat16).float().cpu()
        result.update(hashlib.sha256(sample.numpy().tobytes()).digest())
    return result.hexdigest()
