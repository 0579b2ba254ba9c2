"""`verbatim init`: a small project that trains as it is, with the quick start's task."""

import json
import random
from pathlib import Path

from common.errors import InputError

NAMES = ["Ana", "Ben", "Cora", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor", "Omar"]
CITIES = ["Lima", "Oslo", "Cairo", "Paris", "Tokyo", "Rome", "Delhi", "Seoul", "Dublin", "Berlin", "Madrid", "Vienna"]

CONFIG = """\
# Train with `verbatim train config.yaml`. Any key can be overridden there, as in train.steps=10.
model:
  name: {model}  # a hub name, a folder, or an earlier run
  lora: {{rank: 16}}  # null trains all weights
data:
  train: train.jsonl  # or JSON, CSV, Parquet, a folder, a glob or a data set of the hub
  eval: eval.jsonl
  chat: false  # true sends each prompt through the chat template
rewards:
  - {{function: "rewards.py:brief_and_right", max: 1}}
rollout:
  group_size: 8  # samples of each prompt, which are compared with each other
  max_tokens: 12
train:
  steps: 60
  groups_per_step: 4
  lr: 4.0e-4  # for a model of billions of weights, start near 2.0e-5
run:
  dir: runs/first  # relative to the current folder; the same command resumes it
  checkpoint_every: 10
"""
REWARDS = '''\
import re


def brief_and_right(completions, answer, **kwargs):
    """1 for the answer alone, less for each extra word, and 0 without it.

    Each column of the data arrives as a list under its own name. A completion is a string, or for a chat a list of
    messages. Return None for one that cannot be judged.
    """
    scores = []
    for completion, truth in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        words = re.findall(r"\\w+", text.lower())
        scores.append(2 / (1 + len(words)) if truth.lower() in words else 0.0)
    return scores
'''


def write(folder: Path, model: str) -> None:
    rows = [json.dumps(row) + "\n" for row in _rows(320, random.Random(0))]
    contents = {
        "config.yaml": CONFIG.format(model=json.dumps(model, ensure_ascii=False)),
        "rewards.py": REWARDS,
        "train.jsonl": "".join(rows[:256]),
        "eval.jsonl": "".join(rows[256:]),
    }
    if taken := [name for name in contents if (folder / name).exists() or (folder / name).is_symlink()]:
        raise InputError(f"{folder} already has {', '.join(taken)}, so nothing was written; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write in {folder}: {error.strerror}") from None


def _rows(count: int, rng: random.Random) -> list[dict[str, str]]:
    answers: dict[str, str] = {}  # by prompt, so that no held-out prompt is also trained on
    while len(answers) < count:
        homes = list(zip(rng.sample(NAMES, 3), rng.sample(CITIES, 3), strict=True))
        facts = " ".join(f"{name} lives in {city}." for name, city in homes)
        name, city = rng.choice(homes)
        # The answer is begun for the model. Asked in a chat, it settles on copying the whole fact, which scores 0.4,
        # and then seldom tries anything shorter for GRPO to reinforce.
        answers[f"{facts}\nQuestion: Where does {name} live?\nAnswer: {name} lives in"] = city
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]
