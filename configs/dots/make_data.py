"""Draws the recipe's images and writes its rows. Each image has dots of two colours, and the answer is the rarer one.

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
ROWS = {"train": 256, "eval": 64}


def draw(rare, common, rng):
    image = Image.new("RGB", (3 * CELL, 3 * CELL), "white")
    colours = [rare] * rng.randint(1, 3) + [common] * rng.randint(5, 6)
    for cell, colour in zip(rng.sample(range(9), len(colours)), colours, strict=True):
        ImageDraw.Draw(image).circle([(index + 0.5) * CELL for index in divmod(cell, 3)], RADIUS, colour)
    return image


def write(folder):
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for part, count in ROWS.items():
        pairs = [rng.sample(COLOURS, 2) for _ in range(count)]
        names = [f"images/{part}-{index}.png" for index in range(count)]
        for name, pair in zip(names, pairs, strict=True):
            draw(*pair, rng).save(folder / name)
        for file, order in {part: names, f"shuffled-{part}": names[1:] + names[:1]}.items():
            rows = (
                {"prompt": QUESTION, "image": name, "answer": rare}
                for name, (rare, _) in zip(order, pairs, strict=True)
            )
            (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("data"))
