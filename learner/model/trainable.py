"""Builds the trainable model, as a stage starts from it or as a checkpoint has it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from common.config import ModelConfig
from common.errors import InputError
from common.model.adapters import Adapter, load_lora
from common.model.loading import Model, grow, load_model, require_unquantised
from common.model.lora import fused_experts
from common.model.source import Source
from common.model.vision import decoder_modules
from common.model.weight_files import is_stored_in_bf16
from common.tokenizer.frozen import FrozenTokenizer
from learner.model.sharding import Ranks, local
from learner.model.tag_rows import TagRows, rows_of, start_rows
from learner.settings import LearnerSettings


@dataclass(frozen=True)
class Loader:
    """What trains is fp32, because bf16 rounds small updates away. What is frozen has the compute dtype.

    A model that will be sharded stays on the CPU. If its files have the dtype that is asked for, its weights are then
    mappings of them, which a node's ranks share.
    """

    settings: LearnerSettings
    tokenizer: FrozenTokenizer
    dtype: torch.dtype
    device: str
    ranks: Ranks

    def load(self, checkpoint: Path | None, adapted: Model = None) -> Model:
        """`adapted` is a model from an earlier call, whose adapter is replaced."""
        source, base = self.settings.source, self.settings.source.base
        saved = base.model_copy(update={"name": str(checkpoint), "base": base.name})
        if checkpoint and not base.lora:
            return self._read(saved)
        model = adapted or make_trainable(self._read(base), source, self.tokenizer, self.settings.run.seed)
        if checkpoint:
            load_adapter(model, Adapter.read(replace(Source.of(saved), base=base), self.tokenizer.row_ids))
        return model

    def _read(self, model: ModelConfig) -> Model:
        will_shard = self.ranks.count > 1
        is_widened_later = will_shard and is_stored_in_bf16(model)
        dtype = self.dtype if model.lora or is_widened_later else torch.float32
        device = "cpu" if will_shard else self.device
        with self.ranks.keeping_own_experts():
            loaded = load_model(
                model, dtype, device, self.settings.max_length, keeps_4_bits=True, offloads=self.settings.shares_gpu
            )
        if not model.lora:
            require_unquantised(loaded, model.name)
        if self.tokenizer.takes_images:
            for module in set(loaded.modules()) - decoder_modules(loaded):
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad = False
        return loaded


def make_trainable(model: Model, source: Source, tokenizer: FrozenTokenizer, seed: int) -> Model:
    """The base model as a stage starts from it: with rows for the tags, and a new or an inherited adapter."""
    tags = tokenizer.tags
    grow(model, tokenizer.rows_needed)
    inherited, stored = source.frozen(), rows_of(model, tokenizer.row_ids)
    if not (inherited and inherited.fingerprint == tokenizer.fingerprint):  # else they were new in an earlier stage
        start_rows(model, {tags[tag]: pieces for tag, pieces in tokenizer.fields()["new_tags"].items()})
    if not source.model.lora:
        return model
    rows = TagRows(model, tokenizer.row_ids, stored) if tokenizer.row_ids else None
    adapter = Adapter.read(source, tokenizer.row_ids) if source.is_adapter else None
    model = add_lora(model, source.base, seed, adapter)
    if tokenizer.takes_images and any(
        isinstance(module, LoraLayer) for module in set(model.modules()) - decoder_modules(model)
    ):
        raise InputError(
            f"{source.model.name} adapts the vision tower, which does not train. "
            f"Run `verbatim merge {source.model.name} OUT`, and start from OUT"
        )
    model.tag_rows = rows
    if adapter:
        load_adapter(model, adapter)
    return model


def add_lora(model: Model, settings: ModelConfig, seed: int, like: Adapter | None = None) -> Model:
    lora = settings.lora
    assert lora
    torch.manual_seed(seed)
    model.name_or_path = settings.name  # which PEFT records as the base, and so must not be a copy on this node
    if like:
        config = like.config
    else:
        experts = fused_experts(model) if lora.experts else None
        if lora.experts and not experts:
            raise InputError(f"model.lora.experts: {model.config.model_type} models have no fused experts to adapt")
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.effective_alpha,
            target_modules=_target_layers(model, lora.targets),
            target_parameters=experts,
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects it for GPT-2
            # The adapter is fp32 whatever the base is.
            return peft.get_peft_model(model, config, revision=settings.revision).eval()
    except ValueError as error:
        raise InputError(f"{'the adapter does not fit its base model' if like else 'model.lora'}: {error}") from None


def _target_layers(model: Model, targets: list[str] | None) -> list[str]:
    """The text decoder's linear layers. vLLM refuses the vision towers of PEFT's "all-linear"."""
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


def trainable_copy(model: Model, ranks: Ranks, device: str) -> dict[str, Tensor]:
    """This rank's rows of a model that is not sharded yet."""
    return {
        name: parameter.detach()[ranks.span(len(parameter))].to(device, torch.float32, copy=True)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


@contextmanager
def swapped(model: Model, values: Mapping[str, Tensor]) -> Iterator[None]:
    """The parameters have these values for a while. They trade contents, as FSDP2 holds on to their storage."""

    def trade() -> None:
        for name, value in values.items():
            own = local(model.get_parameter(name))
            kept = own.clone()
            own.copy_(value)
            value.copy_(kept)

    trade()
    try:
        yield
    finally:
        trade()
