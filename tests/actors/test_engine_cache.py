"""The torch engine's cache between turns: what it computes again, and that what it keeps is right."""

from contextlib import closing

import numpy as np
import pytest

from actors.engines import Request, cache
from learner.model.policy import Policy
from tests.actors.test_engines import GAP, Pair
from tests.tiny import GPU, TREE_ARCHITECTURES, as_sequence, own_logprobs

SYSTEM = tuple(range(10, 40))


def checked(pair, frozen, requests):
    samples = [sample for [sample] in pair.generate(*requests)]
    for request, sample in zip(requests, samples, strict=True):
        row = as_sequence(sample, request.prompt_ids)
        assert sample.logprobs == pytest.approx(own_logprobs(pair.reference, row, frozen.id_count).tolist(), abs=GAP)
    return samples


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def make_pair(request, model_folder, frozen, tmp_path, monkeypatch):
    from tests.learner.test_policy import load

    monkeypatch.setattr(Policy, "fuse_kernels", lambda policy: None)  # the learner only exports here

    def make(architecture, **rollout):
        pair = Pair("torch", model_folder(architecture), frozen, tmp_path, rollout, request.param, dtype="float32")
        pair.reference = load(model_folder(architecture))
        return closing(pair)

    return make


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_a_later_turn_computes_only_what_was_added_until_the_weights_change(make_pair, frozen, architecture):
    with make_pair(architecture) as pair:
        contexts, counts = [(*SYSTEM, episode // 2) for episode in range(4)], []
        for turn in range(3):
            if turn == 2:
                pair.update()
            requests = [Request(ids, (9 * turn + n,), 3 + n, 1, episode=n) for n, ids in enumerate(contexts)]
            samples = checked(pair, frozen, requests)
            counts.append(sum(sample.prefilled for sample in samples))
            distinct = len({ids[: stop + 1] for ids in contexts for stop in range(len(ids))})
            contexts = [(*ids, *sample.token_ids, 1, 2) for ids, sample in zip(contexts, samples, strict=True)]
        assert counts == [len(SYSTEM) + 2, 4 * 3, distinct]


@pytest.mark.parametrize("slots", [3, 5, 8])
@pytest.mark.parametrize("architecture", TREE_ARCHITECTURES)
def test_episodes_that_come_go_and_rewrite_their_history_at_random(make_pair, frozen, monkeypatch, architecture, slots):
    monkeypatch.setattr(cache, "SHARED_TOKENS", 10)
    monkeypatch.setattr(cache, "PIECE_TOKENS", 7)
    monkeypatch.setattr(cache, "PREFILL_TOKENS", 20)
    if slots == 5:  # as a GPU decodes
        start = cache.CachedDecoder.__init__
        monkeypatch.setattr(cache.CachedDecoder, "__init__", lambda d, *a: start(d, *a) or setattr(d, "_is_on_cpu", 0))
    random, contexts = np.random.default_rng(slots), dict.fromkeys(range(6), SYSTEM)
    with make_pair(architecture, max_sequences=slots) as pair:
        for _ in range(6):
            chosen = random.permutation(6)[: random.integers(1, 7)].tolist()
            requests = [
                Request(contexts[n], (random.integers(3),), random.integers(1, 6), 1, episode=n or None) for n in chosen
            ]
            for n, sample in zip(chosen, checked(pair, frozen, requests), strict=True):
                whole, other = (*contexts[n], *sample.token_ids), contexts[random.integers(6)]
                start = [whole, whole, whole[: random.integers(1, len(whole))], other][random.integers(4)]
                contexts[n] = (*start, *random.integers(3, size=random.integers(3)).tolist())
            assert not pair.engine._decoder or len(pair.engine._decoder._ids) <= slots


def test_single_turns_leave_nothing_behind(make_pair):
    with make_pair("llama") as pair:
        for _ in range(2):
            [samples] = pair.generate(Request(SYSTEM, (1, 2), 2, 1))
            assert (sum(sample.prefilled for sample in samples), pair.engine._decoder) == (len(SYSTEM), None)
