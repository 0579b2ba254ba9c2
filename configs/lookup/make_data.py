"""Writes the recipe's data. Episodes look up either person: SFT teaches the tool, and GRPO whom to ask for."""

import json
import random
from pathlib import Path

from directory import NAMES, room

QUESTIONS = [
    "I have met {other}. Which room is {wanted} in?",
    "Which room is {wanted} in? I came with {other}.",
    "{other} sent me to see {wanted}. Which room?",
    "I need the room of {wanted}, not {other}.",
]
HELD_OUT = 12  # people, whom no training row names


def make_row(names, rng):
    wanted, other = rng.sample(names, 2)
    asked = rng.choice([wanted, other])
    call = {"type": "function", "function": {"name": "room", "arguments": {"name": asked}}}
    completion = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(room(asked))},
        {"role": "assistant", "content": str(room(asked))},
    ]
    question = rng.choice(QUESTIONS).format(wanted=wanted, other=other)
    return {"prompt": question, "completion": completion, "answer": str(room(wanted))}


if __name__ == "__main__":
    rng = random.Random(0)
    names = NAMES.split()
    rng.shuffle(names)
    for file, part, count in [("train.jsonl", names[HELD_OUT:], 256), ("eval.jsonl", names[:HELD_OUT], 48)]:
        Path(__file__).with_name(file).write_text("".join(json.dumps(make_row(part, rng)) + "\n" for _ in range(count)))
