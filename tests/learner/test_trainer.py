import json
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common.config import ModelConfig, TrainConfig
from common.errors import FingerprintError, GapError, InputError, RunError
from common.trajectory import Episode
from learner.io import weights as export
from learner.objectives.tokens import Totals
from learner.optimizer import learning_rate
from tests.tiny import (
    LOSSES,
    freeze,
    gradient,
    honest_group,
    make_config,
    make_model,
    make_row,
    new_trainer,
    own_logprobs,
)

BOTH_MODES = pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])
COMPLETIONS = [[1], [2, 3, 4], [9, 9]]


def train(trainer, steps=1):
    return [trainer.step([honest_group(trainer, COMPLETIONS, [0, 1, 0.5])]) for _ in range(steps)][-1]


def weights(trainer):
    return torch.cat([parameter.detach().flatten().float() for parameter in trainer.policy.model.parameters()])


@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_does_not_depend_on_the_micro_batches(make_trainer, loss):
    found = []
    for budget in (1000, 1):
        trainer = make_trainer(train={"loss": loss, "micro_batch_tokens": budget})
        trainer.backward([honest_group(trainer, COMPLETIONS, [0, 1, 0.5])], Totals(6, 3, 16))
        found.append(gradient(trainer.policy.model))
    assert found[0].norm() > 1e-3
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("loss", ["grpo", "gspo"])
def test_an_episode_of_two_rows_counts_as_one_sequence(make_trainer, loss):
    trainer = make_trainer(train={"loss": loss})
    whole = honest_group(trainer, [[1, 2, 3, 4], [9]], [1, 0])
    [row] = whole.episodes[0].sequences
    halves = (
        make_row(row.token_ids[:4], [1], row.columns["logprobs"][4:5]),
        make_row(row.token_ids[:5], [2, 3, 4], row.columns["logprobs"][5:]),
    )
    found = []
    for group in (whole, replace(whole, episodes=(Episode(halves, 1), whole.episodes[1]))):
        trainer.backward([group], Totals(5, 2, 16))
        found.append(gradient(trainer.policy.model))
    torch.testing.assert_close(*found)


def test_a_masked_truncation_is_left_out_of_the_divisor(make_trainer):
    trainer = make_trainer(train={"scale_rewards": "none"})
    group = honest_group(trainer, [[1, 2, 3, 4], [4, 3, 2, 1]], [1, 0], trainable=[True, False])
    assert trainer.step([group]).metrics["loss"] == pytest.approx(-0.5 * 4 / 4, abs=1e-4)


def test_flat_groups_skip_the_forward_pass_and_keep_the_gradient(make_trainer):
    results = []
    for kl_coef in (0, 1e-30):  # any KL term makes the learner compute every group
        trainer = make_trainer(train={"kl_coef": kl_coef})
        groups = [honest_group(trainer, COMPLETIONS, rewards) for rewards in ([0, 1, 0.2], [0.1] * 3)]
        results.append(trainer.step(groups).metrics)
    assert [metrics["trained_tokens"] for metrics in results] == [6, 12]
    assert results[0]["grad_norm"] == pytest.approx(results[1]["grad_norm"], rel=1e-5)


@pytest.mark.parametrize(
    ("rewards", "trainable", "reason"), [([0, 1], [False] * 2, "truncated"), ([None] * 2, None, "no completion")]
)
def test_a_step_with_nothing_to_train_is_skipped_with_the_reason(make_trainer, rewards, trainable, reason):
    trainer = make_trainer()
    train(trainer)
    before = weights(trainer)
    result = trainer.step([honest_group(trainer, [[1], [2]], rewards, trainable=trainable)])
    assert reason in result.skipped
    assert result.metrics["sampling/sampling_logp_difference/mean"] is None
    assert torch.equal(weights(trainer), before)


@BOTH_MODES
def test_kl_is_measured_from_the_starting_policy_also_after_a_resume(make_trainer, tmp_path, lora):
    settings = {"model": {"lora": lora}, "train": {"kl_coef": 0.1}, "run": {"dir": tmp_path}}
    trainer = make_trainer(**settings)
    trainer.save_start()
    assert train(trainer).metrics["kl"] == pytest.approx(0, abs=1e-9)
    trainer.save(tmp_path / "saved")
    moved = train(trainer).metrics["kl"]
    assert moved > 1e-3
    assert train(make_trainer(resume=tmp_path / "saved", **settings)).metrics["kl"] == pytest.approx(moved)
    reference = min((tmp_path / "start").glob("*.safetensors"))
    reference.write_bytes(reference.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"start.* is damaged"):
        make_trainer(resume=tmp_path / "saved", **settings)


