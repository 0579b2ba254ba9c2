"""Turns each group's rewards into advantages. A built-in function has the same signature as a user's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from statistics import fmean, stdev
from typing import Any

import numpy as np

from common.config import TrainConfig
from common.groups import is_flat
from common.trajectory import Episode, Group
from learner.model.packing import WeightedEpisode

EPSILON = 1e-4

Rewards = Sequence[float | None]  # None for an episode that is unscored
Values = Sequence[float | Sequence[float]]  # for each episode a number, or one for each of its turns
Advantage = Callable[..., Values]


def grpo(rewards: Rewards, **_: Any) -> list[float]:
    """An unscored episode stays out of the baseline and gets 0."""
    if is_flat(rewards) in (True, None):  # a mean can be off in its last bit, which the scaling would magnify
        return [0.0] * len(rewards)
    mean = fmean(_known(rewards))
    return [0.0 if reward is None else reward - mean for reward in rewards]


def rloo(rewards: Rewards, **_: Any) -> list[float]:
    """The baseline is the mean of the other episodes."""
    count = len(_known(rewards))
    return [value * count / max(1, count - 1) for value in grpo(rewards)]


def gdpo(rewards: Rewards, reward_values: Mapping[str, Rewards], weights: Mapping[str, float], **_: Any) -> Values:
    """Each reward is standardised by itself, so that one with a wide range cannot drown the others."""
    total = np.zeros(len(rewards))
    for name, values in reward_values.items():
        scored = [None if reward is None else value for reward, value in zip(rewards, values, strict=True)]
        total += weights[name] * np.array(grpo(scored)) / _spread(scored)
    return total.tolist()


def turns(rewards: Rewards, turn_rewards: Sequence[Sequence[float]], config: TrainConfig, **_: Any) -> Values:
    """Each turn's return, which is what was earned from it on, standardised over all turns of the group."""
    returns: list[Rewards] = []
    for reward, own in zip(rewards, turn_rewards, strict=True):
        backwards = accumulate(reversed(own), lambda later, now: now + config.discount * later)
        returns.append([None if reward is None else value for value in backwards][::-1])
    values, spread = iter(grpo(pooled := [value for own in returns for value in own])), _spread(pooled)
    return [[next(values) / spread for _ in own] for own in returns]


ADVANTAGES: dict[str, Advantage] = {function.__name__: function for function in (grpo, rloo, gdpo, turns)}


def arguments(group: Group, train: TrainConfig, weights: Mapping[str, float]) -> dict[str, Any]:
    """All that an advantage function may ask for besides the rewards."""
    episodes = group.episodes
    return {
        "reward_values": {name: [episode.reward_values.get(name) for episode in episodes] for name in weights},
        "weights": dict(weights),
        "turn_rewards": list(map(_turn_rewards, episodes)),
        "lengths": [episode.sampled_tokens for episode in episodes],
        "finish_reasons": [episode.finish_reason for episode in episodes],
        "task": group.task,
        "step": group.id.step,
        "config": train,
    }


def with_advantages(
    groups: Sequence[Group],
    train: TrainConfig,
    weights: Mapping[str, Mapping[str, float]] | None = None,
    own: Advantage | None = None,
) -> list[list[WeightedEpisode]]:
    """Every episode with its advantage, scaled. `weights` are those of each task's rewards."""
    function, rewards = own or ADVANTAGES[train.advantage], [[e.reward for e in group.episodes] for group in groups]
    values = [
        function(list(scores), **arguments(group, train, (weights or {}).get(group.task, {})))
        for group, scores in zip(groups, rewards, strict=True)
    ]
    return [
        [
            WeightedEpisode(episode, _for_tokens(value, episode) / divisor)
            for episode, value in zip(group.episodes, found, strict=True)
        ]
        for group, found, divisor in zip(groups, values, _divisors(rewards, values, train), strict=True)
    ]


def _for_tokens(value: float | Sequence[float], episode: Episode) -> float | np.ndarray:
    return np.repeat(value, episode.turn_lengths) if isinstance(value, Sequence) else value


def _divisors(rewards: Sequence[Rewards], values: Sequence[Any], train: TrainConfig) -> list[float]:
    scale = train.scale_rewards
    if scale == "auto":
        scale = "group" if train.advantage == "grpo" and train.loss != "dr_grpo" else "none"
    if train.advantage == "gdpo":
        pairs = (zip(*own, strict=True) for own in zip(rewards, values, strict=True))
        return [_spread([value for own in pairs for reward, value in own if reward is not None])] * len(rewards)
    if scale == "none" or train.advantage == "turns":
        return [1] * len(rewards)
    if scale == "batch":
        return [_spread([reward for own in rewards for reward in own])] * len(rewards)
    return list(map(_spread, rewards))


def _turn_rewards(episode: Episode) -> list[float]:
    """What was given for the whole episode counts as the last turn's."""
    earlier = list(episode.turn_rewards[:-1]) or [0.0] * (len(episode.turn_lengths) - 1)
    return [*earlier, (episode.reward or 0) - sum(earlier)]


def _known(rewards: Rewards) -> list[float]:
    return [reward for reward in rewards if reward is not None]


def _spread(rewards: Rewards) -> float:
    return 1 if is_flat(rewards) in (True, None) else stdev(_known(rewards)) + EPSILON
