"""Models with a second table of tokens, a multimodal wrapper or quantised weights, from training to the merge."""

import json
import shutil
from contextlib import closing
from importlib.util import find_spec

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

import verbatim
from common.config import ModelConfig
from common.errors import InputError
from common.model.adapters import Adapter
from common.model.loading import cached_values_per_token, grow, load_model
from common.model.source import Source
from common.model.vocabulary_files import read_matrices, write_grown
from learner.model.memory import Size
from learner.objectives.supervised import likelihood
from tests.actors.test_engines import GAP, SLOW, VLLM, Pair, make_pair  # noqa: F401  # a fixture
from tests.learner.test_tags import BOTH_MODES, assert_same_logprobs, taught
from tests.tiny import (
    TAGS,
    freeze,
    gradient,
    honest_group,
    make_config,
    make_model,
    plain_class,
    start_stage,
    written_groups,
)

BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}
IDS = torch.arange(10, 40)[None]


def adapted_wrapper(base, folder, targets=("q_proj", "v_proj")):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=list(targets))
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config).eval()
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model


def assert_same_logits(found, expected):
    torch.testing.assert_close(found(input_ids=IDS).logits, expected(input_ids=IDS).logits, atol=1e-4, rtol=0)


@BOTH_MODES
@pytest.mark.parametrize("architecture", ["gemma4", "mistral3", "qwen3_vl"])
@pytest.mark.parametrize("engine", ["torch", pytest.param("vllm", marks=[VLLM, SLOW])])
@pytest.mark.usefixtures("make_pair")
def test_tags_that_grow_the_model_train_sample_and_merge(model_folder, tmp_path, engine, architecture, lora):
    folder = model_folder(architecture, spare=0)
    frozen = freeze(ModelConfig(name=str(folder), tags=TAGS))
    tags = tuple(frozen.tags.values())
    with closing(Pair(engine, folder, frozen, tmp_path, lora=lora, tags=TAGS)) as pair:
        assert pair.trainer.policy.why_unshared is None
        pair.trainer.step([honest_group(pair.trainer, [tags, [1, 2]], [1, 0])])
        pair.update()
        assert pair.gap(prompt=(*tags, *range(10, 20))) < GAP
    pair.trainer.save(tmp_path / "saved")
    verbatim.merge(tmp_path / "saved", tmp_path / "merged")
    merged, report = plain_class(architecture).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not any(report.values())
    assert_same_logprobs(merged, pair.trainer)
    resumed = start_stage(folder, tmp_path / "saved", model={"tags": TAGS, "lora": lora})
    assert_same_logprobs(merged, resumed)


@pytest.mark.parametrize("architecture", ["gemma4", "mistral3", "qwen3_vl", "qwen3_5"])
def test_the_files_that_vllm_starts_from_grow_as_the_learners_model_does(model_folder, tmp_path, architecture):
    base = ModelConfig(name=str(model_folder(architecture, spare=0)))
    write_grown(base, 272, tmp_path)
    from_files, model = (load_model(m, torch.float32, "cpu", 0) for m in (ModelConfig(name=str(tmp_path)), base))
    assert torch.equal(read_matrices(base)["input"], model.get_input_embeddings().weight)
    grow(model, 272)
    torch.testing.assert_close(from_files.state_dict(), model.state_dict())
    assert from_files(torch.tensor([[271]])).logits.shape == (1, 1, 272)


def test_gemma_4s_shared_keys_get_their_gradient_when_layers_are_recomputed(model_folder):
    gradients = []
    for is_recomputed in (False, True):
        trainer = taught(model_folder("gemma4", spare=0), None, 0, train={"gradient_checkpointing": is_recomputed})
        likelihood(trainer.policy, written_groups(trainer.tokenizer), {}, 128)
        gradients.append(gradient(trainer.policy.model))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("architecture", "cached"), [("gemma4", 2 * 4 * 64), ("mistral3", 128), ("qwen3_vl", 128)])
def test_memory_can_be_planned(model_folder, architecture, cached):
    folder = model_folder(architecture, spare=0)
    size = Size.of(AutoConfig.from_pretrained(folder), make_config(folder).model, "cuda")
    assert size.weights == plain_class(architecture).from_pretrained(folder).num_parameters()
    assert cached_values_per_token(size.config) == cached


