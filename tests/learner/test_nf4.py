"""QLoRA: the learner's 4-bit base is the one that is sampled from, inherited and merged into."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import verbatim
from common.config import ModelConfig
from common.errors import InputError
from common.model.loading import load_model
from common.model.nf4 import BYTES_PER_WEIGHT, Nf4Linear
from common.model.source import Source
from learner.trainer import Trainer
from tests.conftest import make_project
from tests.tiny import TAGS, make_row, own_logprobs, start_stage, written_groups

NF4 = {"quantization": "nf4"}
ROW = make_row(range(10, 20), range(30, 50))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_4_bits_compute_as_their_widened_values_and_keep_no_wide_copy_for_the_backward_pass(model_folder, dtype):
    settings, found = ModelConfig(name=str(model_folder()), **NF4), []
    for keeps in (False, True):
        model, saved = load_model(settings, dtype, "cpu", 64, keeps_4_bits=keeps), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t.shape) or t, lambda t: t):
            logprobs = own_logprobs(model, ROW, 270)
        logprobs.sum().backward()
        found.append((logprobs, model.get_input_embeddings().weight.grad))
        assert ((64, 96) in saved or (96, 64) in saved) != keeps
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
    layers = [layer for layer in model.modules() if isinstance(layer, Nf4Linear)]
    assert len(layers) == 14
    assert all(layer.weight.nbytes < BYTES_PER_WEIGHT * layer.in_features * layer.out_features for layer in layers)


def test_a_learner_that_shares_its_gpu_trains_the_same_with_its_4_bits_offloaded(model_folder):
    resident = start_stage(model_folder(), model=NF4)
    offloaded = Trainer(replace(resident.settings, shares_gpu=True), resident.tokenizer, "cpu")
    for trainer in (resident, offloaded):
        trainer.step(written_groups(trainer.tokenizer))
    found, expected = (own_logprobs(trainer.policy.model, ROW, 270) for trainer in (offloaded, resident))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    layers = [layer for layer in offloaded.policy.model.modules() if isinstance(layer, Nf4Linear)]
    assert {layer.weight.untyped_storage().nbytes() for layer in layers} == {1}


def test_its_adapter_is_resumed_inherited_and_merged_on_the_rounded_base(model_folder, tmp_path):
    base, saved = model_folder(), tmp_path / "saved"
    trainer = start_stage(base, model=NF4 | {"tags": TAGS})
    trainer.step(written_groups(trainer.tokenizer))
    trainer.save(saved)
    assert Source.of(ModelConfig(name=str(saved))).base.quantization == "nf4"
    result = verbatim.merge(saved, tmp_path / "merged")
    assert (result.base, result.quantization) == (str(base), "nf4")
    assert not Source.of(ModelConfig(name=str(result.dir))).base.quantization
    with pytest.raises(InputError, match="rounding it again"):
        start_stage(result.dir, model=NF4)

    later = [start_stage(base, saved, model=NF4 | {"tags": TAGS}), start_stage(saved)]
    expected = own_logprobs(trainer.policy.model, ROW, 270).detach()
    for model in [AutoModelForCausalLM.from_pretrained(result.dir), *(own.policy.model for own in later)]:
        torch.testing.assert_close(own_logprobs(model, ROW, 270), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("setting", "cause"), [("model.lora=null", "model.lora"), ("train.ranks=2", "one learner")])
def test_it_is_refused_where_it_cannot_work(model_folder, tmp_path, setting, cause):
    with pytest.raises(InputError, match=f"nf4.*{cause}"):
        verbatim.train(make_project(tmp_path, model_folder()), ["model.quantization=nf4", setting])