@BOTH_MODES
def test_bf16_computes_with_fp32_trainable_state(make_trainer, lora):
    trainer = make_trainer(model={"lora": lora, "dtype": "bfloat16"}, train={"kl_coef": 0.1})
    seen = set()
    trainer.policy.model.get_output_embeddings().register_forward_hook(lambda m, i, output: seen.add(output.dtype))
    group = honest_group(trainer, COMPLETIONS, [0, 1, 0.5])
    seen.clear()
    metrics = trainer.step([group]).metrics
    assert metrics["grad_norm"] > 0 == metrics["kl"]
    assert seen == {torch.bfloat16}
    assert trainer.policy.why_unshared is None
    for parameter in trainer.policy.model.parameters():
        assert parameter.dtype == (torch.float32 if parameter.requires_grad else torch.bfloat16)


def test_a_gap_stops_the_step_before_it_is_applied(make_trainer):
    trainer, other = make_trainer(), make_trainer(rollout={"temperature": 0.5})
    before = weights(trainer)
    with pytest.raises(GapError, match=r"above the limit of 0\.001"):
        trainer.step([honest_group(other, COMPLETIONS, [0, 1, 0.5])])
    assert torch.equal(weights(trainer), before)


def test_tokens_from_older_weights_are_refused(make_trainer):
    trainer = make_trainer()
    old = honest_group(trainer, COMPLETIONS, [1, 1, 1])
    train(trainer)
    with pytest.raises(RunError, match="sampled with version 0"):
        trainer.step([old])
    with pytest.raises(RunError, match="sampled with version 0"):
        trainer.probe([old], "it")


def test_lagged_tokens_are_weighted_by_their_ratio_and_left_out_of_the_gap(make_trainer):
    trainer = make_trainer(train={"max_staleness": 1, "scale_rewards": "none", "clip_low": 1, "clip_high": 100})
    old, older = (honest_group(trainer, [[1, 2], [3]], [1, 0]) for _ in range(2))
    train(trainer)
    now = honest_group(trainer, [[1, 2], [3]], [1, 0])
    first, second = (
        np.exp(new.sequences[0].columns["logprobs"] - was.sequences[0].columns["logprobs"])[4:]
        for new, was in zip(now.episodes, old.episodes, strict=True)
    )
    assert abs(first - 1).max() > 0.01
    metrics = trainer.step([old]).metrics
    assert metrics["loss"] == pytest.approx(-(0.5 * first.sum() - 0.5 * second.sum()) / 3, abs=1e-5)
    assert (metrics["staleness/max"], metrics["sampling/sampling_logp_difference/mean"]) == (1, None)
    with pytest.raises(RunError, match="at version 2 and allows a lag of 1"):
        trainer.step([older])


@pytest.mark.parametrize("architecture", ["llama", "moe", "multimodal", "gpt2"])
def test_all_weights_travel_and_are_saved_in_bounded_parts(make_trainer, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(export, "BUCKET_BYTES", 30_000)  # less than the embedding
    trainer = make_trainer(architecture, model={"lora": None})
    train(trainer)
    (sent := tmp_path / "sent").mkdir()
    buckets = list(export.in_buckets(trainer.export()))
    assert [is_last for _, is_last in buckets] == [False] * (len(buckets) - 1) + [True]
    for pieces, _ in buckets:
        assert sum(piece.nbytes for _, piece in pieces) <= 30_000
        for name, piece in pieces:
            with (sent / name).open("ab") as file:
                file.write(piece.data)
    trainer.save(tmp_path / "saved")
    AutoModelForCausalLM.from_pretrained(trainer.settings.source.model.name).save_pretrained(tmp_path / "plain")
    for folder in (sent, tmp_path / "saved"):
        names = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert names.keys() == load_file(tmp_path / "plain/model.safetensors").keys()
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), trainer.policy.model.state_dict(), rtol=0, atol=0)


