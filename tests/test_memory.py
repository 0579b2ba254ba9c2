"""The memory estimate, and the plan for a GPU that the learner and an engine share."""

import gc
import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import verbatim
from common import distribution
from common.errors import InputError
from common.freezing import freeze
from common.groups import GroupId
from common.hardware import GB
from common.trajectory import Episode, Group
from learner.memory import Size, estimate
from learner.trainer import Trainer
from tests.tiny import GPU, make_config, make_row
from verbatim.memory_plan import Plan

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}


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


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("lora", [{"rank": 8}, None], ids=["lora", "all-weights"])
def test_the_estimate_is_within_a_fifth_of_the_peak(model_folder, monkeypatch, device, lora, checkpointing):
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
    frozen, rows = freeze(config.model), [make_row([1], [index] * 128) for index in range(8 * scale)]
    group = Group(GroupId(1, 0), 0, tuple(Episode((row,), index) for index, row in enumerate(rows)))
    Trainer(config, frozen, device, 512).step([group])  # compiles, and makes the libraries' workspaces
    found = peak_of_tensors(lambda: Trainer(config, frozen, device, 512).step([group]), device)
    expected = estimate(
        Size.of(AutoConfig.from_pretrained(folder), config.model, device), config.train, 1024 * scale, device
    )
    assert expected.peak == pytest.approx(found, rel=0.2)


@pytest.fixture
def four_billion(tmp_path):
    AutoConfig.for_model("qwen3", **QWEN3_4B).save_pretrained(tmp_path / "4b")
    return make_config(tmp_path / "4b", model={"lora": {"rank": 16}})


def test_a_4b_model_with_lora_at_4096_tokens_plans_to_fit_in_24_gb(four_billion):
    plan = Plan.of(four_billion, "cuda", 4096)
    rollout = plan.shared(four_billion.rollout, 0.5, 0.5, 24 * GB)
    assert plan.size.weights == pytest.approx(4.02e9, rel=0.01)
    assert plan.token == 36 * 2 * 8 * 128 * 2
    assert rollout.cache_gb * GB > 4 * 4096 * plan.token
    assert plan.learner_total + plan.overhead + rollout.vllm["gpu_memory_utilization"] * 24 * GB < 24.001 * GB


def test_a_gpu_that_is_too_small_is_refused_unless_the_cache_is_given(four_billion):
    plan = Plan.of(four_billion, "cuda", 4096)
    with pytest.raises(
        InputError, match=r"share a GPU of 16\.0 GB, and need about 2\d.*weights alone do not fit: give each a GPU"
    ):
        plan.shared(four_billion.rollout, 0.5, 0.5, 16 * GB)
    assert plan.shared(four_billion.changed(rollout={"cache_gb": 1}).rollout, 0.5, 0.5, 16 * GB).cache_gb == 1


@pytest.mark.usefixtures("ray_cluster")
def test_check_plans_for_a_gpu_that_is_not_here(project, model_folder, tmp_path, capsys):
    folder = tmp_path / "4b"
    folder.mkdir()
    for path in model_folder().glob("*"):
        (folder / path.name).write_bytes(path.read_bytes())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3", **QWEN3_4B}))
    verbatim.check(
        project, [f"model.name={folder}", "resources.gpu_memory_gb=24", "rollout.max_tokens=4060"], prompts=0
    )
    shown = capsys.readouterr().out
    assert "0.5 GPU each" in shown
    assert "the learner with an engine takes 24.0 GB of 24.0 GB" in shown
