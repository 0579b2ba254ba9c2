"""The plan for each GPU, and what `check` says of it."""

import json

import pytest
from transformers import AutoConfig

import verbatim
from common.errors import InputError
from common.hardware import GB
from tests.tiny import make_config
from verbatim.memory_plan import Plan

QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "vocab_size": 151936}
QWEN3_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}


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
