"""Hands vLLM images that are already processed, so that it neither resizes them nor expands their tokens again."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import BatchFeature
from vllm.inputs.engine import EngineInput, mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from common.image_tokens import ProcessedImage, images_in

# Its own processor runs only at start-up, on made-up images, to measure memory. That needs a tokenizer.
ARGUMENTS: dict[str, Any] = {
    "skip_tokenizer_init": False,
    "language_model_only": False,
    "limit_mm_per_prompt": {"video": 0},
    "mm_processor_cache_gb": 0,
    "mm_device_do_normalize": False,  # or Qwen's pixels would be normalised twice
}


def prompt_of(ids: Sequence[int], image_token: int | None, dtype: Any) -> EngineInput:
    if image_token is None or not (images := images_in(ids)):
        return tokens_input(list(ids))
    places = [
        PlaceholderRange(at, len(image.ids), torch.tensor(image.ids) == image_token) for at, image in images.items()
    ]
    items = MultiModalKwargsItems({"image": [_item(image, dtype) for image in images.values()]})
    digests = [image.digest for image in images.values()]
    return mm_input(list(map(int, ids)), items, {"image": digests}, {"image": places})


def _item(image: ProcessedImage, dtype: torch.dtype) -> Any:
    """In the form that vLLM's own processor has for the architecture."""
    tensors = {name: torch.tensor(array) for name, array in image.pixels.items()}
    tensors["pixel_values"] = tensors["pixel_values"].to(dtype)
    if "pixel_attention_mask" in tensors:  # Idefics 3 has a row for each tile
        tensors = {name: tensor[0] for name, tensor in tensors.items()}
        tensors["num_patches"] = torch.tensor([len(tensors["pixel_values"])])
    tensors.pop("image_sizes", None)
    fields = {
        name: MultiModalFieldConfig.flat_from_sizes("image", torch.tensor([len(tensor)]))
        if name.startswith("pixel_") and "image_sizes" not in image.pixels
        else MultiModalFieldConfig.batched("image", keep_on_cpu=not name.startswith("pixel_"))
        for name, tensor in tensors.items()
    }
    return MultiModalKwargsItems.from_hf_inputs(BatchFeature(tensors), fields)["image"][0]
