"""Writes the openings of stories, for a student to continue."""

import json
import random
from itertools import product
from pathlib import Path

TIMES = ["One morning", "Last winter", "After the storm", "Late that night", "On Sunday", "Long ago", "At dawn"]
PEOPLE = ["a farmer", "the old doctor", "a young sailor", "my aunt", "the baker", "a small boy", "the queen", "a fox"]
DEEDS = ["walked to", "ran from", "came back to", "looked for", "wrote about", "dreamed of"]
PLACES = ["the river", "the market", "an empty house", "the forest", "the harbour", "the school", "a distant hill"]

if __name__ == "__main__":
    prompts = ["{}, {} {} {}.".format(*parts) for parts in product(TIMES, PEOPLE, DEEDS, PLACES)]
    rows = [{"prompt": prompt} for prompt in random.Random(0).sample(prompts, 384)]
    for name, part in {"train.jsonl": rows[:320], "eval.jsonl": rows[320:]}.items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in part))
