"""The learner takes the experts that were recorded."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import verbatim
from common.errors import InputError
from common.groups import GroupId
from common.model.routing import Recording, routed_by, routers
from common.trajectory import EXPERTS, Episode, Group, from_table, to_table
from learner.model.packing import WeightedEpisode, pack
from tests.conftest import make_project
from tests.tiny import gradient, make_row, own_logprobs, start_stage

PROMPT = 5, 6, 7, 8


def recorded(model, completion, versions=0, shift=0, id_count=270):
    """With the model's own experts, or with others."""
    row = make_row(PROMPT, completion)
    row.columns["policy_versions"][len(PROMPT) :] = versions
    with torch.no_grad(), routed_by(recording := Recording()):
        row.columns["logprobs"][len(PROMPT) :] = own_logprobs(model, row, id_count)
    experts = recording.at(np.flatnonzero(row.loss_mask) - 1)
    return replace(
        row, columns=row.columns | {EXPERTS: (experts + shift) % next(iter(routers(model).values())).num_experts}
    )


def weighted(rows):
    return [[WeightedEpisode(Episode((row,)), 1) for row in rows]]


@pytest.fixture(scope="module", params=["moe", "gpt_oss", "granite_moe", "deepseek"])
def trainer(request, model_folder):
    return start_stage(model_folder(request.param), supervised=False, model={"lora": None})


def test_its_own_experts_change_nothing_and_others_are_obeyed_with_gradients_for_the_routers(trainer):
    policy, completions = trainer.policy, [[1, 2, 3, 4], [1, 2, 9], [4, 4]]

    def run(rows):
        [batch] = pack(weighted(rows), 100)
        (logprobs := policy(batch)[0]).sum().backward()
        reaches = all(router.weight.grad.any() or router.top_k == 1 for router in routers(policy.model).values())
        assert reaches
        return logprobs.detach(), gradient(policy.model), policy.rerouted.get(batch)

    free = run([make_row(PROMPT, ids) for ids in completions])
    own = run([recorded(policy.model, ids) for ids in completions])
    torch.testing.assert_close(own[:2], free[:2], atol=1e-4, rtol=1e-4)
    assert not own[2].any()

    rows = [recorded(policy.model, ids, shift=1) for ids in completions]
    forced = run(rows)
    assert (forced[0] - free[0]).abs().max() > 1e-3
    assert forced[2].all()
    apart = [run([row]) for row in rows]
    expected = torch.cat([own[0] for own in apart]), sum(own[1] for own in apart)
    torch.testing.assert_close(forced[:2], expected, atol=1e-4, rtol=1e-4)


def test_a_step_reports_the_share_that_was_rerouted(model_folder):
    trainer = start_stage(model_folder("moe"), supervised=False, guard={"max_logprob_gap": 10})
    rows = [recorded(trainer.policy.model, [n, 2, 3], shift=n) for n in (0, 1)]
    group = Group(GroupId(1, 0), 0, tuple(Episode((row,), n) for n, row in enumerate(rows)))
    group = from_table(to_table(group, trainer.tokenizer.fingerprint), trainer.tokenizer)
    assert trainer.step([group]).figures["sampling/rerouted_share"] == pytest.approx(
        2 / 5
    )  # they share the first place


def test_old_experts_are_not_replayed_where_newer_weights_have_routed_again(model_folder):
    model = start_stage(model_folder("moe"), supervised=False).policy.model
    rows = [recorded(model, [1, 2, 3, 4], versions=0), recorded(model, [1, 9, 9, 9], versions=[0, 0, 1, 1])]
    [batch] = pack(weighted(rows), 100)
    assert sorted(batch.replayed) == [2, 3, 6, 7]


@pytest.mark.cluster
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_replays_while_it_samples_ahead_and_trains_its_experts(model_folder, tmp_path, ranks):
    settings = ["model.lora.experts=true", "train.max_staleness=1", "guard.probe_every=1", f"train.ranks={ranks}"]
    settings += ["resources={learner: {cpus: 0.5}, rollout: {cpus: 0.5}}"]
    result = verbatim.train(make_project(tmp_path, model_folder("moe")), settings)
    shares = [step["sampling/rerouted_share"] for step in result.metrics]
    assert shares[0] == 0 < shares[1]  # these two are sampled together, so older weights sampled all of the second
    assert max(step["sampling/probe_logp_difference/max"] for step in result.metrics) < 1e-4
    assert verbatim.inspect(result.dir, limit=1)[0].step == 4


@pytest.mark.parametrize("others", [[], ["0.mlp.experts.gate_up_proj"]], ids=["all-layers", "one-layer"])
def test_an_adapter_on_one_of_the_experts_matrices_is_refused_by_layer_and_merges(model_folder, tmp_path, others):
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj", *others])
    config.init_lora_weights = False
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder("moe")), config)
    adapted.save_pretrained(adapter := tmp_path / "adapter")
    cause = rf"only one of gate_up_proj and down_proj in model\.layers\.{len(others)}\.mlp\.experts"
    with pytest.raises(InputError, match=f"{cause}.*verbatim merge"):
        start_stage(adapter, model={"lora": {}})
    merged = AutoModelForCausalLM.from_pretrained(verbatim.merge(adapter, tmp_path / "merged").dir)
    found, expected = (own_logprobs(model, make_row([5, 9], [6, 7]), 270) for model in (merged, adapted))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
