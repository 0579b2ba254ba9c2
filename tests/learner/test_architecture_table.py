"""Takes each architecture through SFT, GRPO and a merge, and checks its row in docs/models.md.

With WRITE_TABLE=1 it writes that table instead.
"""

import os
import re
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig

import verbatim
from common.config import ModelConfig
from common.groups import GroupId
from common.model.loading import load_model
from common.model.lora import fused_experts
from common.model.routing import routers
from common.model.wrappers import auto_class
from common.trajectory import Episode, Group
from tests.actors.test_engines import GAP, Pair, Request
from tests.tiny import ROOT, TAGS, as_sequence, make_row, own_logprobs, start_stage, written_groups

NAMES = {
    "llama": "Llama",
    "qwen3": "Qwen3",
    "moe": "Qwen3 MoE",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 MoE",
    "qwen3_vl": "Qwen3-VL",
    "multimodal": "Gemma 3",
    "gemma4": "Gemma 4",
    "mistral3": "Mistral 3",
    "gpt_oss": "gpt-oss",
    "glm4_moe": "GLM-4 MoE",
    "deepseek": "DeepSeek-V3",
    "granite_moe": "Granite MoE",
    "hybrid": "LFM2",
}
# What the tests marked `vllm` do. They run in another environment.
ON_VLLM = dict.fromkeys(["llama", "qwen3_vl", "gemma4", "mistral3"], "Yes")
ON_VLLM |= dict.fromkeys(["qwen3_5", "qwen3_5_moe"], "Loading the model and its adapter, without sampling")
ON_VLLM["moe"] = "Sampling and its recorded experts, without LoRA"
HEAD = [
    "| Architecture | Shares prefixes | Routing replay | LoRA on experts | Also run on official vLLM, without a GPU |",
    "| --- | --- | --- | --- | --- |",
]
PAGE, IS_WRITING = ROOT / "docs/models.md", os.environ.get("WRITE_TABLE") == "1"


@pytest.fixture(scope="module")
def rows():
    """Of the architectures that have passed."""
    yield (found := {})
    if IS_WRITING:
        assert found.keys() == NAMES.keys(), "the table is written only if all pass, in one process"
        table = "".join(f"{line}\n" for line in [*HEAD, *map(found.get, NAMES)])
        text, count = re.subn(r"^\| Architecture .*\n(\|.*\n)*", table, PAGE.read_text(), flags=re.M)
        assert count == 1
        PAGE.write_text(text)


@pytest.mark.parametrize("architecture", NAMES)
def test_sft_grpo_and_merge(model_folder, tmp_path, rows, architecture):
    folder = model_folder(architecture)
    has_experts = bool(fused_experts(load_model(ModelConfig(name=str(folder)), torch.float32, "cpu", 64)))
    taught = start_stage(folder, model={"tags": TAGS, "lora": {"rank": 4, "experts": has_experts}})
    taught.step(written_groups(taught.tokenizer))
    taught.save(tmp_path / "sft")

    with closing(Pair("torch", tmp_path / "sft", taught.tokenizer, tmp_path)) as pair:
        for step in (1, 2):
            pair.update()
            [samples] = pair.generate(Request(prompt := (*taught.tokenizer.tags.values(), 5, 6), (1, 2), 6, 0.5))
            episodes = tuple(Episode((as_sequence(sample, prompt),), n) for n, sample in enumerate(samples))
            result = pair.trainer.step([Group(GroupId(step, 0), 0, episodes)])
            assert result.gap.max < GAP
    (trainer := pair.trainer).save(tmp_path / "grpo")
    trained = [
        own.any() for name, own in trainer.policy.model.named_parameters() if "experts" in name and "_B." in name
    ]
    assert all(trained)
    assert bool(trained) == has_experts

    merged = verbatim.merge(tmp_path / "grpo", tmp_path / "merged").dir
    row, count = make_row(prompt, range(20, 40)), taught.tokenizer.id_count
    plain = auto_class(AutoConfig.from_pretrained(merged)).from_pretrained(merged)
    expected = own_logprobs(trainer.policy.model, row, count)
    torch.testing.assert_close(own_logprobs(plain, row, count), expected, atol=GAP, rtol=0)

    replays = "sampling/rerouted_share" in result.figures
    assert replays == bool(routers(plain))
    cells = ["Yes" if holds else "" for holds in (not trainer.policy.why_unshared, replays, has_experts)]
    on_vllm = ON_VLLM.get(architecture, "")
    rows[architecture] = " ".join(f"| {cell}".strip() for cell in (NAMES[architecture], *cells, on_vllm)) + " |"
    assert IS_WRITING or rows[architecture] in PAGE.read_text().splitlines(), "run this file with WRITE_TABLE=1"
