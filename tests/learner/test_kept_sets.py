"""The learner's logprobs over the sampler's kept sets and at its likeliest tokens, against a plain reference."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from actors.engines import Sample
from common.errors import RunError
from common.groups import GroupId
from common.store import RunStore
from common.trajectory import NO_ID, NO_LOGPROB, Episode, Group, from_table, to_sequences, to_table
from learner.model import kernels
from learner.model.packing import WeightedEpisode, pack
from learner.model.policy import Policy
from learner.model.sharding import ALONE
from tests.learner.test_policy import ID_COUNT, load
from tests.learner.test_ranks import assert_same, on_two_ranks, play, setting  # noqa: F401
from tests.tiny import TAGS, gradient, start_stage

PROMPT, TEMPERATURE = [5, 6, 7, 8], 0.7


def sampled_group(kept=True, top=True, widest=12, likely=()):
    """Episodes of two turns. Their sets have from one ID to `widest`, and all the larger ones hold `likely`."""
    random = np.random.default_rng(0)

    def turn(context, length):
        sizes = [1, widest, *random.integers(2, widest, length - 2)]
        sets = [np.array([*likely, *random.permutation(range(9, 250))][:size]) for size in sizes]
        sample = Sample([int(random.choice(ids)) for ids in sets], [-1.0] * length, [0] * length)
        if kept:
            sample.kept = sets
        if top:
            sample.top_ids = [[*ids, *[300] * 8][:8] for ids in sets]  # vLLM may name a spare row of the head
            sample.top_logprobs = [([-2.0] * len(ids) + [-np.inf] * 8)[:8] for ids in sets]
        return sample.as_turn(context)

    def episode(index):
        first = turn(PROMPT, 3 + index)
        return Episode(to_sequences([first, turn([*PROMPT, *first.ids, 1, 2], 4)]), index)

    return Group(GroupId(1, 0), 0, tuple(map(episode, range(3))))


def as_batch(group):
    [batch] = pack([[WeightedEpisode(episode, 1) for episode in group.episodes]], 1000)
    return batch


def plain_logprobs(model, group, id_count):
    """[sampled tokens, IDs], from each row's own forward pass."""
    found = []
    for [row] in (episode.sequences for episode in group.episodes):
        logits = model(input_ids=torch.tensor(row.token_ids[None]).long(), use_cache=False).logits
        logits = logits[0, np.flatnonzero(row.loss_mask) - 1, :id_count] / TEMPERATURE
        if "kept_ids" in row.columns:
            allowed = torch.full_like(logits, -torch.inf)
            for at, ids in enumerate(np.split(row.columns["kept_ids"], row.sampled("kept_counts").cumsum()[:-1])):
                allowed[at, ids.tolist()] = 0
            logits = logits + allowed
        found.append(logits.log_softmax(-1))
    return torch.cat(found)


def assert_matches_plain(policy, group):
    batch, model = as_batch(group), policy.model
    policy.chunk_tokens = 7
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    logprobs = plain_logprobs(model, group, policy.distribution.id_count)
    model.set_attn_implementation(before)
    chosen, *others = policy(batch)
    found, ids = chosen[:, None], torch.tensor(batch.targets[:, None])
    if "top_ids" in batch.columns:
        found, ids = torch.cat([found, others[-1]], 1), torch.cat([ids, torch.tensor(batch.columns["top_ids"])], 1)
        assert (ids == NO_ID).any()
    expected = logprobs.gather(1, ids.clamp(min=0)).masked_fill(ids == NO_ID, NO_LOGPROB)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    weights, gradients = torch.randn(ids.shape, generator=torch.Generator().manual_seed(0)), []
    for values in (found, expected):
        (weights * values).sum().backward()
        gradients.append(gradient(model))
    assert gradients[1].norm() > 1
    assert (gradients[0] - gradients[1]).norm() / gradients[1].norm() < 1e-4


@pytest.mark.parametrize("columns", ["kept", "top", "kept and top"])
@pytest.mark.parametrize(("architecture", "lora"), [("gemma2", {"rank": 4}), ("granite", None)])
def test_logprobs_and_gradients_are_the_plain_ones(model_folder, architecture, lora, columns):
    """The first has a frozen head with tag rows and a soft cap, and the second a scaled head that trains."""
    sections = {"model": {"lora": lora, "tags": TAGS}, "rollout": {"temperature": TEMPERATURE}}
    trainer = start_stage(model_folder(architecture), None, False, train={"gradient_checkpointing": False}, **sections)
    group = sampled_group("kept" in columns, "top" in columns, likely=list(trainer.tokenizer.tags.values())[-2:])
    assert_matches_plain(trainer.policy, from_table(to_table(group, trainer.tokenizer.fingerprint), trainer.tokenizer))


