"""Tags in the tokenizer, the learner, the checkpoint and the merged model."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import verbatim
from common.config import ModelConfig
from common.errors import InputError, RunError
from common.model.loading import vocabulary_layers
from common.model.vocabulary_files import write_grown
from common.tokenizer.tokenizer import Tokenizer
from learner.objectives.supervised import likelihood
from tests.tiny import (
    ANSWER,
    TAGS,
    freeze,
    make_model,
    make_tokenizer,
    own_logprobs,
    start_stage,
    user,
    write_tokenizer,
    written_groups,
)
from verbatim.commands import merge as merging

LORA = {"rank": 4}
SHAPES = pytest.mark.parametrize(
    ("architecture", "spare"), [("llama", 0), ("llama", 50), ("nemotron", 0), ("nemotron", 50), ("multimodal", 0)]
)
BOTH_MODES = pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "all-weights"])


def taught(folder, lora=LORA, steps=3, **sections):
    trainer = start_stage(folder, model={"tags": TAGS, "lora": lora}, **sections)
    for _ in range(steps):
        trainer.step(written_groups(trainer.tokenizer))
    return trainer


def tag_rows(trainer):
    model = trainer.policy.model
    if trainer.settings.source.model.lora:
        return {side: rows.detach().clone() for side, rows in model.tag_rows.matrices.items()}
    ids = sorted(trainer.tokenizer.tags.values())
    return {side: layer.weight.detach()[ids] for side, layer in vocabulary_layers(model).items()}


def assert_same_logprobs(model, trainer):
    [group] = written_groups(trainer.tokenizer, count=1)
    [row] = group.episodes[0].sequences
    total = own_logprobs(model, row, trainer.tokenizer.id_count, trainer.settings.temperature).sum().item()
    assert -total == pytest.approx(trainer.measure([group]).loss, abs=1e-3)


def test_tags_are_regular_tokens_in_a_tokenizer_that_records_its_parent(model_folder, frozen):
    tagged = freeze(ModelConfig(name=str(model_folder()), tags=TAGS))
    assert tagged.tags == {"<hypothesis>": 268, "</hypothesis>": 269, "<mod>": 270, "</mod>": 271}
    assert tagged.fields()["parent"] == frozen.fingerprint != tagged.fingerprint
    plain = Tokenizer(tagged).transformers
    assert plain.decode(plain.encode(ANSWER + "<|im_end|>"), skip_special_tokens=True) == ANSWER


@pytest.mark.parametrize("tag", ["<|im_end|>", "<|end|>"])
def test_an_end_token_cannot_be_a_tag(model_folder, tag):
    with pytest.raises(InputError, match="cannot be a tag"):
        freeze(ModelConfig(name=str(model_folder()), tags=[tag]))


@pytest.mark.parametrize(("spare", "rows"), [(0, 272), (1, 272), (50, 320)])
def test_new_rows_start_at_the_mean_of_their_pieces_and_padding_stays(model_folder, frozen, spare, rows):
    folder = model_folder("nemotron", spare=spare)
    trainer, base = taught(folder, steps=0), AutoModelForCausalLM.from_pretrained(folder)
    assert trainer.policy.model.config.vocab_size == rows
    for side, layer in vocabulary_layers(base).items():
        new = [layer.weight[Tokenizer(frozen).encode(tag)].mean(0) for tag in TAGS[2:]]
        torch.testing.assert_close(tag_rows(trainer)[side], torch.stack([layer.weight[268], layer.weight[269], *new]))


@BOTH_MODES
@pytest.mark.parametrize(("tag_lr", "expected"), [(None, 1e-2), (3e-3, 3e-3)])
def test_tag_rows_have_their_own_rate_and_no_decay(model_folder, lora, tag_lr, expected):
    trainer = taught(model_folder("nemotron"), lora, 0, train={"lr": 1e-3, "tag_lr": tag_lr, "weight_decay": 100})
    before = tag_rows(trainer)
    trainer.step(written_groups(trainer.tokenizer))
    assert list(before) == ["input", "output"]
    for side, rows in tag_rows(trainer).items():  # Adam's first step is its rate
        assert (rows - before[side]).abs().median(1).values.tolist() == pytest.approx([expected] * 4, rel=0.01)


@SHAPES
def test_the_rows_get_the_gradient_that_peft_would_give_them(model_folder, tmp_path, architecture, spare):
    trainer = taught(model_folder(architecture, spare=spare))
    assert trainer.policy.why_unshared is None
    trainer.save(tmp_path / "saved")
    peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "saved", is_trainable=True).eval()
    assert_same_logprobs(peft, trainer)
    [group] = written_groups(trainer.tokenizer, count=1)
    (-own_logprobs(peft, group.episodes[0].sequences[0], 272).mean()).backward()
    likelihood(trainer.policy, [group], {}, 128)
    theirs = [p.grad for name, p in peft.named_parameters() if "trainable_tokens_delta" in name]
    ours = [rows.grad for rows in trainer.policy.model.tag_rows.matrices.values()]
    assert len(ours) == (2 if architecture == "nemotron" else 1)
    torch.testing.assert_close(ours, theirs)


@BOTH_MODES
def test_a_resume_keeps_the_rows_and_their_optimiser_state(model_folder, tmp_path, lora):
    unbroken = taught(model_folder("nemotron", spare=0), lora)
    unbroken.save(tmp_path / "saved")
    resumed = start_stage(model_folder("nemotron", spare=0), tmp_path / "saved", model={"tags": TAGS, "lora": lora})
    for trainer in (unbroken, resumed):
        trainer.step(written_groups(trainer.tokenizer))
    torch.testing.assert_close(tag_rows(resumed), tag_rows(unbroken), rtol=0, atol=0)


@BOTH_MODES
@SHAPES
def test_a_merged_model_is_the_trained_one_in_plain_transformers(model_folder, tmp_path, architecture, spare, lora):
    trainer = taught(model_folder(architecture, spare=spare), lora)
    trainer.save(tmp_path / "saved")
    assert verbatim.merge(tmp_path / "saved", tmp_path / "merged").gap < 1e-4
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_same_logprobs(model, trainer)
    has_head = any("lm_head" in name for name in load_file(tmp_path / "merged" / "model.safetensors"))
    assert has_head == (architecture == "nemotron") != model.config.tie_word_embeddings
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer.decode(tokenizer.encode(ANSWER), skip_special_tokens=True) == ANSWER
    assert not (tmp_path / "merged" / "adapter_config.json").exists()
    assert freeze(ModelConfig(name=str(tmp_path / "merged"), tags=TAGS)) == trainer.tokenizer
    assert_same_logprobs(model, start_stage(tmp_path / "merged", model={"lora": {"rank": 2}}))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_merge_in_half_precision_has_its_own_tolerance(model_folder, tmp_path, dtype):
    taught(model_folder()).save(tmp_path / "saved")
    result = verbatim.merge(tmp_path / "saved", tmp_path / "merged", dtype=dtype)
    assert 0 < result.gap < result.tolerance
    assert AutoModelForCausalLM.from_pretrained(result.dir).dtype == getattr(torch, dtype)


def test_a_merge_that_loses_the_rows_is_not_kept_and_nothing_is_overwritten(model_folder, tmp_path, monkeypatch):
    taught(model_folder()).save(tmp_path / "saved")
    fold = merging._fold

    def forgetful(adapted):
        model = fold(adapted)
        model.get_input_embeddings().weight.data[271] = 0
        return model

    monkeypatch.setattr(merging, "_fold", forgetful)
    with pytest.raises(RunError, match="was not kept"):
        verbatim.merge(tmp_path / "saved", tmp_path / "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    with pytest.raises(InputError, match="not an empty folder"):
        verbatim.merge(tmp_path / "saved", tmp_path)
    with pytest.raises(InputError, match="nothing to merge"):
        verbatim.merge(model_folder(), tmp_path / "merged")


IN_PLAIN_VLLM = """
import sys, vllm
engine = vllm.LLM(sys.argv[1], dtype="float32", enforce_eager=True, max_model_len=128)
[output] = engine.chat([{"role": "user", "content": "hello 0"}], vllm.SamplingParams(temperature=0))
print(output.outputs[0].finish_reason, output.outputs[0].text)
"""


@pytest.mark.vllm
@pytest.mark.slow
def test_a_merged_model_writes_its_tags_in_plain_vllm(model_folder, tmp_path):
    taught(model_folder(spare=0), steps=30, train={"steps": 30}).save(tmp_path / "saved")
    merged = verbatim.merge(tmp_path / "saved", tmp_path / "merged").dir
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    output = subprocess.check_output([sys.executable, "-c", IN_PLAIN_VLLM, merged], env=environment, text=True)
    assert f"stop {ANSWER}" in output.splitlines()


def test_exported_files_render_a_chat_with_the_options_of_training(tmp_path):
    template = "{{ 'quiet' if thinking is false else 'loud' }}{{ messages[0].content }}"
    folder = make_model(tmp_path, tokenizer=make_tokenizer(template=template))
    (out := tmp_path / "out").mkdir()
    write_tokenizer(freeze(ModelConfig(name=str(folder), template_options={"thinking": False})), out)
    render = AutoTokenizer.from_pretrained(out).apply_chat_template
    assert [render([user("!")], tokenize=False, **o) for o in ({}, {"thinking": True})] == ["quiet!", "loud!"]


def test_growing_a_sharded_model_rewrites_only_the_vocabulary(model_folder, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(model_folder("nemotron", spare=0))
    base.save_pretrained(tmp_path / "sharded", max_shard_size="70KB")
    (grown := tmp_path / "grown").mkdir()
    write_grown(ModelConfig(name=str(tmp_path / "sharded")), 272, grown)
    shards = list(grown.glob("*.safetensors"))
    assert sum(not path.is_symlink() for path in shards) == 2 < len(shards)
    assert json.loads((grown / "config.json").read_text())["vocab_size"] == 272
    ids = torch.as_tensor(np.arange(8))[None]
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(grown)(ids).logits[..., :270], base(ids).logits)
