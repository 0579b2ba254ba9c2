"""Packed logprobs and gradients against each architecture's own forward pass."""

import itertools
import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.config import LoraConfig, ModelConfig
from common.errors import InputError
from common.model import cpu_linear, layouts
from common.model import loading as models
from common.model.loading import load_model
from common.model.lora import use_lean_lora
from common.trajectory import Episode, TokenSequence
from learner.model.packing import WeightedEpisode, pack
from learner.model.policy import Policy
from learner.model.trainable import add_lora
from tests.tiny import WINDOW, gradient, make_row, own_logprobs

ID_COUNT = 270
BOTH_DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
SHARING = ["llama", "qwen3", "phi3", "nemotron", "gemma2", "gemma3", "gpt2", "granite", "gpt_oss", "moe", "multimodal"]


def load(folder, lora=False, max_length=128, device="cpu"):
    model = load_model(ModelConfig(name=str(folder)), torch.float32, device, max_length)
    if lora:
        model = add_lora(model, ModelConfig(name="unused", lora=LoraConfig(rank=4)), seed=0)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
    return model


def awkward_groups():
    """Prompts and completions longer than the window, a one-token row, twins, unsampled tokens in mid-row."""
    random = np.random.default_rng(0)

    def ids(count):
        return random.integers(ID_COUNT, size=count).tolist()

    first, second, start = ids(WINDOW + 5), ids(3), ids(2)
    turns = make_row(second, start + ids(20))
    mask = turns.loss_mask.copy()
    mask[8:13] = mask[-2:] = 0
    rows = [
        [[make_row(first, ids(length))] for length in (1, 4, 2 * WINDOW + 3, 5, 6)],
        [
            [make_row(second, start)],
            [make_row(second, start)],
            [TokenSequence(turns.token_ids, mask, turns.columns)],
        ],
        [[make_row(ids(4), ids(3)), make_row(ids(12), ids(9))]],
    ]
    return [[WeightedEpisode(Episode(tuple(episode)), 1.0) for episode in group] for group in rows]


def assert_matches_own_forward(policy, reference, budget, groups=None):
    groups = groups or awkward_groups()
    rows = [row for group in groups for example in group for row in example.episode.sequences]
    expected = torch.cat([own_logprobs(reference, row, ID_COUNT, policy.distribution.temperature) for row in rows])
    expected.square().sum().backward()
    found = []
    for batch in policy.micro_batches(groups, budget):
        found.append(policy(batch)[0])
        found[-1].square().sum().backward()
    found = torch.cat(found)
    if budget < 1000:  # micro-batches are filled out of order
        found, expected = found.sort().values, expected.sort().values
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=0)
    ours, theirs = gradient(policy.model), gradient(reference)
    assert theirs.norm() > 1
    assert (ours - theirs).norm() / theirs.norm() < 1e-4


@pytest.mark.parametrize("lora", [False, True], ids=["all-weights", "lora"])
@pytest.mark.parametrize("architecture", [*SHARING, "hybrid", "qwen3_5", "mamba"])
def test_logprobs_and_gradients_equal_the_models_own(model_folder, monkeypatch, architecture, lora):
    monkeypatch.setattr(layouts, "BUNDLE_TOKENS", 12)  # so that branches go both alone and together
    monkeypatch.setattr(cpu_linear, "_onednn_leads", lambda: True)  # the reference has torch's own products
    use_lean_lora(model := load(model_folder(architecture), lora))
    policy = Policy(model, ID_COUNT, 0.7, torch.float32)
    policy.chunk_tokens = 7
    assert (policy.why_unshared is None) == (architecture != "mamba"), policy.why_unshared
    monkeypatch.setattr(models, "use_onednn", lambda model: None)
    reference = load(model_folder(architecture), lora)
    assert_matches_own_forward(policy, reference, budget=1000)
    policy.checkpoint_layers()
    assert_matches_own_forward(policy, reference, budget=30)


