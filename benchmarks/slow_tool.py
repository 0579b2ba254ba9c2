"""An environment whose one tool call takes a log-normal time, with a median of 2 s."""

import asyncio
import random
from collections import Counter

import verbatim

STARTED = Counter()


class SlowTool(verbatim.Environment):
    def reset(self, name, **row):
        STARTED[name] += 1
        self._random = random.Random(f"{name}/{STARTED[name]}")  # so a prompt's waits are the same in every run

    async def step(self, text):
        await asyncio.sleep(2 * self._random.lognormvariate(0, 1))

    def get_reward(self):
        return self._random.random()
