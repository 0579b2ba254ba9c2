"""Writes the quick start's data: three facts about where people live, and a question about one of them."""

import json
import random
from pathlib import Path

NAMES = ["Ana", "Ben", "Cora", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Leo", "Mia", "Noor", "Omar"]
CITIES = ["Lima", "Oslo", "Cairo", "Paris", "Tokyo", "Rome", "Delhi", "Seoul", "Dublin", "Berlin", "Madrid", "Vienna"]


def make_rows(count: int, rng: random.Random) -> list[dict[str, str]]:
    answers: dict[str, str] = {}  # by prompt, so that no held-out prompt is also trained on
    while len(answers) < count:
        homes = list(zip(rng.sample(NAMES, 3), rng.sample(CITIES, 3), strict=True))
        facts = " ".join(f"{name} lives in {city}." for name, city in homes)
        name, city = rng.choice(homes)
        # The answer is begun for the model. Asked in a chat, it settles on copying the whole fact, which scores 0.4,
        # and then seldom tries anything shorter for GRPO to reinforce.
        answers[f"{facts}\nQuestion: Where does {name} live?\nAnswer: {name} lives in"] = city
    return [{"prompt": prompt, "answer": answer} for prompt, answer in answers.items()]


if __name__ == "__main__":
    rows = make_rows(320, random.Random(0))
    for name, part in {"train.jsonl": rows[:256], "eval.jsonl": rows[256:]}.items():
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in part))
