"""Opens a model's files, on the Hugging Face hub or in a folder, with one set of options and errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from safetensors import SafetensorError
from torch import OutOfMemoryError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging

from common.config import ModelConfig
from common.errors import InputError
from common.model.downloads import fetch_descriptions, is_folder, name_here

USE_16_BITS = "Name the 16-bit model that it was made from, with model.name or model.base in a config, or with --base"


@contextmanager
def reading(model: ModelConfig, quantised: bool = False) -> Iterator[dict[str, Any]]:
    """Yields the keywords for `from_pretrained`, and turns its failures into the user's message.

    They keep transformers to the cache, so weights must be fetched first. A model's own code may lie elsewhere.
    """
    logging.disable_progress_bar()
    options: dict[str, Any] = {"trust_remote_code": model.trust_remote_code}
    if not is_folder(model.name):
        options |= {"revision": fetch_descriptions(model), "local_files_only": not model.trust_remote_code}
    try:
        yield options
    except (ImportError, RuntimeError) as error:  # a quantised format may need a library or a GPU
        if not quantised or isinstance(error, OutOfMemoryError):
            raise
        raise InputError(f"cannot load the model {model.name}. It is quantised. {USE_16_BITS}.\n{error}") from None
    except (OSError, ValueError, SafetensorError) as error:
        remedy = "It must be a hub name or a folder, with safetensors weights"
        if "trust_remote_code" in str(error):
            remedy = "It ships its own code: read that, then set model.trust_remote_code: true"
        if "Unrecognized configuration class" in str(error):
            remedy = "It must be a causal language model, alone or with a vision tower"
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"cannot load the model {model.name}. {remedy}.\n{cause}") from None


def read_model_config(model: ModelConfig) -> PreTrainedConfig:
    with reading(model) as options:
        return AutoConfig.from_pretrained(name_here(model), **options)
