"""Turns each group's rewards into advantages, one per episode."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal

from common.config import TrainConfig
from common.groups import is_flat
from common.trajectory import Group
from learner.model.packing import WeightedEpisode

EPSILON = 1e-4


def advantages(groups: Sequence[Sequence[float | None]], scale: Literal["group", "batch", "none"]) -> list[list[float]]:
    """An unscored episode stays out of the baseline and gets 0."""
    scored = [[reward for reward in rewards if reward is not None] for rewards in groups]
    everything = [reward for rewards in scored for reward in rewards]
    batch_spread = stdev(everything) if scale == "batch" and len(everything) > 1 else 0.0
    result = []
    for rewards, known in zip(groups, scored, strict=True):
        if len(known) < 2 or is_flat(known):  # a mean can be off in its last bit, which the division would magnify
            result.append([0.0] * len(rewards))
            continue
        mean = fmean(known)
        divisor = 1.0 if scale == "none" else (stdev(known) if scale == "group" else batch_spread) + EPSILON
        result.append([0.0 if reward is None else (reward - mean) / divisor for reward in rewards])
    return result


def with_advantages(groups: Sequence[Group], train: TrainConfig) -> list[list[WeightedEpisode]]:
    """The episodes that add to the gradient. Without a KL term or a teacher, one whose advantage is 0 adds nothing."""
    scale = train.scale_rewards
    if scale == "auto":
        scale = "none" if train.loss == "dr_grpo" else "group"
    values = advantages([[episode.reward for episode in group.episodes] for group in groups], scale)
    return [
        [
            WeightedEpisode(episode, advantage)
            for episode, advantage in zip(group.episodes, group_values, strict=True)
            if episode.trainable and (advantage or train.kl_coef or episode.has_teacher_scores)
        ]
        for group, group_values in zip(groups, values, strict=True)
    ]
