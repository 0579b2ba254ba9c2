"""Reads a row's images, and puts those of its columns where its messages have places for them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common.chat.parts import content_of, images_of, parts_of
from common.chat.template import Message
from common.data.chats import literal
from common.errors import InputError
from common.images import ImageFile, is_pil

COLUMNS = "image", "images"
SUFFIXES = r"png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|hei[cf]|svg|mp[34]|wav|flac"
MEDIA_FILE = re.compile(rf"\.({SUFFIXES})(\?.*)?\s*$|^data:|^iVBORw0KGgo|^/9j/", re.IGNORECASE)  # or bare base64
PLACEHOLDER = "<image>"  # in the text, as in verl and LLaMA-Factory


def is_media(value: object) -> bool:
    """Other text may be an environment's container image, say."""
    if isinstance(value := _listed(value), list):
        return any(map(is_media, value))
    if isinstance(value, str | Path):
        return bool(MEDIA_FILE.search(str(value)))
    return isinstance(value, dict | bytes) or is_pil(value) or getattr(value, "ndim", 0) > 1


class RowImages:
    """It replaces the value of the column that it reads. `is_sure` says that some row has an image in those columns."""

    def __init__(
        self, columns: dict[str, Any], names: list[str], is_sure: bool, read: Callable[[object], ImageFile]
    ) -> None:
        self._columns, self._is_sure, self._read, self._placed = columns, is_sure, read, 0
        self._names = [name for name in names if not _is_empty(columns[name])]
        self._images: list[ImageFile] | None = None

    def __call__(self, source: object) -> ImageFile:
        """For a part of a message. One that has no image, or only its index, takes the next of the row."""
        if not isinstance(source, int | None):
            return self._read(source)
        if source not in (None, self._placed):
            raise InputError(f'an image has the "index" {source}, but images are placed in their order; reorder them')
        self._placed += 1
        if self._placed > len(images := self._own()):
            raise InputError(f"the messages have a place for image {self._placed}, but the row has {len(images)}")
        return images[self._placed - 1]

    def place_rest(self, messages: list[Message]) -> None:
        """As in TRL, images for which there is no place begin the user's first message."""
        if not (self._is_sure or self._names):
            return
        if not (self._placed or (inline := images_of(messages))):
            for message in (own for own in messages if own["role"] in ("user", "tool")):
                pieces = re.split(f"({PLACEHOLDER})", message["content"])
                message |= content_of(self(None) if piece == PLACEHOLDER else piece for piece in pieces)
        if self._placed:
            if self._placed < len(self._own()):
                raise InputError(
                    f"the row has {len(self._own())} images, but its messages have places for {self._placed}"
                )
        elif self._is_sure and (rest := [image for image in self._own() if image not in inline]):
            if not (first := next((message for message in messages if message["role"] == "user"), None)):
                raise InputError("an image needs a message of the user. For a string prompt, set data.chat: true")
            first |= content_of([*rest, *parts_of(first)])

    def _own(self) -> list[ImageFile]:
        if self._images is None:
            if self._names[1:]:
                raise InputError(f"the row has both {' and '.join(map(repr, self._names))}; keep one")
            self._images = []
            for name in self._names:
                is_list = isinstance(value := _listed(self._columns[name]), list)
                self._images = list(map(self._read, value if is_list else [value]))
                self._columns[name] = self._images if is_list else self._images[0]
        return self._images


def _is_empty(value: object) -> bool:
    return (value := _listed(value)) is None or (isinstance(value, str | list) and not value)


def _listed(value: Any) -> Any:
    """A cell of a table spells a list."""
    spelt = literal(value) if isinstance(value, str) and value.lstrip().startswith("[") else None
    return list(value) if isinstance(value, tuple) else value if spelt is None else spelt
