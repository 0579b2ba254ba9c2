"""Trains the quick start briefly with each algorithm. docs/algorithms.md has the table."""

import argparse
import json
import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import verbatim
from benchmarks.measuring import MODEL
from verbatim.runtime import cluster

TASK = Path(__file__).parent.parent / "configs" / "quickstart"
F1 = {"function": f"{TASK}/rewards.py:f1", "max": 1}
# Two worked answers, which show the teacher the city and where to stop.
HINT = "Question: Where do they live?\nAnswer: They live in {CITY}<|im_end|>\n" * 2


class SecondTry(verbatim.Environment):
    def reset(self, answer, **row):
        self._answer = answer

    def step(self, text):
        [reward] = verbatim.f1([text], [self._answer])
        return verbatim.Step(None if reward == 1 else "Name only the city.", reward)


def only_measured(rewards):
    return [0] * len(rewards)


def taught(column):
    return {"teacher": {"context": HINT.replace("CITY", column)}, "train": {"advantage": only_measured}}


VARIANTS = {
    "default": {},
    "minibatches": {"train": {"minibatches": 2}},
    "ratio_mask": {"train": {"minibatches": 2, "ratio_mask": [0.5, 5]}},
    "score_centering": {"train": {"minibatches": 2, "loss": "score_centering"}},
    "overlong": {"rewards": [F1, {"function": "overlong", "options": {"buffer": 6}}]},
    "gdpo": {"rewards": [F1, "exact_match"], "train": {"advantage": "gdpo"}},
    "rloo": {"train": {"advantage": "rloo"}},
    "turns": {
        "data": {"chat": True},
        "rewards": ["f1"],
        "environment": SecondTry,
        "episode": {"max_turns": 2},
        "train": {"advantage": "turns", "discount": 0.5},
    },
    "top_p": {"rollout": {"top_p": 0.97, "top_k": 50}},
    "self_distillation": taught("answer"),
    "wrong_context": taught("other"),
}


def read(name):
    rows = [json.loads(line) for line in (TASK / f"{name}.jsonl").read_text().splitlines()]
    return [row | {"other": rows[index - 1]["answer"]} for index, row in enumerate(rows)]


def run(folder, changes, options):
    config = {
        "model": {"name": options.model, "lora": {"rank": 16, "alpha": 32}},
        "data": {"train": read("train"), "eval": read("eval")},
        "rewards": [F1],
        "scoring": {"workers": 1},
        "rollout": {"group_size": 8, "max_tokens": 12},
        "train": {"steps": options.steps, "groups_per_step": 4, "lr": options.lr, "gradient_checkpointing": False},
        "eval": {"temperature": 0},
        "run": {"dir": folder},
    }
    for name, value in changes.items():
        config[name] = config.get(name, {}) | value if isinstance(value, dict) else value
    config["train"]["lr"] /= config["train"].get("minibatches", 1)
    with redirect_stdout(StringIO()):
        return (verbatim.distill if "teacher" in config else verbatim.train)(config).evaluations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, cluster.connected():
        for name in options.variants:
            before, after = (
                record["eval_rewards/f1/mean"] for record in run(f"{folder}/{name}", VARIANTS[name], options)
            )
            print(f"{name}: held-out F1 {before:.2f} to {after:.2f}", flush=True)


if __name__ == "__main__":
    main()
