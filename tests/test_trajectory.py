from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from common.errors import FingerprintError, RunError
from common.groups import GroupId, prompt_index
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, from_table, to_table
from learner.io.inbox import Inbox
from tests.tiny import honest_group, make_row, own_logprobs

ROW = make_row([1, 2], [3, 4])


def table(frozen, row=ROW, reward=1.0, step=1, slot=0):
    episodes = Episode((row, ROW), reward), Episode((ROW,), None, trainable=False)
    return to_table(Group(GroupId(step, slot), 7, episodes), frozen.fingerprint)


def test_ids_that_would_re_encode_differently_reach_the_loss_unchanged(make_trainer, frozen):
    tokenizer, trainer = (
        Tokenizer(frozen),
        make_trainer(train={"scale_rewards": "none", "gradient_checkpointing": False}),
    )
    sampled = tokenizer.transformers.convert_tokens_to_ids(["a", "b", "c"])
    canonical = tokenizer.encode(tokenizer.text(sampled))
    assert len(canonical) == 1
    sent = honest_group(trainer, [sampled, canonical], [1, 0])
    model = trainer.policy.model
    first, second = (own_logprobs(model, episode.rows[0], frozen.id_count).sum() for episode in sent.episodes)
    (-(0.5 * first - 0.5 * second) / 4).backward()
    expected = np.linalg.norm([p.grad.norm() for p in model.parameters() if p.requires_grad])
    model.zero_grad()

    targets = []
    trainer.policy.register_forward_pre_hook(lambda module, args: targets.extend(args[0].targets))
    inbox = Inbox(frozen, 1, step=1)
    inbox.put(to_table(sent, frozen.fingerprint))
    result = trainer.step(inbox.take()[0])
    assert targets == sampled + canonical
    assert result.metrics["grad_norm"] == pytest.approx(expected, rel=1e-4)


def test_a_group_is_read_back_without_a_copy(frozen):
    sent = table(frozen)
    group = from_table(sent, frozen)
    assert [(len(e.rows), e.reward, e.trainable) for e in group.episodes] == [(2, 1.0, True), (1, None, False)]
    assert group.episodes[1].rows[0].token_ids.tolist() == [1, 2, 3, 4]
    assert np.shares_memory(group.episodes[1].rows[0].token_ids, sent["token_ids"].chunk(0).values.to_numpy())


def test_a_batch_with_another_fingerprint_is_refused(frozen):
    with pytest.raises(FingerprintError, match=f"0000.* this run's is {frozen.fingerprint[:16]}"):
        Inbox(frozen, 1, step=1).put(table(replace(frozen, fingerprint="0" * 64)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row": make_row([1], [270])}, "outside the tokenizer's"),
        ({"row": make_row([-1], [2])}, "outside the tokenizer's"),
        ({"row": make_row([1], [2], np.nan)}, "logprob is not finite"),
        ({"row": make_row([], [2])}, "no context"),
        ({"row": make_row([], [])}, "empty"),
        ({"row": replace(ROW, logprobs=ROW.logprobs[1:])}, "differ in length"),
        ({"row": replace(ROW, loss_mask=np.array([0, 1, 1, 1], np.uint8))}, "exactly the sampled"),
        ({"reward": float("inf")}, "reward is not finite"),
        ({"step": 2}, "not one of those admitted"),
        ({"slot": 1}, "not one of those admitted"),
    ],
)
def test_a_malformed_batch_is_refused(frozen, changes, message):
    with pytest.raises(RunError, match=message):
        Inbox(frozen, 1, step=1).put(table(frozen, **changes))


def test_a_table_of_another_format_is_refused(frozen):
    with pytest.raises(RunError, match="format is none"):
        from_table(pa.table({"token_ids": [[1]]}), frozen)


def test_a_step_is_its_own_groups_once_each_in_id_order(frozen):
    inbox = Inbox(frozen, 3, step=1, max_staleness=1)
    for step, slot, reward in [(2, 1, 0), (1, 2, 0), (1, 0, 1), (1, 2, 3)]:
        inbox.put(table(frozen, step=step, slot=slot, reward=reward))
    with pytest.raises(RunError, match="slots 1 did not arrive"):
        inbox.take()
    inbox.put(table(frozen, slot=1, reward=2))
    groups, archive = inbox.take()
    assert [(group.id, group.episodes[0].reward) for group in groups] == [((1, s, 0), s + 1) for s in range(3)]
    assert len(archive) == 9
    inbox.put(table(frozen, slot=0))
    with pytest.raises(RunError, match="step 2: the groups of slots 0, 2 did"):
        inbox.take()


def test_each_epoch_has_every_prompt_once_in_a_new_order():
    order = [prompt_index(GroupId(step, slot), 4, 10, 0, True) for step in range(1, 6) for slot in range(4)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