def test_the_entropy_and_what_distillation_reads_stay_over_the_whole_vocabulary(model_folder):
    policy = Policy(load(model_folder(), lora=True), ID_COUNT, 1, torch.float32, top_k=3)
    narrow, whole = (policy(as_batch(sampled_group(kept, top=False))) for kept in (True, False))
    assert (narrow[0] > whole[0]).all()
    torch.testing.assert_close(narrow[1:], whole[1:])
    slopes = []
    for outputs in (narrow, whole):
        outputs[2].sum().backward()
        slopes.append(gradient(policy.model))
    torch.testing.assert_close(*slopes)


def test_the_kl_reference_has_the_same_sets(make_trainer):
    trainer = make_trainer(train={"kl_coef": 0.1, "max_staleness": 1}, guard={"max_logprob_gap": 100})
    first, second = (trainer.step([sampled_group(top=False)]).metrics["kl"] for _ in range(2))
    assert first < 1e-8 < 1e-4 < second


def test_the_compiled_head_is_not_compiled_again_for_a_sets_width(model_folder, monkeypatch):
    monkeypatch.setattr(kernels, "compiled", partial(kernels.compiled, backend="aot_eager"))
    policy = Policy(load(model_folder(), lora=True), ID_COUNT, TEMPERATURE, torch.float32)
    policy._score = partial(kernels.compiled_score, policy.distribution)
    assert_matches_plain(policy, sampled_group(kept=False, top=False))
    with torch.compiler.set_stance("fail_on_recompile"):
        for top, widest in [(False, 3), (False, 40), (True, 17)]:
            assert_matches_plain(policy, sampled_group(top=top, widest=widest))


@pytest.mark.cluster
@pytest.mark.parametrize("top", [False, True])
def test_two_ranks_train_as_one_does(on_two_ranks, model_folder, tmp_path, top):  # noqa: F811
    config, frozen, _ = setting(model_folder, tmp_path, "lora-tags-tied")
    config = config.model_copy(update={"guard": config.guard.model_copy(update={"max_logprob_gap": 100})})
    group = sampled_group(top=top)
    lone = replace(group, episodes=(group.episodes[0], replace(group.episodes[1], trainable=False)))  # a rank idles
    assert_same(on_two_ranks(config, frozen, [[group], [lone]]), play(ALONE, config, frozen, [[group], [lone]]))


def test_sets_are_archived_without_padding(frozen, tmp_path):
    sample = Sample([3, 4], [-1, 0], [0, 0], kept=[np.array([9, 3, 2]), np.array([4])])
    episode = Episode(to_sequences([sample.as_turn([1]), sample.as_turn([1, 3, 4, 7])]))
    RunStore(tmp_path).write_archive(1, to_table(Group(GroupId(1, 0), 0, (episode,)), frozen.fingerprint))
    [row] = RunStore(tmp_path).read_archive(1).to_pylist()
    assert (row["kept_counts"], row["kept_ids"]) == ([0, 3, 1, 0, 3, 1], [9, 3, 2, 4] * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kept_ids": [9, 3, 270]}, "a kept ID is outside"),
        ({"kept_ids": [-1, 3, 4]}, "a kept ID is outside"),
        ({"kept_ids": [9, 4, 3]}, "each sampled token once"),
        ({"kept_ids": [3, 3, 4]}, "each sampled token once"),
        ({"kept_counts": [1, 1, 1]}, "each sampled token once"),
        ({"kept_counts": [0, 3, 0]}, "each sampled token once"),
        ({"kept_counts": [0, 2, 2]}, "do not have the sizes"),
        ({"kept_counts": [-1, 3, 1]}, "do not have the sizes"),
        ({"kept_counts": None}, "only one of kept_counts and kept_ids"),
        ({"top_ids": None}, "only one of top_ids and top_logprobs"),
        ({"top_ids": [[0], [3], [4]]}, "do not pair up"),
        ({"top_ids": [[0, 0], [3, 270], [4, -1]]}, "a top ID is outside"),
        ({"top_ids": [[0, 0], [3, 9], [4, -2]]}, "a top ID is outside"),
    ],
)
def test_malformed_sets_are_refused(frozen, changes, message):
    sample = Sample([3, 4], [-1, 0], [0, 0], kept=[np.array([9, 3]), np.array([4])])
    sample.top_ids, sample.top_logprobs = [[3, 9], [4, 0]], [[-1, -1], [0, -np.inf]]
    [row] = to_sequences([sample.as_turn([1])])
    columns = {name: np.array(values) for name, values in (row.columns | changes).items() if values is not None}
    table = to_table(Group(GroupId(1, 0), 0, (Episode((replace(row, columns=columns),)),)), frozen.fingerprint)
    with pytest.raises(RunError, match=message):
        from_table(table, frozen)
