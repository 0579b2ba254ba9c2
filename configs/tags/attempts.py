"""Lets the model try again, with its earlier proposals and their proxy scores inside <previous_attempts>."""

import re

from rewards import modification, score

from verbatim import Environment, Step

ATTEMPTS = 3


class Attempts(Environment):
    def reset(self, prompt, elements, goal, tried, **row):
        *self._before, question = prompt
        self._question = re.sub("<previous_attempts>.*", "", question["content"])
        self._elements, self._goal = elements, goal
        self._tried = list(tried)
        self._feedback = [f"{old[1]} to {old[2]}: {score(old, elements, goal, []):.1f}" for old in tried]
        self._scores = []

    def step(self, text):
        proposal = modification(text)
        self._scores.append(result := score(proposal, self._elements, self._goal, self._tried))
        if len(self._scores) == ATTEMPTS:
            return None
        self._tried.append(proposal)
        self._feedback.append(f"{proposal[1]} to {proposal[2]}: {result:.1f}" if result else "invalid or repeated: 0.0")
        # The history is compacted into one question, which has the form that SFT taught.
        content = f"{self._question}<previous_attempts>{'; '.join(self._feedback)}</previous_attempts>"
        return Step(history=[*self._before, {"role": "user", "content": content}])

    def get_reward(self):
        return max(self._scores, default=0.0)
