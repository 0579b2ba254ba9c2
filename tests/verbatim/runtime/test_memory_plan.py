"""The plan for each GPU, and what `check` says of it."""

import re
import shutil
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from transformers import AutoConfig

import verbatim
from common.errors import InputError
from common.hardware import GB
from learner.model.memory import Size
from tests.fake_cuda import QWEN3, write_config
from tests.tiny import make_config, models_of
from verbatim.monitoring.console import Console
from verbatim.runtime.memory_plan import USABLE, MemoryPlan
from verbatim.runtime.placement import Sides
from verbatim.runtime.startup import _engine_settings

LENGTH, TOKEN = 4096, 36 * 2 * 8 * 128 * 2
LENGTHS = Sides(LENGTH, LENGTH, LENGTH)
LORA, ALL = {"lora": {"rank": 16}}, {"lora": None}
H100 = 85.0  # "80 GB", in units of 10⁹ bytes


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return {size: str(write_config(size, tmp_path_factory.mktemp(size))) for size in QWEN3}


@pytest.fixture(scope="module", autouse=True)
def sizes_are_remembered():
    """Building a large model's skeleton takes seconds."""
    known, size_of = {}, Size.of

    def remembered(config, settings, device):
        key = config.to_json_string(), repr(settings.lora), settings.dtype, settings.quantization, device
        known[key] = known.get(key) or size_of(config, settings, device)
        return known[key]

    with patch.object(Size, "of", remembered):
        yield


def cards(gb):
    return Sides(*[gb * GB] * 3)


def fitted(config, learner, engine, teacher, sizes, has_vllm=True):
    """What start-up gives the engines, on actors that have these shares of such GPUs."""
    plan = SimpleNamespace(config=config, models=models_of(config), gpu_bytes=sizes, longest=LENGTHS)
    actors = {
        "rollouts": ["one"],
        "teachers": ["one"] if teacher else [],
        "call": lambda _, own, __: [has_vllm] * len(own),
    }
    slots = SimpleNamespace(gpu_shares=Sides(learner, engine, teacher))
    return _engine_settings(plan, SimpleNamespace(slots=slots, console=Console(), **actors))


def fit(config, gpu, learner=0, engine=0, teacher=0):
    return fitted(config, learner, engine, teacher, cards(gpu))


def test_a_4b_model_shares_24_gb_with_headroom_and_has_more_cache_when_the_sides_take_turns(qwen3):
    caches = []
    for staleness in (0, 1):
        config = make_config(qwen3["4B"], model=LORA, train={"max_staleness": staleness})
        plan, (rollout, _) = (
            MemoryPlan.of(config, models_of(config), Sides(0.5, 0.5, None), LENGTHS),
            fit(config, 24, 0.5, 0.5),
        )
        learner, engine, cache = plan.learner, plan.engine, rollout.cache_gb * GB
        beside_cache = learner.computing if staleness else learner.waiting
        assert (plan.size.weights, engine.token) == (pytest.approx(4.02e9, rel=0.01), TOKEN)
        assert beside_cache + engine.fixed + cache == pytest.approx(0.95 * 24 * GB)
        assert learner.computing + engine.fixed < 0.95 * 24 * GB
        free_at_start = 24 * GB - learner.waiting - engine.process
        assert cache + 2 * plan.size.weights < rollout.vllm["gpu_memory_utilization"] * 24 * GB < free_at_start
        caches.append(cache / TOKEN)
    assert caches[0] > caches[1] + 2 * LENGTH > 4 * LENGTH


def test_taking_turns_still_needs_room_for_the_learners_activations(qwen3):
    with pytest.raises(InputError, match=r"the learner with an engine needs .* lower train\.micro_batch_tokens"):
        fit(make_config(qwen3["4B"], model=LORA, train={"micro_batch_tokens": 16384}), 24, 0.5, 0.5)


def test_a_shared_gpu_that_is_too_small_is_refused_unless_the_cache_is_given(qwen3):
    config = make_config(qwen3["4B"], model=LORA)
    with pytest.raises(InputError, match=r"about 2\d.* of 16\.0 GB\. To make room, give each a GPU.*rollout\.cache_gb"):
        fit(config, 16, 0.5, 0.5)
    assert fit(config.changed(rollout={"cache_gb": 1}), 16, 0.5, 0.5)[0].cache_gb == 1


