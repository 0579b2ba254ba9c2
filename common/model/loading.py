"""Loads a model the same way for the learner and for the torch engine."""

from typing import Any

import torch
from peft import PeftModel

from common.config import ModelConfig
from common.errors import InputError
from common.model.cpu_linear import use_onednn
from common.model.downloads import fetch, name_here
from common.model.hub import USE_16_BITS, read_model_config, reading
from common.model.nf4 import MERGED_NOTE, quantise
from common.model.vocabulary_files import PER_LAYER_ROWS, PER_LAYER_TABLE, Rows, Side, grown
from common.model.weight_files import fetched
from common.model.wrappers import auto_class

# A causal language model of transformers, or PEFT's wrapper round one. Their attributes are dynamic.
Model = Any


def load_model(
    model: ModelConfig,
    dtype: torch.dtype,
    device: str,
    max_length: int,
    keep_wrapper: bool = False,
    keeps_4_bits: bool = False,
    offloads: bool = False,
) -> Model:
    """The model in eval mode, where it stays: dropout would part the learner from the sampler."""
    config = read_model_config(model)
    text = config.get_text_config()

    # For LongRoPE, transformers picks its factors by each batch's length, and vLLM once by the run's limit.
    rope = getattr(text, "rope_parameters", None) or {}
    short_factor = rope.get("short_factor")
    if short_factor and max_length > rope["original_max_position_embeddings"]:
        rope["short_factor"] = rope["long_factor"]

    if model.quantization and fetch(model, MERGED_NOTE):
        raise InputError(
            f"model.quantization: {model.name} was merged into a base in nf4, and rounding it again would undo most of "
            "that training. Start from the run or its adapter, or leave model.quantization out"
        )
    fetched(model)
    with reading(model, bool(getattr(config, "quantization_config", None))) as options:
        result: Any = auto_class(config, keep_wrapper or model.image_processor is not None).from_pretrained(
            name_here(model),
            config=config,
            dtype=dtype,
            device_map="cpu" if model.quantization else device,
            use_safetensors=True,  # the alternative is a pickle
            use_kernels=False,  # on a GPU, transformers would download code from the hub and run it
            attn_implementation="eager" if getattr(text, "attn_logit_softcapping", None) else None,  # SDPA cannot cap
            output_loading_info=True,
            **options,
        )
    loaded, report = result
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"model.name: {model.name} has no weights for {', '.join(missing[:5])}; they would be random")
    if short_factor:  # the frequencies are computed by now, and a saved config must be the original
        loaded.config.get_text_config().rope_parameters["short_factor"] = short_factor
    if model.quantization:
        require_unquantised(loaded, model.name)
        quantise(loaded, device, keeps_4_bits, offloads)
    use_onednn(loaded)
    # torch prefers cuDNN's attention on new GPUs, but that makes a plan for each new length, and ours seldom repeat.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return loaded.eval()


def require_unquantised(model: Model, name: str) -> None:
    """transformers widens some formats as it loads them, such as gpt-oss's, so the config alone does not tell."""
    if getattr(model, "is_quantized", False):
        raise InputError(
            f"{name} is quantised, so its weights cannot be trained, quantised or merged into. {USE_16_BITS}"
        )


def without_wrapper(model: Model) -> Model:
    """The transformers model inside PEFT's wrapper, with the adapter's layers still in it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def vocabulary_layers(model: Model) -> dict[Side, torch.nn.Module]:
    """The embedding, and the head if it has weights of its own."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    return {"input": embedding} if head.weight is embedding.weight else {"input": embedding, "output": head}


def attention_shape(config: Any) -> tuple[int, int, int]:
    """The heads of queries, those of keys, and their width. If layers differ, of the one with the largest keys."""
    if config.is_heterogeneous:
        return max(map(attention_shape, config.per_layer_config), key=lambda shape: shape[1] * shape[2])
    heads = getattr(config, "num_attention_heads", 1)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


def cached_values_per_token(config: Any) -> int:
    """Keys and values, as if every layer had full attention."""
    _, groups, width = attention_shape(text := config.get_text_config())
    return 2 * text.num_hidden_layers * groups * width


def grow(model: Model, rows: int) -> None:
    """Never shrinks a padded matrix, and gives new rows the same values in every process. transformers does neither."""
    config = model.config.get_text_config()
    if rows <= config.vocab_size:
        return
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding]
    if getattr(config, PER_LAYER_ROWS, None) == config.vocab_size:
        tables += [module for name, module in model.named_modules() if name.endswith(PER_LAYER_TABLE)]
        setattr(config, PER_LAYER_ROWS, rows)
    for parameter in {parameter for layer in (*tables, head) for parameter in layer.parameters()}:
        parameter.data = grown(parameter.data, rows)
    for table in tables:
        table.num_embeddings = rows
    config.vocab_size = head.out_features = rows


@torch.no_grad()
def write_rows(model: Model, rows: Rows) -> None:
    for side, layer in vocabulary_layers(model).items():
        for token, row in rows.get(side, {}).items():
            layer.get_parameter("weight")[token] = row
