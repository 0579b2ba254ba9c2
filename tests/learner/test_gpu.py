"""The learner and the torch engine on a real GPU. scripts/gpu-check runs these where there is no Ray."""

import multiprocessing
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from actors.engines import Request
from common.config import ModelConfig
from common.errors import GapError
from common.model.loading import load_model
from common.model.lora import use_lean_lora
from common.model.nf4 import Nf4Linear
from common.model.routing import routers
from learner.model import kernels
from learner.model.policy import Policy
from learner.model.sharding import ALONE, Ranks, whole
from learner.objectives.tokens import Totals
from learner.trainer import Trainer
from tests.actors.test_engines import PROMPT, Pair
from tests.learner.test_policy import ID_COUNT, awkward_groups, load
from tests.learner.test_routing import recorded, weighted
from tests.learner.test_trees import weighted as weighted_trees
from tests.tiny import (
    GPU,
    TAGS,
    TREE_ARCHITECTURES,
    freeze,
    gradient,
    honest_group,
    make_config,
    new_trainer,
    random_tree,
)

pytestmark = GPU
BOTH_MODES = pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])
EXPERTS_LORA, NF4 = {"lora": {"rank": 4, "experts": True}}, {"quantization": "nf4"}
ERRORS = {"float32": 1e-3, "bfloat16": 0.1}  # as a share of the norm of a CPU's result in fp32


@pytest.mark.parametrize(
    ("architecture", "lora"), [("llama", True), ("qwen3", False), ("gemma2", True), ("gpt_oss", False), ("moe", True)]
)
def test_fused_kernels_give_the_cpus_logprobs_and_gradients(model_folder, architecture, lora):
    found = []
    for device in ("cpu", "cuda"):
        model = load(model_folder(architecture), lora, device=device)
        if found:
            model.load_state_dict(found[0][2])
        use_lean_lora(model)
        policy = Policy(model, ID_COUNT, 0.7, torch.float32)
        assert (policy.fuse_kernels() if device == "cuda" else None) is None
        policy.checkpoint_layers()
        logprobs = torch.cat([logprobs for _, (logprobs, _) in policy.run(policy.micro_batches(awkward_groups(), 40))])
        logprobs.square().sum().backward()
        found.append((logprobs.detach().cpu(), gradient(model).cpu(), model.state_dict()))
    (expected, slope, _), (logprobs, own, _) = found
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    assert (own - slope).norm() < 1e-3 * slope.norm()


@pytest.fixture
def policies(model_folder, frozen):
    """One on the CPU in fp32 and one on the GPU, with the same weights."""

    def make(architecture, dtype, fused, **model):
        config = make_config(model_folder(architecture), model=model, train={"fused_kernels": fused})
        on_cpu = new_trainer(config, frozen, "cpu", 512)
        on_gpu = new_trainer(config.changed(model={"dtype": dtype}), frozen, "cuda", 512)
        assert not on_gpu.warnings, on_gpu.warnings[0]
        assert on_gpu.policy.is_fused == fused
        for name, weight in on_cpu.policy.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.05)
            if weight.requires_grad:
                on_gpu.policy.get_parameter(name).data.copy_(weight)
        return on_cpu.policy, on_gpu.policy

    return make


def errors(on_cpu, on_gpu, groups):
    """Of the logprobs, of the whole gradient, and of the gradient of each router that trains."""
    found = []
    for policy in (on_cpu, on_gpu):
        [batch] = policy.micro_batches(groups, 10**6)
        (logprobs := policy(batch)[0]).square().sum().backward()
        weights = [own.weight for own in routers(policy.model).values() if own.top_k > 1]  # a lone expert weighs 1
        slopes = [weight.grad.clone() for weight in weights if weight.requires_grad]
        found.append([logprobs.detach(), gradient(policy.model), *slopes])
    return torch.stack([(own.cpu() - expected).norm() / expected.norm() for expected, own in zip(*found, strict=True)])


