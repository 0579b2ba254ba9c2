"""Which prompt, with which seeds, goes into each group."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from actors.rewards.worker import TrainerState
from actors.rollout.tasks import GroupTask
from common.config import Config, Task
from common.data.examples import Example
from common.groups import GroupId, derive_seed, prompt_index, whose_turn
from verbatim.runtime.difficulty import Difficulty

PROBE_SAMPLES = 4
PROBE_TOKENS = 16
MOST_REDRAWS = 100


@dataclass(frozen=True)
class Prompts:
    config: Config
    train: Sequence[Example]
    held_out: Sequence[Example]
    difficulty: Difficulty | None = None

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        return self.config.all_tasks

    @cached_property
    def _rows(self) -> dict[str, list[Example]]:
        return {name: [row for row in self.train if row.task == name] for name in self._tasks}

    def example(self, group: GroupId) -> Example:
        train, seed = self.config.train, self.config.run.seed
        row = self._at((group.step - 1) * train.groups_per_step + group.slot, group)
        if self.difficulty:
            self.difficulty.read_through(group.step - 1 - train.max_staleness)
            draws = random.Random(derive_seed(seed, "difficulty", group))
            for _ in range(MOST_REDRAWS):
                if draws.random() < self.difficulty.chance(row):
                    break
                [name] = draws.choices(list(self._tasks), [task.weight for task in self._tasks.values()])
                row = self._rows[name][int(draws.random() * len(self._rows[name]))]
        return row

    def _at(self, position: int, group: GroupId) -> Example:
        index, position = whose_turn(position, [task.weight for task in self._tasks.values()])
        name, seed = list(self._tasks)[index], self.config.run.seed
        rows, seed = self._rows[name], derive_seed(seed, name) if name else seed
        return rows[prompt_index(group, position, len(rows), seed, self._tasks[name].data.shuffle)]

    def for_group(self, group: GroupId) -> GroupTask:
        rollout, may_refill = self.config.rollout, group.refill < self.config.train.max_refills
        row, seeds = self.example(group), self._seeds(rollout.group_size, "train", group)
        sampling = self._tasks[row.task].max_tokens, rollout.temperature, self._state(group.step - 1)
        return GroupTask(group, row, seeds, *sampling, rollout.top_p, rollout.kept_tokens, may_refill=may_refill)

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
                settings.max_tokens or self._tasks[row.task].max_tokens,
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

        def group(number: int) -> GroupTask:
            row = self.train[(step + number) % len(self.train)]
            seeds = self._seeds(PROBE_SAMPLES, "probe", step, number)
            sampling = min(PROBE_TOKENS, self._tasks[row.task].max_tokens), rollout.temperature, self._state(step)
            return GroupTask(GroupId(step, number), row, seeds, *sampling, rollout.top_p, rollout.kept_tokens)

        return group

    def _seeds(self, count: int, *purpose: object) -> tuple[int, ...]:
        return tuple(derive_seed(self.config.run.seed, *purpose, sample) for sample in range(count))

    def _state(self, steps_done: int) -> TrainerState:
        train = self.config.train
        return TrainerState(steps_done, train.steps, steps_done * train.groups_per_step / max(1, len(self.train)))
