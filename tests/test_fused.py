"""The GPU's kernels. On a CPU, FlexAttention has no backward pass, so only its results can be compared there."""

import pytest
import torch

from actors.engines import Request
from common.attention import Layer, PackedLayout, Segment
from common.distribution import Distribution
from common.lora import use_lean_lora
from learner import fused
from learner.policy import Policy
from tests.test_engines import Pair
from tests.test_policy import ID_COUNT, awkward_groups, load
from tests.tiny import GPU, gradient

SEGMENTS = [Segment(150, (40, 0, 1, 70)), Segment(0, (130, 3)), Segment(7), Segment(300, (5, 5))]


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


def test_flex_attention_skips_what_other_segments_hold(monkeypatch):
    monkeypatch.setattr(fused, "compiled", lambda function: function)
    masks = [fused.FlexLayout([Segment(256, (128,) * 4)] * count, "cpu").mask(None) for count in (1, 4)]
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


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=GPU) for name in ("llama", "qwen3", "gemma2", "gpt_oss")]
)
@pytest.mark.parametrize("lora", [False, True], ids=["all-weights", "lora"])
def test_fused_kernels_give_the_cpus_logprobs_and_gradients(model_folder, architecture, lora):
    found = []
    for device in ("cpu", "cuda"):
        model = load(model_folder(architecture), lora, device=device)
        if found:
            model.load_state_dict(found[0][2])
        use_lean_lora(model)
        policy = Policy(model, ID_COUNT, 0.7, torch.float32)
        assert device == "cpu" or policy.fuse_kernels() is None
        policy.checkpoint_layers()
        logprobs = torch.cat([logprobs for _, (logprobs, _) in policy.run(policy.micro_batches(awkward_groups(), 40))])
        logprobs.square().sum().backward()
        found.append((logprobs.detach().cpu(), gradient(model).cpu(), model.state_dict()))
    (expected, slope, _), (logprobs, own, _) = found
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    assert (own - slope).norm() < 1e-3 * slope.norm()


@pytest.mark.parametrize("lora", [pytest.param(lora, marks=GPU) for lora in ({"rank": 4}, None)])
def test_the_torch_engine_agrees_with_the_learner_on_a_gpu(model_folder, frozen, tmp_path, lora):
    pair = Pair("torch", model_folder(), frozen, tmp_path, device="cuda", lora=lora)
    assert not pair.trainer.warnings
    pair.update()
    assert pair.gap() < 0.5  # it raises if the mean is over the guard's limit
    assert pair.generate(Request((1, 2), (0,), 1, 1.0))[0][0].versions == [0]
    pair.close()