@pytest.mark.parametrize(
    ("architecture", "dtype", "fused"),
    [
        *((architecture, "float32", False) for architecture in TREE_ARCHITECTURES),
        *((architecture, "float32", True) for architecture in ("qwen3", "qwen3_5", "hybrid")),
        ("qwen3_5", "bfloat16", True),
    ],
)
def test_deep_trees_give_the_cpus_logprobs_and_gradients(policies, architecture, dtype, fused):
    both = policies(architecture, dtype, fused, lora=None)
    for seed in range(3):
        groups = weighted_trees([random_tree(seed, 12), random_tree(seed + 50)])
        assert errors(*both, groups).max() < ERRORS[dtype]


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("model", [{"lora": None}, EXPERTS_LORA], ids=["all-weights", "lora-on-experts"])
def test_replayed_experts_give_the_cpus_logprobs_and_gradients(policies, model, dtype, fused):
    on_cpu, on_gpu = policies("moe", dtype, fused, **model)
    rows = [recorded(on_cpu.model, range(first, first + 30), shift=1) for first in (1, 40, 80)]
    assert errors(on_cpu, on_gpu, weighted(rows)).max() < ERRORS[dtype]


@pytest.mark.parametrize(("dtype", "fused"), [("float32", False), ("bfloat16", True)])
def test_a_base_in_4_bits_gives_the_cpus_logprobs_and_gradients(policies, dtype, fused):
    assert errors(*policies("llama", dtype, fused, **NF4), awkward_groups()).max() < ERRORS[dtype]


def test_4_bits_that_stay_in_the_nodes_memory_give_the_same_gradients(model_folder, frozen):
    resident = new_trainer(make_config(model_folder(), model=NF4), frozen, "cuda", 512)
    offloaded = Trainer(replace(resident.settings, shares_gpu=True), frozen, "cuda")
    assert not offloaded.warnings, offloaded.warnings[0]
    assert all(own.packed.is_pinned() for own in offloaded.policy.modules() if isinstance(own, Nf4Linear))
    found = []
    for policy in (resident.policy, offloaded.policy):
        [batch] = policy.micro_batches(awkward_groups(), 10**6)
        policy(batch)[0].square().sum().backward()
        found.append(gradient(policy.model))
    assert (found[0] - found[1]).norm() < ERRORS["bfloat16"] * found[0].norm()


def test_a_compiled_layer_in_4_bits_keeps_no_wide_weight_for_the_backward_pass(model_folder):
    settings, saved = ModelConfig(name=str(model_folder()), **NF4), []
    layer = load_model(settings, torch.bfloat16, "cuda", 64, keeps_4_bits=True).model.layers[0].mlp.up_proj
    inputs = torch.randn(5, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.nbytes) or own, lambda own: own):
        torch.compile(layer, fullgraph=True)(inputs)
    assert 0 < sum(saved) < layer.widened().nbytes / 2


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize(
    ("architecture", "model"),
    [("moe", EXPERTS_LORA), ("gpt_oss", EXPERTS_LORA), ("llama", NF4), ("qwen3_5", {}), ("hybrid", {})],
    ids=["moe", "gpt_oss", "nf4", "qwen3_5", "hybrid"],
)
def test_the_torch_engine_follows_an_adapter(model_folder, frozen, tmp_path, monkeypatch, architecture, model, dtype):
    if dtype == "float32":
        monkeypatch.setattr(Policy, "fuse_kernels", lambda policy: None)
    folder = model_folder(architecture)
    with closing(Pair("torch", folder, frozen, tmp_path, device="cuda", dtype=dtype, **model)) as pair:
        assert not pair.trainer.warnings, pair.trainer.warnings[0]
        pair.learn()
        pair.update()
        assert pair.gap() < (1e-4 if dtype == "float32" else 0.5)
        [[sample]] = pair.generate(Request(PROMPT, (1,), 4, 1))
        assert bool(sample.experts) == (model is EXPERTS_LORA)
        assert any(isinstance(layer, Nf4Linear) for layer in pair.engine._model.modules()) == (model is NF4)


def test_a_fault_in_the_fused_kernels_is_named_as_the_cause(model_folder, frozen):
    trainer = new_trainer(make_config(model_folder()), frozen, "cuda", 128)
    assert not trainer.warnings, trainer.warnings[0]
    group = honest_group(trainer, [range(first, first + 100) for first in range(12)], range(12))
    trainer.policy._score = partial(kernels.compiled_score, replace(trainer.policy.distribution, temperature=4))
    with pytest.raises(GapError, match="The cause is the kernels"):
        trainer.step([group])
    assert trainer.policy.is_fused


