"""Images in messages. A content stays a string, with a mark where each image is, and the key `images` has them."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from common.images import MARK, ImageFile, is_pil

PART_TYPES = "image", "image_url", "input_image"


def is_image_part(part: object) -> bool:
    return is_pil(part) or (isinstance(part, Mapping) and part.get("type") in PART_TYPES)


def source_of(part: Any) -> object:
    """In the forms of TRL, transformers, OpenAI and Anthropic. A mere place gives its index or None."""
    if is_pil(part):
        return part
    if part.get("source"):
        part = part["source"]
    if encoded := part.get("data") or part.get("base64"):
        return f"data:;base64,{encoded}"
    value = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), part.get("index"))
    return value["url"] if isinstance(value, Mapping) and "url" in value else value


def content_of(parts: Iterable[str | ImageFile], between: str = "") -> dict[str, Any]:
    """The fields of a message that has these parts. `between` joins two texts."""
    parts = list(parts)
    runs = groupby(parts, lambda part: isinstance(part, str))
    content = "".join((between if is_text else "").join(map(str, run)) for is_text, run in runs)
    images = [part for part in parts if isinstance(part, ImageFile)]
    return {"content": content, "images": images} if images else {"content": content}


def parts_of(message: Mapping[str, Any]) -> list[str | ImageFile]:
    """The reverse. Text that only looks like a mark stays text."""
    images = {str(image): image for image in message.get("images", ())}
    pieces: list[str] = MARK.split(message["content"]) if images else [message["content"]]
    return [images.get(piece, piece) for piece in pieces if piece]


def images_of(messages: object) -> list[ImageFile]:
    return [image for own in messages for image in own.get("images", ())] if isinstance(messages, list) else []


def without_images(message: Mapping[str, Any]) -> dict[str, Any]:
    """Their marks stay, as text."""
    return {key: value for key, value in message.items() if key != "images"}


def with_parts(message: Mapping[str, Any], part: Callable[[ImageFile], object]) -> dict[str, Any]:
    """With a list as its content, as templates and clients take it."""
    parts = [{"type": "text", "text": own} if isinstance(own, str) else part(own) for own in parts_of(message)]
    return without_images(message) | {"content": parts or [{"type": "text", "text": ""}]}
