"""A step whose groups train as they arrive, and the count of a step's work."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from common.model import loading
from common.trajectory import Episode, Group
from learner.model.arithmetic import Arithmetic, peak_flops
from learner.model.packing import WeightedEpisode, pack
from tests.learner.test_policy import load
from tests.tiny import LOSSES, gradient, honest_group, make_config, make_row


def groups_for(trainer):
    answers = [[[1], [2, 3, 4], [9, 9]], [[5] * 9, [6], [7]], [[1, 2], [1, 3], [4]], [[8], [9], [7, 7]]]
    rewards = [[0, 1, 0.5], [1, 1, 1], [3, None, 0], [0, 1, 2]]
    return [
        honest_group(trainer, *own, slot, trainable=[1, 1, slot != 3])
        for slot, own in enumerate(zip(answers, rewards, strict=True))
    ]


@pytest.mark.parametrize("kl_coef", [0, 0.1])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gradient_and_the_figures_are_those_of_the_whole_step(make_trainer, loss, kl_coef):
    sections = {"train": {"loss": loss, "kl_coef": kl_coef, "groups_per_step": 4}, "rollout": {"group_size": 3}}
    found = []
    for arrivals in ([], [[1], [3, 0]]):
        trainer = make_trainer(**sections)
        trainer.step(groups_for(trainer))  # so that the reference differs
        groups, step = groups_for(trainer), trainer.optimizer.step
        trainer.optimizer.step = lambda number, t=trainer, step=step: (
            found.append(gradient(t.policy.model)) or step(number)
        )
        for slots in arrivals:
            trainer.accumulate([groups[slot] for slot in slots])
        metrics = trainer.step(groups).metrics
        found.append({k: v for k, v in metrics.items() if not k.startswith(("time/", "computed", "sampling/"))})
    torch.testing.assert_close(found[2], found[0], atol=1e-6, rtol=1e-4)
    assert found[3] == pytest.approx(found[1], abs=1e-6, rel=1e-4)
    assert found[0].norm() > 1e-2


def test_a_step_that_turns_out_to_be_skipped_leaves_no_gradient(make_trainer):
    trainer = make_trainer(train={"kl_coef": 0.1, "groups_per_step": 4}, rollout={"group_size": 3})
    trainer.step(groups_for(trainer))
    groups = [Group(g.id, 0, tuple(Episode(e.sequences) for e in g.episodes)) for g in groups_for(trainer)]
    trainer.accumulate(groups[:2])
    assert gradient(trainer.policy.model).any()
    assert trainer.step(groups).skipped == "no completion got a reward"
    assert not gradient(trainer.policy.model).any()


@pytest.mark.parametrize(
    "sections",
    [{"train": {"scale_rewards": "batch"}}, {"train": {"loss": "grpo"}, "teacher": {"name": "other"}}],
)
def test_what_cannot_be_divided_at_the_end_is_not_streamed(sections):
    assert make_config("unused", **sections).why_unstreamed
    with pytest.raises(ValueError, match=r"train\.streaming cannot be true"):
        make_config("unused", **sections | {"train": sections["train"] | {"streaming": True}})


def test_computed_tokens_are_the_distinct_prefixes_of_one_step(make_trainer):
    trainer = make_trainer()
    for _ in range(2):
        group = honest_group(trainer, [[1, 2, 3], [1, 2, 4, 5], [6]], [0, 1, 3], prompt=(5, 6, 7, 8))
        trainer.probe([group], "it")
        assert trainer.step([group]).metrics["computed_tokens"] == 4 + 3


@pytest.mark.parametrize("architecture", ["llama", "moe"])
def test_the_arithmetic_is_what_torch_counts(model_folder, monkeypatch, architecture):
    monkeypatch.setattr(loading, "use_onednn", lambda model: None)
    model, row = load(model_folder(architecture)), make_row([1], range(12))
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(row.token_ids[None, :-1])).logits.sum().backward()
    [batch] = pack([[WeightedEpisode(Episode((row,)), 1)]], 100)
    assert Arithmetic(model).of(batch).flops == pytest.approx(counter.get_total_flops(), rel=0.03)
    assert [peak_flops(card) for card in ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "?")] == [989e12, 756e12, None]
