"""Which class of transformers a model is loaded with, when its text decoder lies inside a multimodal wrapper."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)


def auto_class(config: PreTrainedConfig, keep_wrapper: bool = False) -> Any:
    """`AutoModelForCausalLM` gives Gemma 3's wrapper, gives only Qwen3.5's decoder, and does not know Mistral 3."""
    is_wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_wrapper and (not is_causal or (keep_wrapper and drops_wrapper(config))):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def drops_wrapper(config: PreTrainedConfig) -> bool:
    """Whether `AutoModelForCausalLM` takes the decoder out of its wrapper, which gives its layers other names."""
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    return "text_config" in config.sub_configs and causal is not None and causal.config_class is not type(config)
