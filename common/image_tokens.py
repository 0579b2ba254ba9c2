"""A processed image among token IDs. All images have the same IDs, so the first ID of each says which one it is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ProcessedImage:
    digest: str  # of the file. A run has one processor, so it also stands for the pixels
    ids: tuple[int, ...] = field(repr=False, compare=False)  # with any markers among the image tokens
    file: bytes = field(repr=False, compare=False)
    pixels: Mapping[str, np.ndarray] = field(repr=False, compare=False)  # the arguments of the vision tower

    @property
    def tokens(self) -> list[int]:
        return [ImageStart(self), *self.ids[1:]]


class ImageStart(int):
    """It equals only the start of the same image, so whatever compares or extends contexts keeps images apart."""

    image: ProcessedImage

    def __new__(cls, image: ProcessedImage) -> Self:
        start = super().__new__(cls, image.ids[0])
        start.image = image
        return start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ImageStart) and other.image == self.image

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.image)

    def __reduce__(self) -> tuple[type, tuple[ProcessedImage]]:
        return ImageStart, (self.image,)


Images = Mapping[int, ProcessedImage]  # by where each begins, in that order


def images_in(ids: Iterable[int]) -> Images:
    return {at: token.image for at, token in enumerate(ids) if type(token) is ImageStart}


def keyed(ids: Sequence[int] | np.ndarray, images: Images) -> np.ndarray:
    """For prefix trees and caches: each image begins with a number of its own, which is above any ID."""
    keys = np.array(ids, np.int64) if images else np.asarray(ids)
    for at, image in images.items():
        keys[at] = 2**62 + int(image.digest[:15], 16)
    return keys
