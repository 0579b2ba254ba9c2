"""The learner and the torch engine on a real GPU. scripts/gpu-check runs these where there is no Ray."""

import multiprocessing
from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from actors.engines import Request
from common.config import ModelConfig
from common.errors import GapError
from common.model.lora import use_lean_lora
from learner.model.policy import Policy
from learner.model.sharding import ALONE, Ranks, whole
from learner.objectives.tokens import Totals
from tests.actors.test_engines import PROMPT, Pair
from tests.learner.test_policy import ID_COUNT, awkward_groups, load
from tests.tiny import GPU, TAGS, freeze, gradient, honest_group, make_config, new_trainer

pytestmark = GPU
BOTH_MODES = pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "all-weights"])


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


@BOTH_MODES
def test_the_torch_engine_agrees_with_the_learner_in_bf16(model_folder, tmp_path, lora):
    folder = model_folder(spare=0)
    frozen = freeze(ModelConfig(name=str(folder), tags=TAGS))
    tags = list(frozen.tags.values())
    with closing(Pair("torch", folder, frozen, tmp_path, device="cuda", lora=lora, tags=TAGS)) as pair:
        assert pair.trainer.warnings == []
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
    assert trainer.warnings == []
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