@pytest.mark.parametrize("gpu", [80, H100])
def test_all_weights_of_32b_on_8_ranks_fit_only_with_the_optimiser_offloaded(qwen3, gpu):
    config = make_config(qwen3["32B"], model=ALL, train={"ranks": 8})
    with pytest.raises(InputError, match=r"the learner needs .* set train\.offload_optimizer: true") as refusal:
        fit(config, gpu, 1, 1)
    fit(config.changed(train={"offload_optimizer": True}), gpu, 1, 1)
    fit(config, int(re.search(r"resources\.gpu_memory_gb to (\d+)", str(refusal.value))[1]), 1, 1)


def test_offload_is_not_advised_where_it_would_not_do(qwen3):
    with pytest.raises(InputError, match=r"To make room, use LoRA, or raise train\.ranks\."):
        fit(make_config(qwen3["32B"], model=ALL, train={"ranks": 2}), 80, 1)


def test_an_engine_must_fit_its_own_gpus_and_then_sizes_its_own_cache(qwen3):
    config = make_config(qwen3["32B"])
    with pytest.raises(InputError, match=r"an engine needs .* raise rollout\.tensor_parallel"):
        fit(config, 48, engine=1)
    spread = config.changed(rollout={"tensor_parallel": 2})
    assert fit(spread, 48, engine=2)[0] == spread.rollout
    with pytest.raises(InputError, match=r"lower rollout\.cache_gb"):
        fit(spread.changed(rollout={"cache_gb": 20}), 48, engine=2)


def test_an_engine_that_would_not_size_its_cache_well_is_given_one(qwen3):
    assert 1 < fit(make_config(qwen3["32B"]), 76, engine=1)[0].cache_gb < 4  # vLLM's 90% would not hold the weights
    assert 10 < fit(make_config(qwen3["4B"], rollout={"engine": "torch"}), 24, engine=1)[0].cache_gb < 14


def test_a_teacher_must_fit_and_takes_its_room_from_an_engine_beside_it(qwen3):
    config = make_config(qwen3["4B"], teacher={"name": qwen3["32B"]})
    with pytest.raises(InputError, match=r"the teacher needs .* raise teacher\.tensor_parallel"):
        fit(config, 48, 1, 1, 1)
    assert fit(config, H100, 1, 1, 1)[1].cache_gb > 2
    with pytest.raises(InputError, match="the learner with an engine and the teacher needs"):
        fit(config, H100, 0.33, 0.33, 0.33)
    small = config.changed(teacher={"name": qwen3["4B"]})
    beside, apart = (fit(small, 40, 0.33, 0.33, share)[0].cache_gb for share in (0.33, 1))
    assert 8 < apart - beside < 16


def test_the_plan_covers_each_way_in_which_ray_may_fill_a_gpu(qwen3):
    config = make_config(qwen3["4B"], rollout={"actors": 3}, teacher={"name": qwen3["4B"]})
    plan = MemoryPlan.of(config, models_of(config), Sides(0.5, 0.5, 1), LENGTHS)
    assert list(map(str, plan.gpus())) == ["the learner with an engine", "2 engines", "the teacher"]
    fullest = max(plan.need(tenants, plan.cache(cards(40))) for tenants in plan.gpus())
    assert fullest == pytest.approx(USABLE * 40 * GB)


def test_each_kind_of_actor_is_planned_for_its_own_card(qwen3):
    config = make_config(qwen3["4B"], model=ALL)
    fitted(config, 1, 1, 0, Sides(H100 * GB, 24 * GB, 24 * GB))
    with pytest.raises(InputError, match=r"the learner needs .* of 24\.0 GB"):
        fitted(config, 1, 1, 0, Sides(24 * GB, H100 * GB, H100 * GB))


def test_without_sleep_mode_the_cache_is_planned_beside_the_activations(qwen3):
    settings = {"rollout": {"vllm": {"enable_sleep_mode": False}}}, {"train": {"max_staleness": 1}}
    kept, ahead = (fit(make_config(qwen3["4B"], model=LORA, **own), 24, 0.5, 0.5)[0].cache_gb for own in settings)
    assert kept == ahead


def test_only_the_actors_that_are_on_a_gpu_count(qwen3):
    config = make_config(qwen3["4B"], model=ALL)
    assert fit(config, 16, engine=1) == fit(config, 1) == (config.rollout, None)
    assert fit(make_config(qwen3["4B"], model=LORA, rollout={"cache_gb": 99}), 16, learner=1)[0].vllm == {}


