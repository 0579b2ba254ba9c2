"""Two FSDP2 ranks over gloo, against one process."""

import ctypes
import gc
import hashlib
import multiprocessing
import re
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from common.config import DistillConfig, TeacherConfig
from common.groups import GroupId
from common.model.distribution import Distribution
from common.model.layouts import PackedLayout
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import TEACHER_COLUMNS, Episode, Group, Turn, to_sequences
from learner import offload
from learner.io import weights as export
from learner.model import kernels as fused
from learner.model.packing import WeightedEpisode, pack, pad
from learner.model.sharding import ALONE, Ranks, Rendezvous, whole
from learner.objectives.tokens import Totals
from learner.optimizer import Optimizer
from tests.seeing import context, noise
from tests.tiny import (
    TAGS,
    TREE_ARCHITECTURES,
    freeze,
    honest_group,
    make_config,
    make_row,
    new_trainer,
    random_tree,
    written_groups,
)

LORA = {"rank": 3}  # which two ranks cannot halve
MODES = {
    "lora": ("llama", {"lora": LORA}),
    "lora-tags-tied": ("llama", {"lora": LORA, "tags": TAGS}),
    "lora-tags-untied": ("nemotron", {"lora": LORA, "tags": TAGS[:1]}),
    "all-tags-tied": ("llama", {"lora": None, "tags": TAGS}),
    "all-tags-untied": ("nemotron", {"lora": None, "tags": TAGS}),
    "all-moe": ("moe", {"lora": None}),
    "all-multimodal": ("multimodal", {"lora": None}),
    "lora-mamba": ("mamba", {"lora": LORA}),
}
TRAIN = {"lr": 1e-4, "micro_batch_tokens": 16, "kl_coef": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.5}


def serve(rank, pipe):
    torch.set_num_threads(1)
    export.BUCKET_BYTES, offload.PIECE = 100_000, 2**10
    if not rank:
        meeting = Rendezvous.open("127.0.0.1")
        pipe.send(meeting.port)
    else:
        meeting = Rendezvous("127.0.0.1", pipe.recv())
    ranks = Ranks(rank, 2)
    ranks.join(meeting, "cpu", 60)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send(function(ranks, *arguments))
        except Exception:
            pipe.send(traceback.format_exc())


def fail_a_kernel_trial(policy, when):
    """The layers' kernels break in the backward pass, or attention's in the forward pass."""

    def fail(*arguments):
        raise RuntimeError("no such kernel")

    def broken_layer(layer):
        def forward(hidden, *args, **kwargs):
            hidden = hidden + torch.zeros((), requires_grad=True)
            if hidden.requires_grad:
                hidden.register_hook(fail)
            return type(layer).forward(layer, hidden, *args, **kwargs)

        return forward

    layout = type("Broken", (PackedLayout,), {"attend": fail}) if when == "forward" else PackedLayout
    stand_ins = {"FlexLayout": layout, "compiled_layer": broken_layer, "compiled_score": Distribution.score}
    with patch.multiple(fused, why_unusable=lambda *arguments: None, **stand_ins):
        assert "no such kernel" in policy.fuse_kernels()
    policy.checkpoint_layers()


def play(ranks, config, frozen, steps, resume=None, save=None, supervised=False, failing=None, streams=False):
    """The gradient of the first step's groups, each step's metrics, and the weights after them."""
    trainer = new_trainer(config, frozen, "cpu", 128, resume, supervised, ranks)
    if failing:  # on a GPU, this comes before the optimiser is made
        fail_a_kernel_trial(trainer.policy, failing)
        trainer.optimizer = Optimizer(trainer.policy.model, config.train, frozen.row_ids, ranks)
    trained = {name: p for name, p in trainer.policy.model.named_parameters() if p.requires_grad}
    steps = [[] if ranks.index else groups for groups in steps]
    if save and not resume:
        trainer.save_start()
    gradients = {}
    if not supervised:
        trainer.backward(steps[0], Totals(20, 6, 16))
        gradients = {name: whole(p.grad).numpy().copy() for name, p in trained.items()}
        trainer.policy.zero_grad(set_to_none=False)
    metrics = []
    for groups in steps:
        if streams:
            trainer.accumulate(groups[1:])
        metrics.append(trainer.step(groups).metrics)
    if save:
        trainer.save(save)
    weights = {name: whole(p).numpy().copy() for name, p in trained.items()}
    return (
        gradients,
        [
            {k: v for k, v in step.items() if v is not None and not k.startswith(("time/", "computed"))}
            for step in metrics
        ],
        weights,
    )


