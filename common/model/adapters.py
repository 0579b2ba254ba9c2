"""LoRA adapters with trained token rows: in PEFT's files, whoever wrote them, and on their way to an engine."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from common.errors import InputError
from common.model.hub import read_model_config
from common.model.loading import Model
from common.model.lora import EXPERT_MATRICES, are_expert_matrices
from common.model.source import ADAPTER_FILE, Source
from common.model.vocabulary_files import Rows, Side, is_tied, read_matrices, side_of
from common.model.wrappers import drops_wrapper

PREFIX, ROWS_SUFFIX = "base_model.model.", ".token_adapter.trainable_tokens_delta"
ROWS_FILE = "token_rows.safetensors"
IN_WRAPPER = re.compile(r"\.(model\.language_model|language_model\.model)\.")  # where a wrapper has its decoder
BARE = re.compile(r"\.model\.model\.")  # and where a model without one has it
# Options that we repeat, or that do not change what a saved adapter computes. Any other must be at its default.
KNOWN_OPTIONS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "inference_mode", "fan_in_fan_out", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "trainable_token_indices"),
}


@dataclass(frozen=True)
class Contents:
    """An adapter's tensors, sorted by what they are."""

    lora: dict[str, Tensor]
    rows: Rows  # from `trainable_token_indices`
    matrices: dict[Side, Tensor]  # whole: from `modules_to_save`, or saved untrained after a resize
    others: list[str]

    @property
    def is_for_wrapper(self) -> bool:
        """Whether it was made on a multimodal wrapper, and not on the text decoder alone."""
        return any(map(IN_WRAPPER.search, [*self.lora, *self.others]))

    @classmethod
    def of(cls, source: Source) -> "Contents":
        assert source.adapter
        indices = source.adapter_config.get("trainable_token_indices")
        contents = cls({}, {}, {}, [])
        try:
            deltas: dict[Side, tuple[str, Tensor]] = {}
            for name, tensor in load_file(source.adapter / ADAPTER_FILE).items():
                side = side_of(name)
                if not side and re.search(r"\.lora_[AB]\.weight$", name):
                    contents.lora[name] = tensor
                elif side and name.endswith(ROWS_SUFFIX):
                    deltas[side] = name.removesuffix(ROWS_SUFFIX), tensor
                elif side and name.endswith(".weight") and ".lora_" not in name and tensor.ndim == 2:
                    if ".original_module." not in name:  # PEFT saves that beside the trained copy
                        contents.matrices[side] = tensor
                else:
                    contents.others.append(name)
            # When PEFT saves the embeddings too, it repeats their rows for a tied head.
            if len(deltas) == 2 and torch.equal(deltas["input"][1], deltas["output"][1]) and is_tied(source.base):
                del deltas["output"]
            for side, (layer, tensor) in deltas.items():
                ids = indices
                if isinstance(indices, dict):
                    ids = next((ids for target, ids in indices.items() if layer.endswith(target)), [])
                contents.rows[side] = dict(zip(ids or [], tensor, strict=True))
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"{source.adapter / ADAPTER_FILE} is damaged, or not its config's: {error}") from None
        return contents


