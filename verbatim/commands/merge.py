"""`verbatim merge`: an adapter and its base as one plain Hugging Face folder, kept only if it computes the same."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from common.config import ModelConfig
from common.errors import InputError, RunError
from common.files import atomically, sync
from common.model.downloads import copy_companions
from common.model.loading import Model
from common.model.nf4 import MERGED_NOTE
from common.model.source import Source
from common.model.wrappers import auto_class
from common.tokenizer.freezing import PROBE_TEXTS, freeze
from common.tokenizer.frozen import FrozenTokenizer
from common.tokenizer.tokenizer import Tokenizer
from common.urls import location
from verbatim.commands.plain_model import load_plain
from verbatim.commands.serving.defaults import FILE_NAME, Defaults

# Of the mean absolute difference in logprobs: over the vocabulary, and for each tag alone.
TOLERANCES = {"float32": 1e-3, "float16": 0.06, "bfloat16": 0.5}


@dataclass(frozen=True)
class MergeResult:
    dir: Path
    source: str  # the checkpoint or adapter that was merged
    gap: float  # between the merged and the unmerged logprobs
    tolerance: float
    unwritten_systems: tuple[str, ...] = ()  # the run's system prompts that the merged template does not write
    base: str | None = None  # what an adapter was merged into
    quantization: str | None = None  # to which that was rounded first, as it was in training


def merge(settings: ModelConfig, out: Path, dtype: str) -> MergeResult:
    if dtype not in TOLERANCES:
        raise InputError(f"the dtype must be one of {', '.join(TOLERANCES)}, not {dtype!r}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; choose another, or remove it")
    source = Source.of(settings)
    if not (source.is_adapter or source.frozen()):
        raise InputError(f"{settings.name} is not a run, a checkpoint or an adapter, so there is nothing to merge")
    frozen = freeze(source)
    tokenizer = Tokenizer(frozen)
    defaults = Defaults.of(location(source.model.name), tokenizer)
    # The tags come first, so that every later position depends on their input rows.
    ids = [*tokenizer.start_ids, *list(frozen.tags.values())[:64], *tokenizer.encode(" ".join(PROBE_TEXTS))[:48]]
    model = load_plain(source, frozen, getattr(torch, dtype), "cpu", to_merge=True)
    expected = _logprobs(model, ids)
    if source.is_adapter:
        model = _fold(model)

    try:
        with atomically(out.resolve()) as partial:
            _save(model, source, frozen, defaults, partial)
            del model
            gap = _check(partial, settings, frozen, ids, expected)
            if not gap <= TOLERANCES[dtype]:
                remedy = "Merge in float32" if dtype != "float32" else "PEFT cannot merge this adapter faithfully"
                raise RunError(
                    f"the merged model's logprobs differ from the unmerged ones by {gap:.3g}, above the "
                    f"{TOLERANCES[dtype]:g} allowed in {dtype}, so it was not kept. {remedy}"
                )
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {out}: {error}") from None
    unwritten = defaults.unwritten_systems(tokenizer) if defaults else ()
    base = source.base.name if source.is_adapter else None
    return MergeResult(out, source.model.name, gap, TOLERANCES[dtype], unwritten, base, source.base.quantization)


def _fold(adapted: Model) -> Model:
    """An adapter may change one of two tied matrices, so they are merged apart, and tied again if still equal."""
    base = adapted.get_base_model()
    was_tied = [c for c in (base.config, base.config.get_text_config()) if getattr(c, "tie_word_embeddings", False)]
    for layer in base.get_output_embeddings().modules() if was_tied else []:
        if type(layer) is torch.nn.Linear:
            layer.weight = torch.nn.Parameter(layer.weight.detach().clone())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|tied)")
        try:
            model = adapted.merge_and_unload(safe_merge=True)
        except (ValueError, AttributeError, NotImplementedError) as error:
            raise InputError(f"PEFT cannot merge this adapter: {error}") from None
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = torch.equal(embedding.weight, head.weight)
    for config in was_tied:
        config.tie_word_embeddings = is_tied
    if was_tied and is_tied:
        head.weight = embedding.weight
    return model


def _save(model: Model, source: Source, frozen: FrozenTokenizer, defaults: Defaults | None, folder: Path) -> None:
    model.generation_config = GenerationConfig() if model.generation_config is None else model.generation_config
    model.generation_config.eos_token_id = list(frozen.stop_ids) or None
    if type(model).__module__.startswith("transformers."):  # the code that it points to is not needed, and not copied
        vars(model.config).pop("auto_map", None)
    model.save_pretrained(folder, max_shard_size="5GB")
    copy_companions(source.base, folder)
    for name, content in frozen.files().items():
        (folder / name).write_bytes(content)
    if source.base.quantization:
        (folder / MERGED_NOTE).write_text(json.dumps({"format": 1, "quantization": source.base.quantization}))
    if defaults:
        (folder / FILE_NAME).write_text(defaults.model_dump_json(indent=2), "utf-8")
    for path in folder.iterdir():
        sync(path)


def _check(folder: Path, settings: ModelConfig, frozen: FrozenTokenizer, ids: list[int], expected: Tensor) -> float:
    """Loads the folder as any other program would."""
    options = {"trust_remote_code": settings.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    for text, frozen_ids in frozen.fields()["probes"]:
        if tokenizer.encode(text) != frozen_ids:
            raise RunError(f"transformers' tokenizer for the merged model gives {json.dumps(text)} other IDs")
    config = AutoConfig.from_pretrained(folder, **options)
    model = auto_class(config, keep_wrapper=True).from_pretrained(folder, use_kernels=False, **options)
    gaps = (_logprobs(model, ids) - expected).abs().mean(0)
    return float(torch.cat([gaps[: frozen.id_count].mean(0, keepdim=True), gaps[list(frozen.tags.values())]]).max())


@torch.no_grad()
def _logprobs(model: Model, ids: list[int]) -> Tensor:
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
