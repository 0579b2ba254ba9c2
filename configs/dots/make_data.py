"""Draws the recipe's images and writes its rows. Each image has dots of three colours, and the answer is the rarest.

In shuffled-train.jsonl and shuffled-eval.jsonl each row has another row's image. They are the control.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = "red", "green", "blue", "yellow", "purple", "orange", "black", "pink"
QUESTION = "Which color is the rarest?"
CELL, RADIUS = 64, 22  # in pixels, on a grid of three by three
COUNTS = 1, 4, 4
ROWS = {"train": 256, "eval": 64}


def draw(palette, rng):
    image = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    colours = [colour for colour, count in zip(palette, COUNTS, strict=True) for _ in range(count)]
    for cell, colour in zip(rng.sample(range(9), len(colours)), colours, strict=True):
        ImageDraw.Draw(image).circle([(index + 0.5) * CELL for index in divmod(cell, 3)], RADIUS, colour)
    return image


def write(folder):
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for part, count in ROWS.items():
        palettes = [rng.sample(COLOURS, 3) for _ in range(count)]
        names = [f"images/{part}-{index}.png" for index in range(count)]
        for name, palette in zip(names, palettes, strict=True):
            draw(palette, rng).save(folder / name)
        for file, order in {part: names, f"shuffled-{part}": names[1:] + names[:1]}.items():
            rows = (
                {"prompt": QUESTION, "image": name, "answer": rare}
                for name, (rare, *_) in zip(order, palettes, strict=True)
            )
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("data"))