@BOTH_MODES
def test_the_torch_engine_agrees_with_the_learner_in_bf16(model_folder, tmp_path, lora):
    folder = model_folder(spare=0)
    frozen = freeze(ModelConfig(name=str(folder), tags=TAGS))
    tags = list(frozen.tags.values())
    with closing(Pair("torch", folder, frozen, tmp_path, device="cuda", lora=lora, tags=TAGS)) as pair:
        assert not pair.trainer.warnings, pair.trainer.warnings[0]
        stale = pair.export()
        for _ in range(12):
            pair.trainer.step([honest_group(pair.trainer, [tags, [1, 2]], [1, 0], prompt=PROMPT)])
        pair.update()
        assert pair.gap() < 0.5  # it raises if the mean is over the guard's limit
        [[sample]] = pair.generate(Request(PROMPT, (1,), len(tags), 0))
        assert (sample.token_ids, sample.versions) == (tags, [12] * len(tags))
        pair.update(stale)
        with pytest.raises(GapError):
            pair.gap()


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "gpt_oss", "moe", "hybrid", "qwen3_5", "mamba"])
def test_the_torch_engine_agrees_with_the_plain_kernels_in_fp32(
    model_folder, frozen, tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(Policy, "fuse_kernels", lambda policy: None)
    with closing(Pair("torch", model_folder(architecture), frozen, tmp_path, device="cuda", dtype="float32")) as pair:
        assert (pair.engine.why_native is None) == (architecture != "mamba")
        pair.learn()
        pair.update()
        assert pair.gap() < 1e-4


def test_attention_does_not_take_cudnn(model_folder):
    model = load(model_folder(), device="cuda").bfloat16()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(torch.ones(1, 200, dtype=torch.long, device="cuda"))
    kernels = {event.name for event in profile.events() if "_scaled_dot_product_" in event.name}
    assert kernels and not any("cudnn" in name for name in kernels)


def gradient_on(ranks, config, frozen, groups):
    trainer = new_trainer(config, frozen, "cuda", 128, ranks=ranks)
    assert not trainer.warnings, trainer.warnings[0]
    trainer.backward([] if ranks.index else groups, Totals(20, 6, 16))
    parts = [p.grad for p in trainer.policy.model.parameters() if p.requires_grad]
    if ranks.count == 1:
        return torch.cat([whole(part).flatten() for part in parts]).cpu()
    shards = ranks.gather([part.to_local().cpu() for part in parts])
    return torch.cat([torch.cat(rows).flatten() for rows in zip(*shards, strict=True)])


def as_a_rank(index, store, *arguments):
    torch.cuda.set_device(0)
    dist.init_process_group("cpu:gloo,cuda:gloo", init_method=f"file://{store}", rank=index, world_size=2)
    return gradient_on(Ranks(index, 2), *arguments).numpy()


@BOTH_MODES
def test_two_ranks_with_fused_kernels_give_one_ranks_gradient(model_folder, frozen, tmp_path, lora):
    """Both are on one GPU, which NCCL refuses, so they talk through gloo."""
    config = make_config(model_folder(), model={"lora": lora}, train={"micro_batch_tokens": 16})
    on_cpu = new_trainer(config, frozen, "cpu", 128)
    groups = [honest_group(on_cpu, [[1, 2, 3], [4], [5] * 9], [0, 1, 0.3], slot, (slot, 6, 7, 8)) for slot in range(3)]
    if lora:  # each device draws another adapter from one seed
        on_cpu.save(tmp_path / "start")
        config = config.changed(model={"name": str(tmp_path / "start")})
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        sharded = pool.starmap_async(
            as_a_rank, [(index, tmp_path / "store", config, frozen, groups) for index in (0, 1)], 1
        )
        expected = gradient_on(ALONE, config, frozen, groups)
        found = torch.from_numpy(sharded.get(200)[0])
    assert (found - expected).norm() < 0.05 * expected.norm()
