"""A stage that starts from an earlier one, or from an adapter made elsewhere."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import verbatim
from common.config import ModelConfig
from common.errors import InputError
from common.model.source import Source
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from tests import elsewhere
from tests.learner.test_tags import BOTH_MODES, LORA, assert_same_logprobs, tag_rows, taught
from tests.tiny import honest_group, make_model, start_stage, written_groups
from verbatim.inputs import _inherited_tags


def reinforce(trainer):
    tags = list(trainer.tokenizer.tags.values())
    return trainer.step([honest_group(trainer, [tags, [1, 2], tags[::-1]], [0, 1, 0.5])]).metrics


@pytest.fixture
def earlier(model_folder, tmp_path):
    def make(lora=LORA):
        trainer = taught(model_folder("nemotron", spare=0), lora)
        trainer.save(RunStore(tmp_path / "sft").checkpoint(3))
        (tmp_path / "sft" / "run.json").touch()
        return trainer, tmp_path / "sft"

    return make


@BOTH_MODES
def test_kl_starts_at_zero_from_the_earlier_stage_with_its_tag_rows(earlier, tmp_path, lora):
    sft, folder = earlier(lora)
    settings = {"supervised": False, "model": {"lora": lora}, "train": {"kl_coef": 0.1}, "run": {"dir": tmp_path}}
    grpo = start_stage(folder, **settings)
    assert grpo.tokenizer == sft.tokenizer
    assert_same_logprobs(sft.policy.model, grpo)
    grpo.save_start()
    assert reinforce(grpo)["kl"] == pytest.approx(0, abs=1e-9)
    grpo.save(tmp_path / "saved")
    moved = reinforce(grpo)["kl"]
    assert moved > 1e-3
    if lora:  # the run has its own copy of the reference
        shutil.rmtree(folder)
        folder = RunStore(tmp_path).start
    assert reinforce(start_stage(folder, tmp_path / "saved", **settings))["kl"] == pytest.approx(moved)


def test_kl_sees_a_change_in_the_tag_rows_alone(earlier):
    grpo = start_stage(earlier()[1], supervised=False, train={"kl_coef": 0.1})
    grpo.policy.model.tag_rows.matrices["output"].data *= 2
    assert reinforce(grpo)["kl"] > 1e-3


def test_a_later_stage_can_add_a_tag_and_keeps_the_trained_ones(earlier):
    sft, folder = earlier()
    later = start_stage(folder, model={"tags": ["<mod>", "<more>"]})
    assert later.tokenizer.fields()["parent"] == sft.tokenizer.fingerprint
    assert later.tokenizer.tags == sft.tokenizer.tags | {"<more>": 272}
    assert all(torch.equal(tag_rows(later)[side][:4], rows) for side, rows in tag_rows(sft).items())


@pytest.mark.parametrize(
    ("lora", "message"),
    [({"rank": 8}, "has rank 4"), ({"alpha": 3}, "has alpha 8"), ({"targets": ["q_proj"]}, "other"), (None, "null")],
)
def test_another_shape_of_adapter_needs_a_merge_first(earlier, lora, message):
    name = str(earlier()[1])
    assert Source.of(ModelConfig(name=name)).continued().model.lora.rank == 4
    with pytest.raises(InputError, match=f"{message}.*verbatim merge"):
        Source.of(ModelConfig(name=name, lora=lora)).continued()


def test_a_moved_base_can_be_named_and_a_wrong_one_is_refused(tmp_path):
    trainer = taught(make_model(tmp_path / "base"))
    trainer.save(tmp_path / "saved")
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"not here.*model\.base"):
        start_stage(tmp_path / "saved")
    assert_same_logprobs(trainer.policy.model, start_stage(tmp_path / "saved", model={"base": str(tmp_path / "moved")}))
    with pytest.raises(InputError, match="trained on other weights"):
        verbatim.merge(tmp_path / "saved", tmp_path / "out", base=make_model(tmp_path / "other", seed=1))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"tags": [], "use_rslora": True, "target_modules": ["q_proj"], "with_tokenizer": False}),
        ("llama", {"rows": ["embed_tokens"]}),
        ("llama", {"trainable_token_indices": [270, 271, 272, 273, 5]}),
        ("nemotron", {"rows": ["embed_tokens", "lm_head"], "lora_dropout": 0.1}),
        ("nemotron", {"rows": ["embed_tokens"]}),
        ("nemotron", {}),  # frozen rows, saved with the whole resized matrices
    ],
)
def test_an_adapter_made_elsewhere_is_continued_and_merged(model_folder, tmp_path, architecture, options):
    model, tokenizer = elsewhere.train_adapter(model_folder(architecture, spare=0), tmp_path / "a", steps=3, **options)
    trainer = start_stage(tmp_path / "a")
    assert trainer.tokenizer.id_count == len(tokenizer)
    assert list(trainer.tokenizer.tags) == options.get("tags", elsewhere.TAGS)
    assert_same_logprobs(model, trainer)
    verbatim.merge(tmp_path / "a", tmp_path / "merged")
    assert_same_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), trainer)
    assert trainer.step(written_groups(trainer.tokenizer)).metrics["grad_norm"] > 0


@pytest.mark.parametrize(
    ("options", "obstacle", "tied"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, "sets modules_to_save", False),
        ({"target_modules": ["q_proj", "lm_head"]}, "holds .*lm_head", False),
        ({"use_dora": True}, "sets use_dora", True),
    ],
)
def test_an_adapter_that_engines_cannot_serve_is_merged_first(model_folder, tmp_path, options, obstacle, tied):
    model, _ = elsewhere.train_adapter(model_folder(), tmp_path / "a", steps=3, **options)  # the resize shrinks it
    with pytest.raises(InputError, match=f"{obstacle}.*verbatim merge"):
        start_stage(tmp_path / "a")
    verbatim.merge(tmp_path / "a", tmp_path / "merged")
    trainer = start_stage(tmp_path / "merged")
    assert trainer.policy.model.config.tie_word_embeddings == tied
    assert_same_logprobs(model, trainer)


def test_a_foreign_adapters_tags_become_regular_and_its_padding_token_is_no_tag(model_folder, tmp_path):
    tags = ["<x>", "[PAD]"]
    _, tokenizer = elsewhere.train_adapter(model_folder(spare=0), tmp_path, tags, True, ["embed_tokens"], steps=1)
    tokenizer.pad_token = "[PAD]"
    tokenizer.save_pretrained(tmp_path)
    frozen = start_stage(tmp_path).tokenizer
    assert (list(_inherited_tags(Source.of(ModelConfig(name=str(tmp_path))))), frozen.row_ids) == (["<x>"], [270, 271])
    assert Tokenizer(frozen).transformers.decode([270, 271], skip_special_tokens=True) == "<x>"


def test_a_config_that_wrongly_claims_a_tie_still_resumes(tmp_path):
    config = make_model(tmp_path / "base", "nemotron") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    trainer = taught(config.parent)
    trainer.save(tmp_path / "saved")
    assert_same_logprobs(trainer.policy.model, start_stage(tmp_path / "saved"))


def test_a_pickled_adapter_is_not_loaded(model_folder, tmp_path):
    elsewhere.train_adapter(model_folder(), tmp_path, tags=[], steps=0)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled"):
        verbatim.audit(tmp_path)