def test_a_quantised_teacher_is_not_refused_for_its_size_in_bf16(qwen3, tmp_path):
    write_config("32B", tmp_path, quantization_config={"quant_method": "fp8"})
    config = make_config(qwen3["4B"], teacher={"name": str(tmp_path)})
    assert fit(config, 48, 1, 1, 1)[1] == config.teacher.rollout


def test_without_vllm_an_engine_on_its_own_gpu_is_given_a_cache_that_fits(qwen3):
    config = make_config(qwen3["4B"], model=LORA)
    assert fitted(config, 1, 1, 0, cards(24))[0].cache_gb is None
    assert 10 < fitted(config, 1, 1, 0, cards(24), has_vllm=False)[0].cache_gb < 14


def test_a_gpu_each_is_not_advised_if_the_learner_alone_is_too_large(qwen3):
    with pytest.raises(InputError, match=r"To make room, (?!.*give each).*use LoRA"):
        fit(make_config(qwen3["4B"], model=ALL), 24, 0.5, 0.5)


def test_a_model_of_unknown_size_runs_unplanned(tmp_path, capsys):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    config = make_config(tmp_path)
    assert fit(config, 1, 0.5, 0.5) == (config.rollout, None)
    assert "memory is not planned" in capsys.readouterr().out


@pytest.mark.usefixtures("ray_cluster")
def test_check_gives_a_runs_verdict_for_a_gpu_that_is_not_here(project, model_folder, tmp_path, capsys):
    folder = write_config("4B", shutil.copytree(model_folder(), tmp_path / "4b"))
    settings = [f"model.name={folder}", "rollout.max_tokens=4060"]
    verbatim.check(project, [*settings, "resources.gpu_memory_gb=24"], prompts=0)
    shown = capsys.readouterr().out
    assert "0.5 GPU each" in shown
    assert "the learner with an engine takes 22.8 GB of 24.0 GB" in shown
    with pytest.raises(InputError, match=r"the learner with an engine needs .* 95% of a GPU of 16\.0 GB"):
        verbatim.check(project, [*settings, "resources.gpu_memory_gb=16"], prompts=0)
    capsys.readouterr()
    verbatim.check(project, [*settings, "resources.gpu_memory_gb=24", "eval.max_tokens=16000"], prompts=0)
    assert re.search(r"for 4,\d{3} tokens at once.*for each 16,\d{3} tokens", capsys.readouterr().out, re.S)


def in_4_bits(folder, engine="auto"):
    return make_config(folder, model=LORA | {"quantization": "nf4"}, rollout={"engine": engine, "max_tokens": 4000})


def test_a_whole_run_of_a_32b_model_in_4_bits_fits_one_48_gb_card(qwen3):
    rollout, _ = fit(in_4_bits(qwen3["32B"]), 48, 0.5, 0.5)
    assert rollout.engine == "torch"
    assert rollout.cache_gb * GB > 12 * LENGTH * 64 * 2 * 8 * 128 * 2
    with pytest.raises(InputError, match=r"the learner with an engine needs .* set rollout\.engine: torch"):
        fit(in_4_bits(qwen3["32B"], "vllm"), 48, 0.5, 0.5)
    with pytest.raises(InputError, match=r"the learner with an engine needs about 3\d\."):
        fit(in_4_bits(qwen3["32B"]), 32, 0.5, 0.5)


def test_in_4_bits_vllm_is_kept_where_it_fits_and_a_learner_alone_keeps_its_weights_on_the_gpu(qwen3):
    config = in_4_bits(qwen3["32B"])
    assert [fit(config, gpu, 1, 1)[0].engine for gpu in (32, H100)] == ["torch", "auto"]
    with pytest.raises(InputError, match=r"the learner needs about 2\d\."):
        fit(config, 24, 1)


def test_a_rank_holds_whole_experts_so_more_ranks_than_experts_save_little(tmp_path):
    AutoConfig.for_model("mixtral", num_hidden_layers=4).save_pretrained(tmp_path)  # with 8 experts
    configs = [make_config(tmp_path, model=LORA, train={"ranks": ranks}) for ranks in (4, 8, 16)]
    plans = [MemoryPlan.of(config, models_of(config), Sides(1, None, None), LENGTHS) for config in configs]
    four, eight, sixteen = (plan.learner.tensors.state for plan in plans)
    assert four == pytest.approx(2 * plans[0].size.weights / 4, rel=0.02)
    assert (eight / four, sixteen / eight) == pytest.approx((0.5, 0.96), abs=0.01)