@pytest.mark.parametrize("architecture", ["qwen3_5", "mistral3"])
def test_an_adapter_made_on_the_wrapper_is_continued_served_and_merged(model_folder, frozen, tmp_path, architecture):
    base = model_folder(architecture, spare=0)
    theirs = adapted_wrapper(base, tmp_path / "a")
    assert any("model.language_model.layers" in name for name in load_file(tmp_path / "a/adapter_model.safetensors"))
    trainer = start_stage(tmp_path / "a", supervised=False, rollout={"temperature": 0.5})
    assert_same_logprobs(theirs, trainer)
    with closing(Pair("torch", base, frozen, tmp_path)) as pair:  # as a teacher or an evaluation gets it
        pair.trainer = trainer
        Adapter.read(Source.of(ModelConfig(name=str(tmp_path / "a"))), []).write_for_engine(tmp_path / "served")
        pair.update(tmp_path / "served")
        assert pair.gap() < GAP
    verbatim.merge(tmp_path / "a", tmp_path / "merged")
    assert_same_logits(AutoModelForImageTextToText.from_pretrained(tmp_path / "merged"), theirs)

    assert trainer.step([honest_group(trainer, [[1, 2], [3, 4]], [0, 1])]).metrics["grad_norm"] > 0
    trainer.save(tmp_path / "saved")
    verbatim.merge(tmp_path / "saved", tmp_path / "later")
    assert_same_logprobs(load_model(ModelConfig(name=str(tmp_path / "later")), torch.float32, "cpu", 0), trainer)


def test_an_adapter_with_layers_in_a_tower_that_is_not_loaded_is_merged_first(model_folder, tmp_path):
    theirs = adapted_wrapper(model_folder("qwen3_5", spare=0), tmp_path / "a", ["q_proj", "qkv"])
    with pytest.raises(InputError, match=r"holds .*visual.*verbatim merge"):
        start_stage(tmp_path / "a")
    verbatim.merge(tmp_path / "a", tmp_path / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged.state_dict(), theirs.merge_and_unload().state_dict())
    assert_same_logprobs(merged, start_stage(tmp_path / "merged"))


def quantised_copy(base, folder, **quantization):
    config = shutil.copytree(base, folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))
    return folder


@pytest.fixture
def stays_quantised(monkeypatch):
    """transformers loads a bitsandbytes model as if that library were installed, but leaves its layers as they are."""
    for step in ("validate_environment", "_process_model_before_weight_loading", "param_needs_quantization"):
        monkeypatch.setattr(Bnb4BitHfQuantizer, step, lambda *_, **__: None)
    monkeypatch.setattr(Bnb4BitHfQuantizer, "get_weight_conversions", lambda _: [])


@pytest.mark.skipif(bool(find_spec("bitsandbytes")), reason="it is installed")
def test_a_quantised_model_whose_library_is_missing_is_refused(model_folder, tmp_path):
    base = quantised_copy(model_folder(), tmp_path / "4bit", **BITSANDBYTES)
    taught(model_folder(), steps=0).save(tmp_path / "saved")
    with pytest.raises(InputError, match=r"4bit. It is quantised.*16-bit.*--base"):
        verbatim.merge(tmp_path / "saved", tmp_path / "merged", base=base)
    with pytest.raises(InputError, match=r"(?s)4bit. It is quantised.*model\.name.*bitsandbytes"):
        start_stage(base)


@pytest.mark.usefixtures("stays_quantised")
def test_only_an_adapter_trains_on_a_quantised_model_and_it_is_merged_into_the_16_bit_one(model_folder, tmp_path):
    rounded = make_model(tmp_path / "rounded", seed=1)
    base = quantised_copy(rounded, tmp_path / "4bit", **BITSANDBYTES)
    with pytest.raises(InputError, match="4bit is quantised, so its weights cannot be trained"):
        taught(base, lora=None)
    taught(base, steps=1).save(tmp_path / "saved")
    with pytest.raises(InputError, match=r"4bit is quantised, so .* merged into.*--base"):
        verbatim.merge(tmp_path / "saved", tmp_path / "merged")
    assert verbatim.merge(tmp_path / "saved", tmp_path / "merged", base=model_folder()).gap < 1e-4


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may compute in fp8")
def test_a_format_that_transformers_widens_is_merged(model_folder, tmp_path):
    trainer = taught(quantised_copy(model_folder(), tmp_path / "fp8", quant_method="fp8"), steps=1)
    trainer.save(tmp_path / "saved")
    verbatim.merge(tmp_path / "saved", tmp_path / "merged")
    assert_same_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), trainer)


def test_a_model_that_is_no_causal_decoder_is_refused_as_such(tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="must be a causal language model"):
        load_model(ModelConfig(name=str(tmp_path)), torch.float32, "cpu", 0)
