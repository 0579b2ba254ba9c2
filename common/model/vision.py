"""Gives a model its images, in a packed batch or a piece of one. The vision tower never trains."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from common.errors import RunError
from common.image_tokens import Images, ProcessedImage
from common.model.attention import NAME
from common.model.loading import Model, without_wrapper


def decoder_modules(model: Model) -> set[torch.nn.Module]:
    """All that text passes through. That leaves out a vision tower and its projector."""
    return {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}


class VisionTower:
    def __init__(self, model: Model) -> None:
        self._model = without_wrapper(model)
        self._token: int = self._model.config.image_token_id
        # On the host, for as long as anything holds the image: [tokens, layers that take them, hidden]
        self._features: WeakKeyDictionary[ProcessedImage, Tensor] = WeakKeyDictionary()
        self._is_split = True  # whether the model wants a tensor for each image

    def positions(self, depths: np.ndarray, ends: np.ndarray, images: Images) -> np.ndarray:
        """[axes, tokens]. The tokens from an image up to `ends` of its first one are those that see it.

        With M-RoPE an image's tokens have a row and a column, and text goes on after the highest of those.
        """
        backbone = self._model.base_model
        if not hasattr(backbone, "get_rope_index"):
            return depths[None]
        positions = np.tile(depths, (3, 1))
        for at, image in images.items():
            ids, grid = torch.tensor([image.ids]), torch.tensor(image.pixels["image_grid_thw"])
            own = backbone.get_rope_index(ids, mm_token_type_ids=torch.ones_like(ids), image_grid_thw=grid)[0][:, 0]
            stop = at + len(image.ids)
            positions[:, at:stop] = positions[:, at, None] + own.numpy()
            positions[:, stop : ends[at]] += int(own.max()) + 1 - len(image.ids)
        return positions

    def inputs(self, ids: Tensor, shown: Sequence[tuple[int, ProcessedImage, slice]]) -> dict[str, object]:
        """Keywords for the forward pass. `shown` has where a part of an image's IDs lies among these, and which.

        An image token that belongs to no image, as one that was sampled, is embedded like any token. So it is in vLLM.
        """
        if not shown:
            return {}
        ids, layers = ids.flatten(), self._encode(shown[0][1]).shape[1]
        is_image = ids == self._token
        ranks = (is_image.cumsum(0) - is_image.long()).tolist()
        own = self._model.get_input_embeddings()(ids[is_image])[:, None]
        rows = torch.nn.functional.pad(own, (0, 0, 0, layers - 1))
        for at, image, part in shown:
            first, count = image.ids[: part.start or 0].count(self._token), image.ids[part].count(self._token)
            rows[ranks[at] : ranks[at] + count] = self._encode(image)[first : first + count].to(rows.device)
        if not len(rows):  # the parts hold only markers
            return {}
        embedded, *deeper = ([layer] if self._is_split else layer for layer in rows.unbind(1))
        output: Any = BaseModelOutputWithPooling()
        output.pooler_output, output.deepstack_features = embedded, deeper
        return {"mm_encoder_outputs": {"image": output}}

    @torch.no_grad()
    def _encode(self, image: ProcessedImage) -> Tensor:
        if (features := self._features.get(image)) is not None:
            return features
        model = self._model
        if model.config.vision_config._attn_implementation == NAME:  # patches see each other, whatever the layout
            model.set_attn_implementation({"vision_config": "sdpa"})
        pixels = {name: torch.tensor(array, device=model.device) for name, array in image.pixels.items()}
        pixels["pixel_values"] = pixels["pixel_values"].to(model.get_encoder("image").dtype)
        output = model.base_model.get_image_features(**pixels, return_dict=True)
        self._is_split = not isinstance(output.pooler_output, Tensor)
        layers = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
        features = torch.stack([torch.cat(list(layer)) for layer in layers], 1).cpu()
        if len(features) != (count := image.ids.count(self._token)):
            raise RunError(
                f"the vision tower makes {len(features)} tokens of an image to which the processor gives {count}. "
                "The options in model.image_processor do not suit this model"
            )
        self._features[image] = features
        return features
