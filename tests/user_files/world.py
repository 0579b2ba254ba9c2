"""Tools and environments as a user would write them, good and bad."""

import asyncio
import os
import random
import threading
import time
from contextlib import suppress
from pathlib import Path

import verbatim
from verbatim import Step


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


def obey(order: str) -> str:
    """Does as it is told.

    Args:
        order: What to do.
    """
    verb, _, what = order.partition(" ")
    while verb == "await" and not Path(what).exists():
        time.sleep(0.01)
    actions = {
        "hang": threading.Event().wait,
        "die": lambda: os._exit(1),
        "raise": lambda: 1 / 0,
        "touch": Path(what).touch,
    }
    while verb == "spin":
        with suppress(Exception):
            Path(what).write_text("busy")
    actions |= {"overflow": lambda: 10**5000, "pid": os.getpid, "interrupt": _interrupt}
    return actions[verb]() if verb in actions else what


def _interrupt():
    raise KeyboardInterrupt


async def nap(seconds: float) -> str:
    """Sleeps.

    Args:
        seconds: How long.
    """
    await asyncio.sleep(seconds)
    return "awake"


def undocumented(a):
    return a


class Counter:
    """As in TRL."""

    def reset(self, start, **row):
        self.count = start
        return f" Start at {start}."

    def increment(self, by: int) -> int:
        """Counts on.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    async def get_reward(self):
        return self.count


def from_environment(environments, **kwargs):
    return [10 * environment.count for environment in environments]


class Quiz(verbatim.Environment):
    async def step(self, text):
        answers = {
            "right": Step("More?", 1),
            "wrong": "No.",
            "forget": Step(history=[{"role": "user", "content": "Anew"}]),
        }
        return {"done": None, "nan": Step(reward=float("nan")), **answers}[text]


class Chaos(verbatim.Environment):
    """Replies at random, now and then with a new history, and rewards low characters."""

    def reset(self, prompt, **row):
        self._prompt = prompt

    def step(self, text):
        rng = random.Random(text)
        reward = sum(character < "\x80" for character in text) / (1 + len(text))
        reply = rng.choice(["abc", "好", "<|im_end|>", " ", "..."]) * rng.randint(1, 3)
        if rng.random() < 0.2:
            return Step(history=[*self._prompt, {"role": "assistant", "content": text}], reply=reply, reward=reward)
        return Step(reply if rng.random() < 0.85 else None, reward)


class Obedient(verbatim.Environment):
    def reset(self, order, **row):
        self._order = order

    def step(self, text):
        obey(self._order)


class Patient(verbatim.Environment):
    def reset(self, **row):
        self._replies = ["Go on."]

    def step(self, text):
        return self._replies.pop() if self._replies else None