@dataclass(frozen=True)
class Adapter:
    config: peft.LoraConfig  # of the LoRA layers alone
    lora: dict[str, Tensor]
    rows: Rows

    @classmethod
    def read(cls, source: Source, tag_ids: Collection[int]) -> "Adapter":
        """Refuses an adapter that the learner and both engines could not all compute."""
        contents, options = Contents.of(source), source.adapter_config
        keeps_wrapper = source.base.image_processor is not None
        if contents.is_for_wrapper != keeps_wrapper and drops_wrapper(read_model_config(source.base)):
            old, new = (BARE, ".model.model.language_model.") if keeps_wrapper else (IN_WRAPPER, ".model.")
            lora = {old.sub(new, name, 1): tensor for name, tensor in contents.lora.items() if old.search(name)}
            towers = [name for name in contents.lora if not old.search(name)]
            contents = replace(contents, lora=lora, others=contents.others + towers)
        if obstacle := _obstacle(source, contents, tag_ids, tied := is_tied(source.base)):
            raise InputError(
                f"{source.model.name} {obstacle}, and only plain LoRA with token rows can be continued or served. "
                f"Run `verbatim merge {source.model.name} OUT`, and use OUT"
            )
        sides: list[Side] = ["input"] if tied else ["input", "output"]
        rows: Rows = {}
        for side in sides:
            matrix = contents.matrices.get(side, torch.empty(0))
            rows[side] = {token: matrix[token] for token in tag_ids if token < len(matrix)} | contents.rows.get(
                side, {}
            )
        if unknown := {token for part in rows.values() for token in part} - set(tag_ids):
            raise InputError(
                f"{source.model.name} has a row for token {min(unknown)}, which its tokenizer lacks. "
                "Save the tokenizer that it was trained with beside it"
            )
        layers = {name.removeprefix(PREFIX).rsplit(".", 2)[0] for name in contents.lora}
        # PEFT wraps fused experts twice, once for each matrix.
        experts = {name.removesuffix(".base_layer") for name in layers if name.endswith(".base_layer")}
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=options["r"],
            lora_alpha=options.get("lora_alpha", 8),
            use_rslora=bool(options.get("use_rslora")),
            target_modules=sorted(name for name in layers if name.removesuffix(".base_layer") not in experts),
            target_parameters=[f"{name}.{matrix}" for name in sorted(experts) for matrix in EXPERT_MATRICES] or None,
        )
        return cls(config, contents.lora, rows)

    def files_for_engine(self) -> dict[str, dict[str, Tensor]]:
        """The rows get a file of their own, as vLLM refuses an adapter that holds them."""
        rows = {f"{side}/{token}": row.clone() for side, part in self.rows.items() for token, row in part.items()}
        return {ADAPTER_FILE: self.lora} | ({ROWS_FILE: rows} if rows else {})

    def write_for_engine(self, folder: Path) -> None:
        self.config.save_pretrained(str(folder))
        for name, tensors in self.files_for_engine().items():
            save_file(tensors, folder / name)


def rows_for_engine(folder: Path) -> Rows:
    saved = load_file(folder / ROWS_FILE) if (folder / ROWS_FILE).exists() else {}
    sides: tuple[Side, ...] = "input", "output"
    return {s: {int(name.partition("/")[2]): row for name, row in saved.items() if name.startswith(s)} for s in sides}


def lora_tensors(model: Model) -> dict[str, Tensor]:
    """The adapter's own parameters, under its names in PEFT's files. PEFT's own function is too slow for every step."""
    return {name.replace(".default.", "."): p for name, p in model.named_parameters() if ".lora_" in name}


def load_lora(model: Model, tensors: dict[str, Tensor]) -> None:
    own = lora_tensors(model)
    odd = tensors.keys() ^ own.keys() or {name for name in own if own[name].shape != tensors[name].shape}
    if odd:
        raise InputError(f"the adapter does not fit its base model, for example at {min(odd)}")
    for name, tensor in own.items():
        tensor.detach().copy_(tensors[name])


def _obstacle(source: Source, contents: Contents, tag_ids: Collection[int], tied: bool) -> str | None:
    for name in contents.lora:
        if ".experts.lora_" in name and name.replace(".lora_", ".base_layer.lora_") not in contents.lora:
            layer = name.removeprefix(PREFIX).partition(".lora_")[0]
            return f"adapts only one of {' and '.join(EXPERT_MATRICES)} in {layer}, where experts need both or neither"
    defaults = peft.LoraConfig().to_dict()
    for name, value in source.adapter_config.items():
        if value and value != defaults.get(name) and not _is_supported(name, value):
            return f"sets {name}"
    if contents.others or not contents.lora:
        return f"holds {contents.others[0]}" if contents.others else "has no LoRA layers"
    if "output" in contents.rows and tied:
        return "gives a tied head rows of its own"
    base = read_matrices(source.base) if contents.matrices else {}
    for side, saved in contents.matrices.items():
        original = base.get(side, base["input"])
        changed = (saved[: len(original)].bfloat16() - original[: len(saved)].bfloat16()).abs().amax(1) > 1e-3
        if set(changed.nonzero().flatten().tolist()) - set(tag_ids):
            return f"has changed the {side} rows of tokens that are not its own"
    return None


def _is_supported(option: str, value: Any) -> bool:
    if option == "init_lora_weights":  # other starts, such as PiSSA's, rewrite the base weights
        return value in (True, "gaussian", "eva", "orthogonal")
    if option == "target_parameters":
        return are_expert_matrices(value)
    return option in KNOWN_OPTIONS
