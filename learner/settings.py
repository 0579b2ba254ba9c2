"""All that the learner knows of a run's config."""

from dataclasses import dataclass
from typing import Self

from common.config import Config, DistillConfig, RunConfig, RunKind, TrainConfig
from common.model.source import Source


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

    @classmethod
    def of(cls, config: Config, kind: RunKind, source: Source, max_length: int) -> Self:
        return cls(
            source,
            config.train,
            config.run,
            distill=config.distill if kind == "distill" else None,
            is_supervised=kind == "sft",
            temperature=1 if kind == "sft" else config.rollout.temperature,
            max_gap=config.guard.max_logprob_gap,
            max_sampled=config.rollout.max_tokens * (config.episode.max_turns if config.has_turns else 1),
            max_length=max_length,
            episodes=config.train.groups_per_step * config.rollout.group_size,
        )