@BOTH_DTYPES
def test_a_hybrid_that_does_not_declare_itself_is_found_by_comparison(model_folder, dtype):
    model = load(model_folder()).to(dtype)

    def leak(module, inputs, output):  # far less than what bf16 is allowed for rounding
        return output + 0.05 * inputs[0].roll(1, 1) * (torch.arange(output.shape[1]) > 0)[:, None]

    model.model.layers[0].mlp.register_forward_hook(leak)
    assert "differs" in Policy(model, ID_COUNT, 1, dtype).why_unshared


@pytest.mark.parametrize("architecture", ["llama", "moe"])
def test_rounding_in_bf16_is_not_taken_for_a_fault(model_folder, architecture):
    model = load(model_folder(architecture)).bfloat16()
    # The model's own forward pass gets three times a real model's rounding.
    model.register_forward_hook(
        lambda m, i, out: setattr(out, "logits", out.logits + 0.25 * torch.randn(out.logits.shape))
    )
    torch.manual_seed(0)
    assert Policy(model, ID_COUNT, 1, torch.bfloat16).why_unshared is None


@BOTH_DTYPES
def test_an_unknown_change_to_the_logits_is_refused(model_folder, dtype):
    model = load(model_folder()).to(dtype)
    model.register_forward_hook(lambda module, inputs, output: setattr(output, "logits", output.logits * 2))
    with pytest.raises(InputError, match="change their logits"):
        Policy(model, ID_COUNT, 1, dtype)


@pytest.mark.parametrize(("times", "leads"), [((2.0, 1.0), True), ((1.1, 1.0), False), ((1.0, 2.0), False)])
def test_onednn_is_taken_only_for_a_clear_lead(monkeypatch, times, leads):
    clock, threads = itertools.cycle(times), torch.get_num_threads()
    monkeypatch.setattr(cpu_linear.timeit, "timeit", lambda product, number: product() is None or next(clock))
    assert (cpu_linear._onednn_leads.__wrapped__(), torch.get_num_threads()) == (leads, threads)


def test_no_kernel_is_fetched_from_the_hub(model_folder):
    assert not load(model_folder()).use_kernels


def test_longrope_factors_follow_the_runs_limit_and_not_the_batch(model_folder):
    long, short = make_row([1, 2, 3], list(range(30))), make_row([1, 2, 3], list(range(5)))
    unpinned = load(model_folder("longrope"), max_length=16)
    pinned = load(model_folder("longrope"), max_length=64)
    expected = own_logprobs(unpinned, long, ID_COUNT)[:5]
    assert not torch.allclose(own_logprobs(unpinned, short, ID_COUNT), expected, atol=1e-3)
    torch.testing.assert_close(own_logprobs(pinned, short, ID_COUNT), expected)
    assert pinned.config.rope_parameters["short_factor"] == [1.0] * 16


def test_a_prompt_is_laid_out_once_and_repeated_only_over_budget():
    group = [WeightedEpisode(Episode((make_row(range(100), [index] * 11),)), 1.0) for index in range(8)]
    assert [batch.input_ids.shape for batch in pack([group], 1000)] == [(1, 100 + 8 * 10)]
    assert {batch.input_ids.shape for batch in pack([group], 150)} == {(1, 150), (1, 130)}
    assert [batch.input_ids.shape for batch in pack([group], 50)] == [(1, 110)] * 8


def test_the_whole_logit_matrix_never_exists(model_folder):
    policy = Policy(load(model_folder(), lora=True), ID_COUNT, 1, torch.float32)
    policy.chunk_tokens = 7
    [batch] = pack(awkward_groups(), 1000)
    heights, kept = [], []

    def is_logits(tensor):
        return isinstance(tensor, torch.Tensor) and tensor.ndim == 2 and tensor.shape[1] in (ID_COUNT, ID_COUNT + 50)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if is_logits(result) and not function.is_view:
                heights.append(len(result))
            return result

    with Watch():
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: kept.append(weakref.ref(tensor)) or tensor, lambda t: t
        ):
            logprobs, _ = policy(batch)
        assert not any(is_logits(tensor()) for tensor in kept)
        logprobs.sum().backward()
    assert len(logprobs) > 50
    assert max(heights) == 7
