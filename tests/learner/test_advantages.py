"""Advantages: the built-in ones against values worked out by hand, and a user's own."""

import numpy as np
import pytest

from common.config import TrainConfig
from common.errors import RunError
from common.groups import GroupId
from common.trajectory import Episode, Group, TokenSequence, from_table, to_table
from learner.objectives.advantages import with_advantages
from tests.tiny import honest_group, make_row


def advantages(groups, weights=None, **train):
    def episode(given):
        return given if isinstance(given, Episode) else Episode((make_row([1], [2]),), given)

    groups = [Group(GroupId(1, slot), 0, tuple(map(episode, own))) for slot, own in enumerate(groups)]
    found = with_advantages(groups, TrainConfig(steps=1, lr=1, **train), {"": weights or {}})
    return [[weighted.advantage for weighted in group] for group in found]


def scored(**values):
    return Episode((make_row([1], [2]),), sum(filter(None, values.values())), reward_values=values)


def two_turns(reward, turn_rewards):
    """Of two tokens and of one."""
    mask = np.array([0, 1, 1, 0, 1], np.uint8)
    columns = {"logprobs": -mask.astype(np.float32), "policy_versions": mask.astype(np.int32) - 1}
    return Episode((TokenSequence(np.arange(5, dtype=np.int32), mask, columns),), reward, turn_rewards=turn_rewards)


@pytest.mark.parametrize("kind", ["grpo", "rloo", "gdpo", "turns"])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_give_exactly_zero(scale, kind):
    found = advantages([[0.1] * 3, [1, None, None], [None, None], [0, 1]], scale_rewards=scale, advantage=kind)
    assert not any(np.any(group) for group in found[:3])


def test_unscored_episodes_stay_out_of_the_baseline():
    groups = [[1, None, 3], [10, 10]]
    assert advantages(groups, scale_rewards="none")[0] == [-1, 0, 1]
    assert advantages(groups, scale_rewards="group")[0][2] == pytest.approx(1 / (2**0.5 + 1e-4))
    assert advantages(groups, scale_rewards="batch")[0][2] == pytest.approx(1 / (22**0.5 + 1e-4))


def test_rloo_compares_each_episode_with_the_others():
    assert advantages([[0, 3, None, 6]], advantage="rloo") == [[0 - 4.5, 3 - 3, 0, 6 - 1.5]]


def test_gdpo_lets_no_reward_drown_another():
    group = [scored(wide=100, narrow=0), scored(wide=0, narrow=1), scored(wide=50, narrow=None)]
    [found] = advantages([group], {"wide": 1, "narrow": 2}, advantage="gdpo")
    first = 1 - 2 * 0.5 / 0.5**0.5
    assert found == pytest.approx([first / abs(first), -first / abs(first), 0], abs=1e-3)


def test_each_turn_gets_what_was_earned_from_it_on(frozen):
    group = Group(GroupId(1, 0), 0, (two_turns(5, [1, 0]), two_turns(2, [0, 0])))
    sent = from_table(to_table(group, frozen.fingerprint), frozen)
    [found] = advantages([sent.episodes], advantage="turns", discount=0.5)
    returns = np.array([1 + 0.5 * 4, 4, 0.5 * 2, 2])
    expected = (returns - returns.mean()) / (returns.std(ddof=1) + 1e-4)
    np.testing.assert_allclose(found, [expected[[0, 0, 1]], expected[[2, 2, 3]]])


def test_a_users_advantage_is_used_as_it_is_and_gets_the_keywords_that_it_names(make_trainer):
    def by_length(rewards, lengths):
        return [[reward * length] for reward, length in zip(rewards, lengths, strict=True)]

    trainer = make_trainer(train={"advantage": by_length})
    result = trainer.step([honest_group(trainer, [[1], [2, 3, 4]], [2, 2])])
    assert trainer.advantages == {GroupId(1, 0): [2, 6]}
    assert result.loss == pytest.approx(-(2 + 3 * 6) / 4, rel=1e-4)


@pytest.mark.parametrize("found", [[1], [1, float("nan")], [1, [1, 2]], ["a", "b"], None, 3])
def test_a_wrong_advantage_is_refused(make_trainer, found):
    trainer = make_trainer(train={"advantage": lambda rewards: found})
    with pytest.raises(RunError, match=r"train.advantage: it must give each episode a finite number"):
        trainer.step([honest_group(trainer, [[1], [2]], [0, 1])])
