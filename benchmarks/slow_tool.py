"""An environment whose one tool call takes a log-normal time."""

import asyncio
import random
from collections import Counter

import verbatim

STARTED = Counter()


class SlowTool(verbatim.Environment):
    def reset(self, name, median_s=2, **row):
        self._median_s = median_s
        STARTED[name] += 1
        self._random = random.Random(f"{name}/{STARTED[name]}")  # so a prompt's waits are the same in every run

    async def step(self, text):
        self._text = text
        await asyncio.sleep(self._median_s * self._random.lognormvariate(0, 1))

    def get_reward(self):
        return random.Random(self._text).random()  # not by the order in which episodes start, which varies
