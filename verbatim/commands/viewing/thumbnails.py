"""Small copies of an episode's images, for a page and for a terminal."""

from io import BytesIO

from rich.text import Text

from common.images import ImageFile, Pil, as_seen

PAGE_PIXELS, TERMINAL_CELLS = 224, 32


def for_page(url: str) -> str:
    _small(url, PAGE_PIXELS).save(file := BytesIO(), "JPEG", quality=80)
    return ImageFile.of(file.getvalue()).data_url()


def for_terminal(url: str) -> Text:
    """Each character shows two pixels, one above the other."""
    image, text = _small(url, TERMINAL_CELLS), Text(no_wrap=True)
    for y in range(0, image.height, 2):
        text.append(("\n" if y else "") + " " * 9)
        for x in range(image.width):
            upper, lower = (bytes(image.getpixel((x, min(row, image.height - 1)))).hex() for row in (y, y + 1))
            text.append("\u2580", f"#{upper} on #{lower}")
    return text


def _small(url: str, side: int) -> Pil:
    (image := as_seen(ImageFile.of(url).open())).thumbnail((side, side))
    return image
