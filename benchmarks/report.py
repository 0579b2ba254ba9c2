"""How well `verbatim report` keeps to its token budget, as episodes get longer.

    python -m benchmarks.report [--tokens N]

Each run has 12 steps of made-up episodes, in a small byte-level tokenizer. The time is that of writing the page.
"""

import argparse
import json
import re
import tempfile
import time
from pathlib import Path

import numpy as np

import verbatim
from benchmarks.measuring import describe_machine, spread
from common.config import ModelConfig
from common.groups import GroupId
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, to_table
from tests import tiny

# Episodes in a step, rows in an episode, and tokens in a row.
SHAPES = [(128, 1, 500), (16, 1, 8000), (4, 1, 128_000), (4, 20, 16_000)]


def write_run(folder, frozen, steps, episodes, rows, length):
    ids = np.resize(Tokenizer(frozen).encode("hello you, 你好 and the café. "), length)
    row = tiny.make_row(ids[: length // 4], ids[length // 4 :])
    store = RunStore(folder)
    for step in range(1, steps + 1):
        group = Group(GroupId(step, 0), 0, tuple(Episode((row,) * rows, float(n % 2)) for n in range(episodes)))
        store.write_archive(step, to_table(group, frozen.fingerprint))
    tiny.write_tokenizer(frozen, folder)
    for name in ("run.json", "config.yaml"):
        (folder / name).write_text("{}")


def episodes_of(page):
    [found] = json.loads(re.search(r'id="data">(.*?)</script>', page.read_text())[1])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=300_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    describe_machine("pyarrow", "tokenizers")
    print("| Episodes in a step | Tokens in each | Of the budget | Page (MB) | Seconds |\n" + "| --- " * 5 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        frozen = tiny.freeze(ModelConfig(name=str(tiny.make_model(Path(scratch, "model"), "llama"))))
        for episodes, rows, length in SHAPES:
            write_run(run := Path(scratch, f"run-{rows}-{length}"), frozen, 12, episodes, rows, length)
            times = []
            for _ in range(options.repeats):
                start = time.perf_counter()
                page = verbatim.report(run, out=run / "report.html", tokens=options.tokens)
                times.append(time.perf_counter() - start)
            held = sum(len(row) for episode in episodes_of(page) for row in episode["rows"])
            figures = f"{held / options.tokens:.2f} | {page.stat().st_size / 1e6:.1f} | {spread(times)}"
            print(f"| {episodes} | {rows} x {length:,} | {figures} |")


if __name__ == "__main__":
    main()