@pytest.fixture(scope="module")
def on_two_ranks():
    context = multiprocessing.get_context("spawn")
    pipes, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
    processes = [context.Process(target=serve, args=(rank, pipe)) for rank, pipe in enumerate(theirs)]
    for process in processes:
        process.start()
    pipes[1].send(pipes[0].recv())

    def run(*arguments, function=play):
        for pipe in pipes:
            pipe.send((function, arguments))
        results = [pipe.recv() for pipe in pipes]
        assert not (failures := [result for result in results if isinstance(result, str)]), "\n".join(failures)
        return results[0]

    yield run
    for process in processes:
        process.kill()


@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "all"])
def test_two_ranks_match_one_when_only_one_of_them_has_images(on_two_ranks, seeing_folder, lora):
    config = make_config(seeing_folder("qwen3_vl"), model={"lora": lora, "image_processor": {}}, train=TRAIN)
    frozen = freeze(config.model)
    prompts = [context(Tokenizer(frozen), noise(0), noise(1, 16, 8)), (5, 6, 7)]
    episodes = (Episode(to_sequences([Turn(prompt, [1, 2])])) for prompt in prompts)
    steps = [[Group(GroupId(1, slot), slot, (episode,)) for slot, episode in enumerate(episodes)]]
    (_, [ours], found), (_, [theirs], expected) = (
        run(config, frozen, steps, None, None, True) for run in (on_two_ranks, partial(play, ALONE))
    )
    assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    assert found.keys() == expected.keys() and not any("visual" in name for name in found)


def setting(model_folder, tmp_path, mode, dtype="float32"):
    """A config, its tokenizer, and steps of several micro-batches, of one episode alone, and of an odd number."""
    architecture, model = MODES[mode]
    config = make_config(
        model_folder(architecture, spare=1),
        model=model | {"dtype": dtype},
        train=TRAIN | {"max_staleness": 9},
        run={"dir": tmp_path},
    )
    frozen = freeze(config.model)
    start, tags = new_trainer(config, frozen, "cpu", 128), list(frozen.tags.values())
    many = [
        honest_group(start, [[1, *tags], [2, 3, 4], [9] * (3 + slot)], [0, 1, 0.5], slot, (5, 6, *tags, slot))
        for slot in range(3)
    ]
    lone = [honest_group(start, [[1, 2, *tags], [3]], [1, 0], trainable=[True, False])]
    return config, frozen, [many, lone, many[:1]]


def assert_same(found, expected):
    (gradients, metrics, weights), (own_gradients, own_metrics, own_weights) = found, expected
    torch.testing.assert_close(gradients, own_gradients, atol=2e-6, rtol=1e-4)
    for step, own in zip(metrics, own_metrics, strict=True):
        assert step == pytest.approx(own, abs=2e-5, rel=1e-4)
    differences = torch.cat([torch.tensor(weights[name] - own).flatten() for name, own in own_weights.items()])
    assert differences.abs().mean() < TRAIN["lr"] / 1000


