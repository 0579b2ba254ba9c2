"""All that the learner knows of a run's config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from common.config import Config, DistillConfig, RunConfig, RunKind, TrainConfig
from common.model.source import Source
from common.user_code import UserCode


@dataclass(frozen=True)
class LearnerSettings:
    source: Source
    train: TrainConfig
    run: RunConfig
    distill: DistillConfig | None
    is_supervised: bool
    temperature: float
    max_gap: float | None
    max_sampled: int  # tokens in an episode
    max_length: int  # of a sequence
    episodes: int  # in a step
    weights: Mapping[str, Mapping[str, float]]  # of each task's rewards
    code: Mapping[str, UserCode]  # the "loss" and the "advantage", if they are the user's own
    shares_gpu: bool = False  # a base in nf4 then stays in the node's memory

    @classmethod
    def of(
        cls, config: Config, kind: RunKind, source: Source, max_length: int, code: Mapping[str, UserCode] | None = None
    ) -> Self:
        return cls(
            source,
            config.train,
            config.run,
            distill=config.distill if kind == "distill" else None,
            is_supervised=kind == "sft",
            temperature=1 if kind == "sft" else config.rollout.temperature,
            max_gap=config.guard.max_logprob_gap,
            max_sampled=max(task.max_sampled for task in config.all_tasks.values()),
            max_length=max_length,
            episodes=config.train.groups_per_step * config.rollout.group_size,
            weights={name: task.reward_weights for name, task in config.all_tasks.items()},
            code=code or {},
        )
