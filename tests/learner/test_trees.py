"""Properties of packing over random prefix trees. tests/learner/test_ranks.py has them on two ranks."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.model import layouts
from common.model.attention import Layer
from common.model.lora import use_lean_lora
from common.model.trees import Packed, Segment, Tree
from common.trajectory import Episode
from learner.model.packing import WeightedEpisode, pack
from learner.model.policy import Policy
from tests.learner.test_policy import ID_COUNT, assert_matches_own_forward, load
from tests.tiny import TREE_ARCHITECTURES, make_row, random_tree


def weighted(groups):
    return [[WeightedEpisode(episode, 1.0) for episode in group] for group in groups]


def prefixes(episodes):
    rows = [sequence.token_ids.tolist() for episode in episodes for sequence in episode.sequences]
    return {tuple(row[:stop]) for row in rows for stop in range(1, len(row))}


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_prefix_is_laid_out_once_and_sees_its_own_path(seed):
    rows = [sequence.token_ids for episode in random_tree(seed) for sequence in episode.sequences]
    packed = Packed.of(rows)
    assert len(packed.ids) == len({tuple(row[: stop + 1]) for row in rows for stop in range(len(row))})
    for tree in (Tree(packed.segments), Tree(packed.segments).cut(3)):
        for row, places in zip(rows, packed.places, strict=True):
            assert (packed.ids[places].tolist(), tree.positions[places].tolist()) == (row.tolist(), [*range(len(row))])
            keys = np.arange(len(packed.ids))
            assert keys[(keys <= places[-1]) & (places[-1] < tree.ends)].tolist() == places.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_any_budget_keeps_every_episode_once_and_is_exceeded_only_by_one_alone(seed):
    groups = [random_tree(seed), random_tree(seed + 100)]
    [whole] = pack(weighted(groups), 10**6)
    assert whole.input_ids.size == len(prefixes(groups[0] + groups[1]))
    for budget in (40, 150, 300):
        batches = pack(weighted(groups), budget)
        assert all(batch.input_ids.size <= budget or not batch.episodes.any() for batch in batches)
        assert sorted(token for batch in batches for token in batch.targets) == sorted(whole.targets)


@pytest.mark.parametrize("architecture", TREE_ARCHITECTURES)
def test_random_trees_give_the_logprobs_and_gradients_of_separate_rows(model_folder, monkeypatch, architecture):
    monkeypatch.setattr(layouts, "BUNDLE_TOKENS", 12)
    monkeypatch.setattr(layouts, "MASKED_TOKENS", 20)
    use_lean_lora(model := load(model_folder(architecture)))
    policy, reference = Policy(model, ID_COUNT, 0.7, torch.float32), load(model_folder(architecture))
    assert policy.why_unshared is None
    for seed, budget in enumerate([10**6, 10**6, 150, 10**6]):
        if seed == 2:
            policy.checkpoint_layers()
        assert_matches_own_forward(policy, reference, budget, weighted([random_tree(seed), random_tree(seed + 50)]))
        for each in (policy, reference):
            each.zero_grad()


def test_a_tree_over_the_budget_is_cut_where_least_is_repeated():
    """Two histories of 50 tokens have three answers each. Filling the first batch would part the second three."""
    group = [Episode((make_row([1, *[history] * 50], [answer] * 11),)) for answer in (4, 5, 6) for history in (2, 3)]
    assert [batch.input_ids.size for batch in pack(weighted([group]), 145)] == [81, 81]


def test_groups_share_a_system_prompt_and_its_room():
    groups = [[Episode((make_row([*range(100), row], [answer] * 6),)) for answer in (1, 2)] for row in range(8)]
    assert [batch.input_ids.size for batch in pack(weighted(groups), 150)] == [100 + 4 * 11] * 2


@pytest.mark.parametrize("layer", [{"sinks": torch.zeros(2)}, {"softcap": 2.0}, {"window": 100}])
def test_no_tensor_of_attention_is_quadratic_in_the_length(monkeypatch, layer):
    monkeypatch.setattr(layouts, "BUNDLE_TOKENS", 50)
    monkeypatch.setattr(layouts, "MASKED_TOKENS", 50)
    layer = Layer(torch.nn.Module(), **{"scale": None, "window": None, "softcap": None, "sinks": None} | layer)
    inputs, sizes, saved = [torch.randn(1, 2, 1000, 4, requires_grad=True) for _ in range(3)], [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            output = layouts.PackedLayout([Segment(1000)], "cpu").attend(layer, *inputs)
        output.sum().backward()
    assert max(sizes) <= 2 * 50 * 1001
    assert sum(saved) < 1000**2 / 4
