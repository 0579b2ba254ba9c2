"""The estimate of the learner's memory against real peaks, and optimiser offload."""

import gc
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from common.groups import GroupId
from common.model import distribution
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Episode, Group
from learner import offload
from learner.model.memory import Size, estimate
from tests.fake_cuda import write_config
from tests.tiny import GPU, TAGS, freeze, make_config, make_row, new_trainer, written_groups

DEVICES = ["cpu", pytest.param("cuda", marks=GPU)]


def peak_of_tensors(function, device):
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("lora", [{"rank": 8}, None], ids=["lora", "all-weights"])
def test_the_estimate_is_near_the_peak(model_folder, monkeypatch, device, lora, checkpointing):
    scale = 4 if device == "cuda" else 1
    monkeypatch.setitem(distribution.CHUNK_LOGITS, "cpu", 2**18)
    sizes = {"hidden_size": 128 * scale, "intermediate_size": 384 * scale, "num_attention_heads": 4 * scale}
    folder = model_folder("qwen3", spare=4000 * scale, num_key_value_heads=2, **sizes)
    config = make_config(
        folder,
        model={"lora": lora, "dtype": "bfloat16"},
        train={"gradient_checkpointing": checkpointing, "micro_batch_tokens": 1024 * scale},
        guard={"max_logprob_gap": 100},
    )
    frozen = FrozenTokenizer.of(json.dumps(freeze(config.model).fields() | {"id_count": 4000 * scale}).encode())
    rows = [make_row([1], [index] * 128) for index in range(8 * scale)]
    group = Group(GroupId(1, 0), 0, tuple(Episode((row,), index) for index, row in enumerate(rows)))
    new_trainer(config, frozen, device, 512).step([group])  # compiles, and makes the libraries' workspaces
    found = peak_of_tensors(lambda: new_trainer(config, frozen, device, 512).step([group]), device)
    expected = estimate(
        Size.of(AutoConfig.from_pretrained(folder), config.model, device), config.train, 1024 * scale, device
    )
    assert 0.8 < expected.peak / found < 1.3  # a CPU's peak depends on whether it has instructions for bf16


def test_the_estimate_counts_each_experts_copy_of_a_token(model_folder, monkeypatch):
    monkeypatch.setitem(distribution.CHUNK_LOGITS, "cpu", 2**18)
    folder = model_folder("moe", hidden_size=256, moe_intermediate_size=96, num_experts=16, num_experts_per_tok=8)
    config = make_config(folder, model={"lora": {"rank": 8, "experts": True}}, guard={"max_logprob_gap": 100})
    trainer = new_trainer(config, freeze(config.model), "cpu", 512)
    episodes = tuple(Episode((make_row([1], [index] * 128),), index) for index in range(8))
    found = peak_of_tensors(lambda: trainer.step([Group(GroupId(1, 0), 0, episodes)]), "cpu")
    expected = estimate(Size.of(AutoConfig.from_pretrained(folder), config.model, "cpu"), config.train, 1024, "cpu")
    assert 0.8 < expected.activations / found < 1.3


@pytest.mark.parametrize(("checkpointing", "peak_gb"), [(True, 12.5), (False, 58.2)])
def test_the_estimate_for_the_fused_kernels_matches_the_gpu_benchmarks_peaks(tmp_path, checkpointing, peak_gb):
    model = {"lora": {"rank": 16}, "dtype": "bfloat16"}
    config = make_config(write_config("4B", tmp_path), model=model, train={"gradient_checkpointing": checkpointing})
    size = Size.of(AutoConfig.from_pretrained(tmp_path), config.model, "cuda")
    assert estimate(size, config.train, 4 * (1024 + 8 * 255), "cuda").peak / 1e9 == pytest.approx(peak_gb, rel=0.05)


def trainer_on(device, folder, offloaded, lora=None, resume=None):
    train = {"offload_optimizer": offloaded, "weight_decay": 0.1, "fused_kernels": False}
    config = make_config(folder, model={"lora": lora, "tags": TAGS}, train=train)
    return new_trainer(config, freeze(config.model), device, 128, resume, supervised=True)


def take_steps(trainer, count):
    """On made-up gradients, as a GPU's backward pass does not give the same bits twice."""
    trained = [parameter for parameter in trainer.policy.model.parameters() if parameter.requires_grad]
    for _ in range(count):
        trainer.version += 1
        torch.manual_seed(trainer.version)
        for parameter in trained:
            parameter.grad.normal_()
        trainer.optimizer.step(trainer.version)
    return trained


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lora", [{"rank": 3}, None], ids=["lora", "all-weights"])
def test_offloading_changes_no_bit_even_if_a_resume_switches_it(model_folder, monkeypatch, tmp_path, device, lora):
    monkeypatch.setattr(offload, "PIECE", 2**7)
    plain = trainer_on(device, model_folder(), False, lora)
    expected, resume = take_steps(plain, 6), None
    for number, offloaded in enumerate([True, False, True]):
        trainer = trainer_on(device, model_folder(), offloaded, lora, resume)
        found = take_steps(trainer, 2)
        trainer.save(resume := tmp_path / str(number))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    torch.testing.assert_close(trainer.optimizer.state(), plain.optimizer.state(), atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=GPU)])
def test_offloading_takes_the_moments_off_the_gpu(model_folder, monkeypatch, device):
    monkeypatch.setattr(offload, "PIECE", 2**18)
    folder = model_folder(hidden_size=512, intermediate_size=4096, num_hidden_layers=4)

    def step(offloaded):
        trainer = trainer_on(device, folder, offloaded)
        trainer.step(written_groups(trainer.tokenizer))
        return trainer

    optimizer = step(True).optimizer
    moments = [value for name, value in optimizer.state().items() if not name.endswith("/step")]
    assert all(moment.is_pinned() and moment.any() for moment in moments)
    saved = peak_of_tensors(lambda: step(False), device) - peak_of_tensors(lambda: step(True), device)
    assert saved == pytest.approx(sum(moment.nbytes for moment in moments), rel=0.1)