def test_schedules():
    def rates(schedule):
        config = TrainConfig(steps=6, lr=1, warmup_steps=2, schedule=schedule)
        return [learning_rate(step, config) for step in range(1, 7)]

    assert rates("constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4)


def test_the_gradient_is_clipped(make_trainer):
    trainer = make_trainer(train={"max_grad_norm": 0.01})
    assert train(trainer).metrics["grad_norm"] > 0.1
    first_moment = torch.cat([v.flatten() for name, v in trainer.optimizer.state().items() if name.endswith("exp_avg")])
    assert first_moment.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


@BOTH_MODES
def test_a_resumed_trainer_ends_with_the_same_bits(make_trainer, tmp_path, lora):
    unbroken = make_trainer(model={"lora": lora})
    train(unbroken, 2)
    unbroken.save(tmp_path / "saved")
    resumed = make_trainer(model={"lora": lora}, resume=tmp_path / "saved")
    train(unbroken, 2)
    train(resumed, 2)
    assert resumed.version == 4
    assert torch.equal(weights(resumed), weights(unbroken))


@BOTH_MODES
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_checkpoint_loads_in_plain_peft_or_transformers(make_trainer, tmp_path, architecture, lora):
    trainer = make_trainer(architecture, model={"lora": lora})
    train(trainer)
    trainer.save(tmp_path / "saved")
    loaded = (AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(tmp_path / "saved")
    group = honest_group(trainer, COMPLETIONS, [0, 0, 0])
    [row] = group.episodes[1].sequences
    assert own_logprobs(loaded, row, 270).tolist() == pytest.approx(row.columns["logprobs"][4:], abs=1e-5)


def test_a_failed_save_leaves_no_checkpoint(make_trainer, tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr("common.files.sync", full_disk)
    with pytest.raises(OSError, match="No space"):
        make_trainer().save(tmp_path / "saved")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() or path.name == "saved"]


def test_resume_refuses_another_tokenizer_another_base_and_damage(make_trainer, model_folder, frozen, tmp_path):
    saved = tmp_path / "saved"
    make_trainer().save(saved)
    other = freeze(ModelConfig(name=str(model_folder()), template_options={"enable_thinking": False}))
    with pytest.raises(FingerprintError, match=r"differ in template_options$"):
        new_trainer(make_config(model_folder()), other, "cpu", 128, saved)
    with pytest.raises(InputError, match="other weights"):
        new_trainer(make_config(make_model(tmp_path / "other", seed=1)), frozen, "cpu", 128, saved)
    adapter = saved / "adapter_model.safetensors"
    adapter.write_bytes(adapter.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"adapter_model\.safetensors is damaged"):
        make_trainer(resume=saved)


def test_a_tokenizer_that_changed_on_its_way_is_refused(model_folder, frozen):
    with pytest.raises(FingerprintError, match="this process's copy"):
        new_trainer(make_config(model_folder()), replace(frozen, fingerprint="0" * 64), "cpu", 128)


def test_a_misspelt_lora_target_is_named(make_trainer):
    with pytest.raises(InputError, match="no linear layer called 'v_prj'"):
        make_trainer(model={"lora": {"targets": ["q_proj", "v_prj"]}})


def test_pickled_weights_are_not_loaded(frozen, tmp_path):
    folder = make_model(tmp_path)
    torch.save(AutoModelForCausalLM.from_pretrained(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        new_trainer(make_config(folder), frozen, "cpu", 128)


def test_two_lanes_give_the_gradient_of_one_and_always_the_same_bits(make_trainer, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    found, threads = [], set()
    for has_lanes in (False, True, True):
        trainer = make_trainer(train={"micro_batch_tokens": 8, "kl_coef": 0.1})
        groups = [honest_group(trainer, COMPLETIONS, [0, 1, 0.5], slot, (slot, 6, 7, 8)) for slot in range(5)]
        trainer.policy._lanes = trainer.policy._lanes if has_lanes else None
        trainer.policy.register_forward_pre_hook(lambda *_: threads.add(threading.current_thread().name[:4]))
        trainer.backward(groups, Totals(30, 15, 16))
        found.append(gradient(trainer.policy.model))
    assert threads == {"Main", "lane"}
    torch.testing.assert_close(found[1], found[0])
    assert torch.equal(found[1], found[2])
