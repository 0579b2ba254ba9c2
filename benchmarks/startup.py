"""How long a run on many chat rows takes from its command to the end of its first step. See docs/benchmarks.md.

The model is small and random, with a real model's tokenizer and template. Words are drawn by Zipf's law from 200,000,
and each text has a number of its own. A prompt has 10 to 70 words, and an answer 20 to 180.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from benchmarks.measuring import MODEL, describe_machine
from tests.tiny import assistant, make_model, user

WORDS = 200_000


def write_rows(path, count, tokenizer, with_answers):
    rng = np.random.default_rng(0)
    common = [word for word in tokenizer.convert_ids_to_tokens(range(len(tokenizer))) if word.isascii()]
    common = [word for word in common if word.isalpha()]
    words = common + ["".join(pair) for pair in rng.choice(common, (WORDS - len(common), 2))]
    odds = 1 / np.arange(1, WORDS + 1)
    stream = [words[index] for index in rng.choice(WORDS, 5_000_000, p=odds / odds.sum())]

    def text(least, most):
        start = rng.integers(len(stream) - most)
        return f"{' '.join(stream[start : start + rng.integers(least, most)])} {rng.integers(10**5)}."

    with path.open("w") as file:
        for _ in range(count):
            prompt = [{"role": "system", "content": "You are a careful assistant."}, user(text(10, 70))]
            row = (
                {"messages": [*prompt, assistant(text(20, 180))]} if with_answers else {"prompt": prompt, "answer": "7"}
            )
            file.write(json.dumps(row) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    parser.add_argument("--commands", nargs="+", default=["train", "sft"])
    arguments = parser.parse_args()
    describe_machine("ray", "tokenizers")
    with tempfile.TemporaryDirectory() as name:
        folder, tokenizer = Path(name), AutoTokenizer.from_pretrained(MODEL)
        model = make_model(folder / "model", tokenizer=tokenizer, max_position_embeddings=2048)
        for command in arguments.commands:
            write_rows(rows := folder / "rows.jsonl", arguments.rows, tokenizer, command == "sft")
            config = {
                "model": {"name": str(model)},
                "data": {"train": str(rows)},
                "train": {"steps": 1, "groups_per_step": 2, "lr": 1e-4},
                "metrics": {"port": None},
                "run": {"dir": str(folder / command)},
            }
            if command == "train":
                config |= {"rewards": ["f1"], "rollout": {"engine": "torch", "group_size": 2, "max_tokens": 8}}
                config |= {"guard": {"dead_signal": "warn"}}  # a random model earns nothing
            (folder / "config.yaml").write_text(json.dumps(config))
            started, before = time.time(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
            call = [sys.executable, "-m", "verbatim", command, folder / "config.yaml"]
            subprocess.run(call, stdout=sys.stderr, check=True)
            seconds = (folder / command / "metrics.jsonl").stat().st_mtime - started
            cpu = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
            data = f"{arguments.rows:,} rows in {rows.stat().st_size / 1e6:.0f} MB"
            print(
                f"{command}, {data}: step 1 ends at {seconds:.0f} s; the driver's CPU time is {cpu:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
