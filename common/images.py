"""An image as a user gave it: read, checked, and known by the digest of its file."""

import base64
import hashlib
import re
import urllib.request
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.client import HTTPException
from io import BytesIO
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from common.errors import InputError
from common.urls import Location, Url, location

MAX_BYTES, MAX_PIXELS = 32 * 2**20, 64 * 10**6
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"  # for some others, Pillow would start a program
TOO_LARGE = f"has more than {MAX_PIXELS // 10**6} million pixels"
FETCH_S = 30
ORIENTATION = 0x0112  # EXIF's tag
MARK = re.compile(r"(\[image [0-9a-f]{16}\])")
IS_URL = re.compile(r"(https?|s3):/", re.IGNORECASE)

Pil = Any  # an image of Pillow, which only the `vision` extra brings


@dataclass(frozen=True)
class ImageFile:
    digest: str  # of the file
    size: tuple[int, int]  # width and height, once it is upright
    source: bytes | Location | None = field(repr=False, compare=False)  # None if only the size matters

    @classmethod
    def of(cls, value: object, folder: Location | None = None, may_fetch: bool = False) -> Self:
        """From bytes, a data URL, an image of Pillow or a cell of a data set. With a `folder`, also from a path."""
        source = _source(value, folder, may_fetch)
        data = source if isinstance(source, bytes) else _read(source)
        has_name = isinstance(value, str | Path) and not str(value).startswith("data:")
        name = f"the image {value!s:.200}" if has_name else "the image"
        if len(data) > MAX_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_BYTES // 2**20} MiB")
        if known := _IN_USE.get(digest := hashlib.sha256(data).hexdigest()):
            return cls(digest, known.size, source)
        image = _IN_USE[digest] = cls(digest, _size_if_sound(data, name), source)
        return image

    def __str__(self) -> str:
        return mark_of(self.digest)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """It travels as bytes, so that only the node which reads the data needs the files."""
        return ImageFile, (self.digest, self.size, self.source and self.read())

    def read(self) -> bytes:
        assert self.source
        if isinstance(self.source, bytes):
            return self.source
        if hashlib.sha256(data := _read(self.source)).hexdigest() != self.digest:
            raise InputError(f"the image {self.source} has changed since the run began")
        return data

    def open(self) -> Pil:
        """Upright, as the model sees it. Most are not decoded until they are used."""
        from PIL import ImageOps

        image = self._as_stored()
        is_turned = "exif" in image.info and image.getexif().get(ORIENTATION, 1) != 1  # to ask a PNG would decode it
        return ImageOps.exif_transpose(image) if is_turned else image

    def data_url(self) -> str:
        return f"data:{self._as_stored().get_format_mimetype()};base64,{base64.b64encode(self.read()).decode()}"

    def as_part(self) -> dict[str, object]:
        """Of a message, in OpenAI's form."""
        return {"type": "image_url", "image_url": {"url": self.data_url()}}

    def _as_stored(self) -> Pil:
        return pillow().open(BytesIO(self.read()), formats=FORMATS)


# These are not decoded again, though an agent sends all of its earlier images with each request.
_IN_USE: WeakValueDictionary[str, ImageFile] = WeakValueDictionary()


def mark_of(digest: str) -> str:
    return f"[image {digest[:16]}]"


def as_seen(image: Pil) -> Pil:
    """Upright, in RGB, and on white where it is transparent."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # a conversion would clip it
        image = image.convert("I").point(lambda value: value / 257 + 0.5)
    if image.has_transparency_data:
        image = pillow().alpha_composite(pillow().new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def is_pil(value: object) -> bool:
    return any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__)


def converted(value: Any, convert: Callable[[ImageFile], object]) -> Any:
    """A copy of nested lists and dicts, with each image converted."""
    if type(value) is dict:
        return {key: converted(item, convert) for key, item in value.items()}
    if type(value) is list:
        return [converted(item, convert) for item in value]
    return convert(value) if isinstance(value, ImageFile) else value


def _source(value: object, folder: Location | None, may_fetch: bool) -> bytes | Location:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("image") or value
    if is_pil(value):
        return _as_png(value)
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if not isinstance(value, str | Path):
        raise InputError(f"an image is a path, bytes, a data URL or an image of Pillow, not {value!r:.80}")
    if (text := str(value).strip()).startswith("data:"):
        try:
            return base64.b64decode(text.partition(",")[2])
        except ValueError as error:
            raise InputError(f"an image's data URL is not valid base64: {error}") from None
    if not folder:
        raise InputError(f"the image {text!r:.200} is not fetched or opened; send the image itself, as a data URL")
    if not IS_URL.match(text):
        path = location(text.removeprefix("file://"))
        return path if path.is_absolute() else folder / str(path)
    if not may_fetch:
        raise InputError(f"the image {text!r:.200} is a URL. To have such images fetched, set data.fetch_images: true")
    if text.lower().startswith("s3:"):
        return location(text)
    try:
        with urllib.request.urlopen(text, timeout=FETCH_S) as response:
            return response.read(MAX_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        raise InputError(f"cannot fetch the image {text!r:.200}: {error}") from None


def _read(path: Location) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"there is no image {path!s:.300}")
        if isinstance(path, Url):
            return path.read_bytes()
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the image {path!s:.300}: {error.strerror or error}") from None


def _size_if_sound(data: bytes, name: str) -> tuple[int, int]:
    library = pillow()
    try:
        with warnings.catch_warnings(action="ignore"):
            image = library.open(BytesIO(data), formats=FORMATS)
            _require_usable(image, name)
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # a phone's JPEG may hold a preview
                raise InputError(f"{name} has {image.n_frames} frames, and the model would see only the first")
            is_sideways = image.format != "TIFF" and image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
            size = image.size[::-1] if is_sideways else image.size  # Pillow turns a TIFF by itself
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()
    except library.DecompressionBombError:
        raise InputError(f"{name} {TOO_LARGE}") from None
    except library.UnidentifiedImageError:
        raise InputError(f"{name} is none of {', '.join(FORMATS)}; it begins with {data[:16]!r}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} is damaged: {error}") from None
    return size


def _require_usable(image: Pil, name: str) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"{name} {TOO_LARGE}")
    if image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit values, and nothing says which is white; convert it to 8 or 16 bits")


def _as_png(image: Pil) -> bytes:
    _require_usable(image, "the image")
    try:
        as_seen(image).save(file := BytesIO(), "PNG", compress_level=1)
    except (OSError, ValueError) as error:
        raise InputError(f"the image is damaged: {error}") from None
    return file.getvalue()


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError:
        raise InputError("images need the `vision` extra on every node: pip install 'verbatim-rl[vision]'") from None
    return Image
