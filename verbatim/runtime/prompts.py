"""Which prompt, with which seeds, goes into each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from actors.rewards.worker import TrainerState
from actors.rollout.tasks import GroupTask
from common.config import Config
from common.data.examples import Example
from common.groups import GroupId, derive_seed, prompt_index

PROBE_SAMPLES = 4
PROBE_TOKENS = 16


@dataclass(frozen=True)
class Prompts:
    config: Config
    train: Sequence[Example]
    held_out: Sequence[Example]

    def example(self, group: GroupId) -> Example:
        config, size = self.config, self.config.train.groups_per_step
        return self.train[prompt_index(group, size, len(self.train), config.run.seed, config.data.shuffle)]

    def for_group(self, group: GroupId) -> GroupTask:
        rollout, may_refill = self.config.rollout, group.refill < self.config.train.max_refills
        row, seeds = self.example(group), self._seeds(rollout.group_size, "train", group)
        state = self._state(group.step - 1)
        return GroupTask(group, row, seeds, rollout.max_tokens, rollout.temperature, state, may_refill=may_refill)

    def for_evaluation(self, step: int, answers: int) -> list[GroupTask]:
        """Every evaluation has the same seeds, so that only the weights differ between them.

        The first `answers` rows report what was said.
        """
        settings = self.config.eval
        return [
            GroupTask(
                GroupId(step, slot),
                row,
                self._seeds(settings.samples, "eval", row.id),
                self.config.eval_max_tokens,
                settings.temperature,
                self._state(step),
                settings.top_p,
                settings.top_k,
                wants_answers=slot < answers,
            )
            for slot, row in enumerate(self.held_out)
        ]

    def for_probe(self, step: int) -> Callable[[int], GroupTask]:
        """A probe has as many groups as it needs, each with the next row."""
        rollout = self.config.rollout
        tokens = min(PROBE_TOKENS, rollout.max_tokens)

        def group(number: int) -> GroupTask:
            row, seeds = (
                self.train[(step + number) % len(self.train)],
                self._seeds(PROBE_SAMPLES, "probe", step, number),
            )
            return GroupTask(GroupId(step, number), row, seeds, tokens, rollout.temperature, self._state(step))

        return group

    def _seeds(self, count: int, *purpose: object) -> tuple[int, ...]:
        return tuple(derive_seed(self.config.run.seed, *purpose, sample) for sample in range(count))

    def _state(self, steps_done: int) -> TrainerState:
        train = self.config.train
        return TrainerState(steps_done, train.steps, steps_done * train.groups_per_step / max(1, len(self.train)))
