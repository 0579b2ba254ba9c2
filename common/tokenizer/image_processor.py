"""The part of the frozen tokenizer that turns an image into pixels and token IDs.

It takes transformers' image processors, with Pillow's arithmetic on every machine. Their whole processors, which also
know an image's tokens, need torchvision for most models, and the tests compare ours with them.
"""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import transformers

from common.chat.template import RenderError
from common.config import ModelConfig
from common.errors import FingerprintError, InputError
from common.image_tokens import ProcessedImage
from common.images import ImageFile, as_seen, pillow
from common.model.downloads import fetch
from common.model.hub import read_model_config

Fields = dict[str, Any]
QWEN, IDEFICS, PIXTRAL = "Qwen2VLImageProcessor", "Idefics3ImageProcessor", "PixtralImageProcessor"
# In Gemma an image's tokens also see those after them, which no layout of ours allows.
PROCESSORS = dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QWEN)
PROCESSORS |= {"idefics3": IDEFICS, "mistral3": PIXTRAL}
TOWER_ARGUMENTS = "pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes"


def freeze_processor(model: ModelConfig, earlier: Fields | None, options: Fields, backend: Any) -> Fields:
    """`backend` is the tokenizer's. An `earlier` stage's fields stay as they are, unless the options change them."""
    fields = earlier or _from_files(model, backend)
    settings = deepcopy(fields["settings"])
    kind = _class((own := settings["image_processor"])["image_processor_type"])
    for name in ("min_pixels", "max_pixels") if "size" in options else ():  # Qwen's older keys, which would win
        own.pop(name, None)
    for name, value in deepcopy(options).items():
        if name not in (known := {*kind.valid_kwargs.__annotations__, *settings} - {"image_processor"}):
            raise InputError(f"model.image_processor: there is no option {name!r}; use {', '.join(sorted(known))}")
        (settings if name in settings else own)[name] = value
    if earlier and settings == earlier["settings"]:
        return earlier

    def encode(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    try:
        own = json.loads(kind.from_dict(own).to_json_string()) | {"image_processor_type": own["image_processor_type"]}
        fields = fields | {"settings": settings | {"image_processor": own}}
        return fields | {"probe": ImageProcessor(fields, encode).probe()}
    except Exception as error:  # a wrong option may raise anything
        raise InputError(f"model.image_processor: the processor fails with these options: {error}") from None


def _from_files(model: ModelConfig, backend: Any) -> Fields:
    if not (kind := PROCESSORS.get((config := read_model_config(model)).model_type)):
        raise InputError(
            f"{model.name} is a {config.model_type} model, and images can be given only to {', '.join(PROCESSORS)}"
        )
    try:
        settings, own = (
            dict(json.loads(path.read_bytes())) if (path := fetch(model, name)) else {}
            for name in ("processor_config.json", "preprocessor_config.json")
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{model.name}: cannot read the image processor's config: {error}") from None
    if not (own := settings.get("image_processor") or own):
        raise InputError(f"{model.name} has no preprocessor_config.json; save the processor beside the weights")
    if not (token := backend.id_to_token(config.image_token_id)):
        raise InputError(
            f"{model.name}: the tokenizer has no image token, which the config says is {config.image_token_id}"
        )
    if kind == IDEFICS:
        settings = {"image_seq_len": 169} | settings
    elif kind == PIXTRAL:
        settings = {
            "patch_size": config.vision_config.patch_size,
            "spatial_merge_size": config.spatial_merge_size,
        } | settings
    return {"token": token, "settings": settings | {"image_processor": own | {"image_processor_type": kind}}}


def _class(name: str) -> Any:
    pillow()
    return getattr(transformers, f"{name}Pil")


class ImageProcessor:
    def __init__(self, fields: Fields, encode: Callable[[str], list[int]]) -> None:
        self._token, self._settings, self._encode = fields["token"], fields["settings"], encode
        self._kind = self._settings["image_processor"]["image_processor_type"]
        self._processor = _class(self._kind).from_dict(self._settings["image_processor"])
        self._in_use: WeakValueDictionary[str, ProcessedImage] = WeakValueDictionary()
        self._ids_by_shape: dict[object, tuple[int, ...]] = {}

    def __call__(self, image: ImageFile) -> ProcessedImage:
        """All that use an image at one time share the result. One that is only a size gets IDs, but no pixels."""
        try:
            if not image.source:
                return ProcessedImage(image.digest, self._ids_for(*image.size), b"", {})
            if not (found := self._in_use.get(image.digest)):
                ids, pixels = self._process(as_seen(image.open()))
                found = self._in_use[image.digest] = ProcessedImage(image.digest, ids, image.read(), pixels)
        except (ValueError, ZeroDivisionError) as error:
            raise RenderError(f"the processor refuses an image of {image.size[0]} x {image.size[1]}: {error}") from None
        return found

    def probe(self) -> list[float]:
        """What it makes of one image, in figures that rounding does not move."""
        rows, columns = np.mgrid[:90, :140]
        image = np.stack([rows * 2, columns, (rows * columns) % 251], -1).astype(np.uint8)
        ids, pixels = self._process(pillow().fromarray(image))
        return [len(ids), *(round(float(f(pixels["pixel_values"], dtype=np.float64)), 3) for f in (np.mean, np.std))]

    def require(self, probe: list[float]) -> None:
        if not np.allclose(here := self.probe(), probe, rtol=0, atol=0.0015):
            raise FingerprintError(
                f"the image processor here gives {here} for its probe, but the run froze {probe}. Install the "
                "versions of transformers and Pillow that the run started with, on every node"
            )

    def _ids_for(self, width: int, height: int) -> tuple[int, ...]:
        is_counted = self._kind != PIXTRAL and self._processor.do_resize  # or the count does not decide the IDs
        shape = self._processor.get_number_of_image_patches(height, width, {}) if is_counted else (width, height)
        if shape not in self._ids_by_shape:
            self._ids_by_shape[shape] = self._process(pillow().new("RGB", (width, height)))[0]
        return self._ids_by_shape[shape]

    def _process(self, image: Any) -> tuple[tuple[int, ...], Mapping[str, np.ndarray]]:
        settings, token = self._settings, self._token
        if self._kind == QWEN:
            made = self._processor([image], return_tensors="np")
            text = token * (made["image_grid_thw"].prod() // self._processor.merge_size**2)
        elif self._kind == PIXTRAL:
            side = settings["patch_size"] * settings["spatial_merge_size"]
            made = self._processor([image], patch_size=side, return_tensors="np")
            rows, columns = made["image_sizes"][0] // side
            text = "[IMG_BREAK]".join([token * columns] * rows) + "[IMG_END]"
        else:
            made = self._processor([image], return_row_col_info=True, return_tensors="np")
            edge, tile = "<fake_token_around_image>", token * settings["image_seq_len"]
            rows, columns = (range(1, made[name][0][0] + 1) for name in ("rows", "cols"))
            lines = ("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows)
            text = "".join(lines) + ("\n" if rows else "") + f"{edge}<global-img>{tile}{edge}"
        pixels = {name: np.ascontiguousarray(made[name]) for name in TOWER_ARGUMENTS if name in made}
        if "pixel_attention_mask" in pixels:  # of 8 bytes for each pixel
            pixels["pixel_attention_mask"] = pixels["pixel_attention_mask"].astype(bool)
        return tuple(self._encode(text)), pixels
