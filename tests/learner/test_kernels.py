"""The GPU's kernels. On a CPU, FlexAttention has no backward pass, so test_gpu.py has the rest."""

from functools import partial
from itertools import chain

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from common.model import loading as models
from common.model.attention import Layer
from common.model.distribution import Distribution
from common.model.layouts import PackedLayout
from common.model.lora import use_lean_lora
from common.model.trees import Segment
from learner.model import kernels as fused
from learner.model.policy import Policy
from tests.learner.test_policy import ID_COUNT, assert_matches_own_forward, awkward_groups, load


def tree(lengths, parents):
    return list(map(Segment, lengths, parents))


SEGMENTS = tree([150, 40, 1, 70, 130, 3, 7, 300, 5, 5], [None, 0, 1, 1, 0, None, None, None, 7, 7])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("window", "softcap", "sinks"), [(None, None, None), (20, None, None), (None, 2.0, None), (9, None, torch.ones(4))]
)
def test_flex_attention_sees_what_plain_attention_does(monkeypatch, window, softcap, sinks):
    monkeypatch.setattr(fused, "compiled", lambda function: function)
    plain, flex = PackedLayout(SEGMENTS, "cpu"), fused.FlexLayout(SEGMENTS, "cpu")
    assert torch.equal(plain.positions, flex.positions)
    inputs = [torch.randn(1, heads, plain.positions.shape[1], 16) for heads in (4, 2, 2)]
    layer = Layer(torch.nn.Module(), 0.3, window, softcap, sinks)
    torch.testing.assert_close(flex.attend(layer, *inputs), plain.attend(layer, *inputs))


@pytest.mark.parametrize(("softcap", "sinks"), [(2.0, None), (None, torch.ones(4))])
def test_flex_attention_can_be_traced_for_a_gradient(monkeypatch, softcap, sinks):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    monkeypatch.setattr(fused, "compiled", partial(fused.compiled, backend="aot_eager"))
    plain, flex = PackedLayout(SEGMENTS, "cpu"), fused.FlexLayout(SEGMENTS, "cpu")
    inputs = [torch.randn(1, heads, plain.positions.shape[1], 16, requires_grad=True) for heads in (4, 2, 2)]
    layer = Layer(torch.nn.Module(), 0.3, 20, softcap, sinks)
    slopes = (torch.autograd.grad(layout.attend(layer, *inputs).square().sum(), inputs) for layout in (flex, plain))
    torch.testing.assert_close(*slopes, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 1, 100, 300])
@pytest.mark.parametrize("segments", [SEGMENTS, tree([700, 400, 129, 255, 256, 256, 384], [None, 0, 1, 0, None, 4, 4])])
def test_no_block_is_skipped_or_left_unmasked_wrongly(segments, window):
    """Only the compiled kernel reads these lists."""
    mask = fused.FlexLayout(segments, "cpu").mask(window)
    exact = create_block_mask(mask.mask_mod, None, None, *mask.seq_lengths, "cpu")

    def full(blocks):
        return BlockMask.from_kv_blocks(blocks.full_kv_num_blocks, blocks.full_kv_indices).to_dense()

    assert (mask.to_dense() >= exact.to_dense()).all()
    assert torch.equal(full(mask), full(exact))
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks == mask.to_dense().sum(-1)).all()  # none counts twice


def test_flex_attention_skips_what_other_segments_hold():
    groups = [tree([256, *[128] * 4], [None, *[root] * 4]) for root in range(0, 20, 5)]
    masks = [fused.FlexLayout([*chain(*groups[:count])], "cpu").mask(None) for count in (1, 4)]
    assert [int(mask.to_dense().sum()) for mask in masks] == [3 + 4 * 3, 4 * (3 + 4 * 3)]


@pytest.mark.parametrize("ranked", [None, 0, 4])
def test_the_head_compiles_to_one_graph(ranked):
    distribution, logits = Distribution(40, 0.7, ranked, scale=2.0, softcap=3.0), torch.randn(5, 50, requires_grad=True)
    score = torch.compile(Distribution.score, fullgraph=True, dynamic=True, backend="aot_eager")
    found = [function(distribution, logits, torch.arange(5)) for function in (score, Distribution.score)]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(*(torch.autograd.grad(logprobs.sum(), logits) for logprobs, *_ in found))


def test_kernels_that_do_not_work_are_left_out_with_the_reason(model_folder, monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("no-such-compiler",))
    policy = Policy(load(model_folder()), ID_COUNT, 1, torch.float32)
    assert policy.fuse_kernels()
    [batch] = policy.micro_batches(awkward_groups(), 1000)
    assert policy(batch)[0].requires_grad


@pytest.fixture
def fusing_policy(model_folder, monkeypatch):
    """With the given compiler, and plain attention in place of FlexAttention, which has no backward pass here."""

    def make(backend):
        monkeypatch.setattr(models, "use_onednn", lambda model: None)
        monkeypatch.setattr(fused, "why_unusable", lambda *arguments: None)
        monkeypatch.setattr(fused, "FlexLayout", PackedLayout)
        monkeypatch.setattr(fused, "compiled_score", Distribution.score)
        monkeypatch.setattr(fused, "compiled", partial(fused.compiled, backend=backend))
        folder = model_folder(num_hidden_layers=3)
        use_lean_lora(model := load(folder, lora=True))
        return Policy(model, ID_COUNT, 0.7, torch.float32), load(folder, lora=True)

    return make


def test_one_compilation_at_start_up_serves_every_layer_and_length(fusing_policy):
    graphs = []
    policy, reference = fusing_policy(lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert policy.fuse_kernels() is None
    assert len(graphs) == 8  # before and after attention, in the layer and in its module, with gradients and without
    assert_matches_own_forward(policy, reference, 1000)  # so the trial has left no gradient
    policy.checkpoint_layers()
    assert_matches_own_forward(policy, reference, 30)
    assert len(graphs) == 8


def test_layers_that_compile_wrongly_are_left_as_they_were(fusing_policy):
    def wrongly(graph, inputs):
        return lambda *values: [2 * out if torch.is_tensor(out) else out for out in graph.forward(*values)]

    policy, reference = fusing_policy(wrongly)
    assert policy.fuse_kernels() == "for its layers alone, the model's logprobs differ with them"
    assert_matches_own_forward(policy, reference, 1000)