def test_a_users_loss_in_minibatches_is_the_same_on_two_ranks(on_two_ranks, model_folder, tmp_path):
    config, frozen, steps = setting(model_folder, tmp_path, "lora")
    own = {"loss": "tests.learner.test_algorithms:centred_on_its_own_mean", "minibatches": 2}
    arguments = config.changed(train=own), frozen, steps
    assert_same(on_two_ranks(*arguments), play(ALONE, *arguments))


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_failed_kernel_trial_leaves_every_shard_training(on_two_ranks, model_folder, tmp_path, failing):
    arguments = setting(model_folder, tmp_path, "all-tags-untied")
    assert_same(on_two_ranks(*arguments, None, None, False, failing), play(ALONE, *arguments))


@pytest.mark.parametrize("mode", MODES)
def test_two_ranks_give_the_gradients_and_weights_of_one(on_two_ranks, model_folder, tmp_path, mode):
    arguments = setting(model_folder, tmp_path, mode)
    expected = play(ALONE, *arguments)
    assert all(step["grad_norm"] > 0.01 for step in expected[1])
    assert_same(on_two_ranks(*arguments), expected)


def test_two_ranks_that_stream_give_the_weights_of_one_that_does_not(on_two_ranks, model_folder, tmp_path):
    config, frozen, [many, *_] = setting(model_folder, tmp_path, "all-tags-tied")
    assert_same(
        on_two_ranks(config, frozen, [many], None, None, False, None, True), play(ALONE, config, frozen, [many])
    )


@pytest.mark.parametrize("architecture", TREE_ARCHITECTURES)
def test_random_trees_on_two_ranks_train_as_separate_rows_do(on_two_ranks, model_folder, monkeypatch, architecture):
    config = make_config(model_folder(architecture), model={"lora": None}, train=TRAIN | {"micro_batch_tokens": 200})
    steps = [[Group(GroupId(0, 0), 0, tuple(random_tree(seed, 8)))] for seed in range(3)]
    arguments = config, freeze(config.model), steps, None, None, True
    monkeypatch.setattr("learner.model.policy.adopt_layouts", lambda *_: "the reference has separate rows")
    (_, metrics, weights), (_, own_metrics, own_weights) = on_two_ranks(*arguments), play(ALONE, *arguments)
    compared = [
        [{name: step[name] for name in ("loss", "grad_norm")} for step in own] for own in (metrics, own_metrics)
    ]
    assert_same(({}, compared[0], weights), ({}, compared[1], own_weights))


@pytest.mark.parametrize("mode", ["lora-tags-tied", "all-tags-untied"])
def test_two_ranks_in_sft(on_two_ranks, model_folder, tmp_path, mode):
    config, frozen, _ = setting(model_folder, tmp_path, mode)
    arguments = config, frozen, [written_groups(frozen, count=3), written_groups(frozen, count=1)], None, None, True
    assert_same(on_two_ranks(*arguments), play(ALONE, *arguments))


