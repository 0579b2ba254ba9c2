from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from actors.engines import Sample
from common.errors import FingerprintError, RunError
from common.groups import GroupId, is_flat, prompt_index
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, Turn, from_table, to_sequences, to_table
from learner.io.inbox import Inbox
from learner.model.packing import WeightedEpisode, pack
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
    first, second = (own_logprobs(model, episode.sequences[0], frozen.id_count).sum() for episode in sent.episodes)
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
    assert [(len(e.sequences), e.reward, e.trainable) for e in group.episodes] == [(2, 1.0, True), (1, None, False)]
    assert group.episodes[1].sequences[0].token_ids.tolist() == [1, 2, 3, 4]
    assert np.shares_memory(group.episodes[1].sequences[0].token_ids, sent["token_ids"].chunk(0).values.to_numpy())


def test_a_new_column_passes_through_transport_packing_and_the_archive(frozen, tmp_path):
    def turn(context, ids):
        own = {"weight": np.array(ids, np.float16) / 2, "pair": np.array([[i, -i] for i in ids], np.int16)}
        return Turn(context, ids, Sample(ids, [-1] * len(ids), [0] * len(ids)).as_turn(context).columns | own)

    episode = Episode(to_sequences([turn([1], [2, 3]), turn([1, 2, 3, 4], [5]), turn([6], [7])]))
    RunStore(tmp_path).write_archive(1, to_table(Group(GroupId(1, 0), 0, (episode,)), frozen.fingerprint))
    archived = RunStore(tmp_path).read_archive(1)
    assert archived["weight"].to_pylist() == [[0, 1, 1.5, 0, 2.5], [0, 3.5]]
    [batch] = pack([[WeightedEpisode(from_table(archived, frozen).episodes[0], 1)]], 100)
    assert batch.targets.tolist() == [2, 3, 5, 7] == (2 * batch.columns["weight"]).tolist()
    assert batch.columns["pair"].tolist() == [[2, -2], [3, -3], [5, -5], [7, -7]]


@pytest.mark.parametrize(
    ("rewards", "flat"), [([0.3, 0.1 + 0.2, None], True), ([0, 1e-6], False), ([1, None], None), ([], None)]
)
def test_what_a_flat_group_is(rewards, flat):
    assert is_flat(rewards) is flat


def test_a_batch_with_another_fingerprint_is_refused(frozen):
    with pytest.raises(FingerprintError, match=f"0000.* this run's is {frozen.fingerprint[:16]}"):
        Inbox(frozen, 1, step=1).put(table(replace(frozen, fingerprint="0" * 64)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"row": make_row([1], [270])}, "outside the tokenizer's"),
        ({"row": make_row([-1], [2])}, "outside the tokenizer's"),
        ({"row": make_row([1], [2], np.nan)}, "logprobs is not finite"),
        ({"row": make_row([], [2])}, "no context"),
        ({"row": make_row([], [])}, "empty"),
        ({"row": replace(ROW, columns=ROW.columns | {"logprobs": np.zeros(3, np.float32)})}, "differ in length"),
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


def test_a_table_of_two_groups_is_refused(frozen):
    with pytest.raises(RunError, match="exactly one group"):
        from_table(pa.concat_tables([table(frozen), table(frozen, slot=1)]), frozen)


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
    order = [
        prompt_index(GroupId(step, slot), 4 * (step - 1) + slot, 10, 0, True)
        for step in range(1, 6)
        for slot in range(4)
    ]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
