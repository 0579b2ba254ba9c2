"""Reads a row's images, and puts those of its columns where its messages have places for them."""

import re
from collections.abc import Callable
from typing import Any

from common.chat.template import Message
from common.data.chats import literal
from common.errors import InputError
from common.images import ImageFile, content_of, is_pil, parts_of

COLUMNS = "image", "images"
MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|mp[34]|wav|flac)(\?.*)?\s*$|^data:", re.IGNORECASE)
PLACEHOLDER = "<image>"  # in the text, as in verl and LLaMA-Factory


def is_media(value: object) -> bool:
    """Other text may be an environment's container image, say."""
    if isinstance(value := _listed(value), list):
        return any(map(is_media, value))
    return (
        bool(MEDIA_FILE.search(value)) if isinstance(value, str) else isinstance(value, dict | bytes) or is_pil(value)
    )


class RowImages:
    """It replaces the values of the row's `columns` that it reads."""

    def __init__(self, columns: dict[str, Any], names: list[str], read: Callable[[object], ImageFile]) -> None:
        self._columns, self._read, self._placed = columns, read, 0
        self._names = [name for name in names if columns[name] not in (None, "", [])]
        self._images: list[ImageFile] | None = None

    def __call__(self, source: object) -> ImageFile:
        """For a part of a message. One with no source takes the next image of the row."""
        if source is not None:
            return self._read(source)
        self._placed += 1
        if self._placed > len(images := self._own()):
            raise InputError(f"the messages have a place for image {self._placed}, but the row has {len(images)}")
        return images[self._placed - 1]

    def place_rest(self, messages: list[Message]) -> None:
        """As in TRL, images for which there is no place begin the user's first message."""
        if not (self._placed or any(is_media(self._columns[name]) for name in self._names)):
            return
        asked = [message for message in messages if message["role"] != "assistant"]
        for message in [] if self._placed else [own for own in asked if PLACEHOLDER in own["content"]]:
            pieces = (re.split(f"({PLACEHOLDER})", own) if isinstance(own, str) else [own] for own in parts_of(message))
            message |= content_of([self(None) if own == PLACEHOLDER else own for piece in pieces for own in piece])
        if self._placed and self._placed < len(self._own()):
            raise InputError(f"the row has {len(self._own())} images, but its messages have places for {self._placed}")
        if not self._placed:
            if not (first := next((message for message in asked if message["role"] == "user"), None)):
                raise InputError("an image needs a message of the user. For a string prompt, set data.chat: true")
            first |= content_of([*self._own(), *parts_of(first)])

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


def _listed(value: Any) -> Any:
    """A cell of a table spells a list."""
    spelt = literal(value) if isinstance(value, str) and value.lstrip().startswith("[") else None
    return list(value) if isinstance(value, tuple) else value if spelt is None else spelt