@pytest.mark.parametrize("mode", ["lora-tags-tied", "all-tags-tied"])
def test_two_ranks_in_bf16(on_two_ranks, model_folder, tmp_path, mode):
    arguments = setting(model_folder, tmp_path, mode, "bfloat16")
    ours, theirs = (
        torch.cat([torch.tensor(part).flatten() for part in result[0].values()])
        for result in (on_two_ranks(*arguments), play(ALONE, *arguments))
    )
    assert ours.dtype == torch.float32
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("mode", ["lora-tags-untied", "all-tags-tied", "all-moe"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(on_two_ranks, model_folder, tmp_path, mode):
    config, frozen, steps = setting(model_folder, tmp_path, mode)
    _, metrics, weights = play(ALONE, config, frozen, steps)
    on_two_ranks(config, frozen, steps[:1], None, tmp_path / "by-two")
    play(ALONE, config, frozen, steps[1:2], tmp_path / "by-two", tmp_path / "by-one")
    _, last, found = on_two_ranks(config, frozen, steps[2:], tmp_path / "by-one")
    assert_same(({}, last, found), ({}, metrics[2:], weights))
    assert config.model.lora or len(list((tmp_path / "by-two").glob("model-*.safetensors"))) > 1


@pytest.mark.parametrize("mode", ["lora-tags-untied", "all-tags-tied"])
def test_two_ranks_get_the_same_bits_with_the_optimiser_offloaded(on_two_ranks, model_folder, tmp_path, mode):
    config, frozen, steps = setting(model_folder, tmp_path, mode)
    offloaded = config.changed(train={"offload_optimizer": True})
    expected = on_two_ranks(config, frozen, steps)[2]
    on_two_ranks(offloaded, frozen, steps[:1], None, tmp_path / "first")
    found = on_two_ranks(offloaded, frozen, steps[1:], tmp_path / "first")[2]
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def private_bytes():
    """What this process holds that no file backs."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load(ranks, config, frozen):
    """The most memory that a rank gained once the empty model was being built, and a hash of each weight."""
    gc.collect()
    seen = []

    def look(module, name, parameter):
        if parameter.ndim == 3:
            seen.append(private_bytes())

    with register_module_parameter_registration_hook(look):
        model = new_trainer(config, frozen, "cpu", 128, ranks=ranks).policy.model
    hashes = {name: hashlib.sha256(whole(p).float().numpy()).digest() for name, p in model.named_parameters()}
    return max(ranks.gather(max(seen) - seen[0])), hashes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # that of the files, and another
def test_no_rank_holds_all_experts_while_transformers_fuses_them(on_two_ranks, model_folder, dtype):
    folder = model_folder("moe", num_hidden_layers=10, num_experts=7, moe_intermediate_size=1024)
    config = make_config(folder, model={"lora": LORA | {"experts": True}, "dtype": dtype})
    experts = 10 * 7 * 3 * 1024 * 64 * getattr(torch, dtype).itemsize
    arguments = config, freeze(config.model)
    (shared, found), (alone, expected) = on_two_ranks(*arguments, function=load), load(ALONE, *arguments)
    assert found == expected
    assert 0.4 * experts < shared < 0.75 * experts < alone


def test_ranks_get_about_equally_many_tokens():
    def group(slot, length, size=4):
        return [WeightedEpisode(Episode((make_row([slot] * 20, [index] * length),)), 1.0) for index in range(size)]

    groups = [group(slot, length) for slot, length in enumerate([100, 5, 60, 40, 7, 30, 90, 55, 12, 70, 20, 45])]
    sizes = [batch.input_ids.size for batch in pack(groups, 700, ranks=4)]
    assert len(sizes) == 4
    assert max(sizes) < 1.1 * min(sizes)
    assert [batch.input_ids.size for batch in pack([group(0, 11, 8)], 700, ranks=4)] == [20 + 2 * 10] * 4
    assert [len(batch.input_ids) for batch in pad([group(0, 11, 8)], 700, ranks=4)] == [2] * 4


@pytest.mark.parametrize("loss", ["reverse_kl", "uld"])
def test_two_ranks_distil_as_one_does(on_two_ranks, model_folder, tmp_path, loss):
    config, frozen, [_, [lone], _] = setting(model_folder, tmp_path, "lora-tags-tied")
    config = config.model_copy(
        update={"teacher": TeacherConfig(name="t"), "distill": DistillConfig(loss=loss, top_k=2)}
    )
    [row] = lone.episodes[0].sequences
    scores = row.loss_mask.astype(np.int32), row.columns["logprobs"] * 2, np.full(3 * row.loss_mask.sum(), 0.3, "f4")
    row = replace(row, columns=row.columns | dict(zip(TEACHER_COLUMNS, scores, strict=True)))
    steps = [[replace(lone, episodes=(Episode((row,)),))]]
    expected, found = play(ALONE, config, frozen, steps)[0], on_two_ranks(config, frozen, steps)[0]
    assert max(abs(gradient).max() for gradient in expected.values()) > 1e-4
    torch.testing.assert_close(found, expected)
