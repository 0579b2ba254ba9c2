"""The guard names the cause that was planted, and leaves the weights as they were."""

from dataclasses import replace

import pytest
import torch

from common.errors import GapError
from common.model.layouts import PackedLayout
from common.trajectory import EXPERTS, Episode
from learner.model import policy
from learner.model.trainable import swapped
from tests.learner.test_routing import recorded
from tests.tiny import TAGS, honest_group, start_stage


def sampled(trainer):
    tags = list(trainer.tokenizer.tags.values())
    return honest_group(trainer, [[1, tags[2], 2, 3], [4, 5, tags[3], 6], [7, 8, 9]], [0, 1, 2])


def weights(trainer, part=""):
    named = trainer.policy.model.named_parameters()
    return {name: own.detach().clone() for name, own in named if own.requires_grad and part in name}


def version(trainer, monkeypatch):
    before = weights(trainer)
    trainer.step([sampled(trainer)])
    with swapped(trainer.policy.model, before):
        return sampled(trainer)


def adapter(trainer, monkeypatch):
    with swapped(trainer.policy.model, {name: 0 * own for name, own in weights(trainer, "lora_A").items()}):
        return sampled(trainer)


def tag_rows(trainer, monkeypatch):
    stored = {f"tag_rows.matrices.{side}": own.clone() for side, own in trainer.policy.model.tag_rows.stored.items()}
    with swapped(trainer.policy.model, stored):
        return sampled(trainer)


def routing(trainer, monkeypatch):
    rows = [
        recorded(trainer.policy.model, ids, trainer.version, 1, trainer.tokenizer.id_count)
        for ids in ([1, 2, 3], [4, 5, 6])
    ]
    assert EXPERTS in rows[0].columns
    return replace(sampled(trainer), episodes=tuple(Episode((row,), n) for n, row in enumerate(rows)))


def packing(trainer, monkeypatch):
    group, start = sampled(trainer), PackedLayout.__init__

    def count_through(layout, segments, device):
        start(layout, segments, device)
        layout.positions = torch.arange(layout.positions.numel())[None]

    monkeypatch.setattr(PackedLayout, "__init__", count_through)
    return group


def kernels(trainer, monkeypatch):
    trainer.policy._layout = type("Fused", (policy.PackedLayout,), {})
    trainer.policy._score = replace(trainer.policy.distribution, temperature=2).score
    return sampled(trainer)


def temperature(trainer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer.policy, "distribution", replace(trainer.policy.distribution, temperature=2))
        return sampled(trainer)


@pytest.mark.parametrize(
    ("plant", "lora"),
    [
        (version, None),
        *((own, {"rank": 4}) for own in (version, adapter, tag_rows, routing, packing, kernels, temperature)),
    ],
)
def test_a_planted_cause_is_named(model_folder, monkeypatch, plant, lora):
    model, train = {"tags": TAGS, "lora": lora}, {"weight_decay": 0.1, "schedule": "linear"}
    trainer = start_stage(model_folder("moe" if plant is routing else "llama"), None, False, model=model, train=train)
    for _ in range(2):
        trainer.step([sampled(trainer)])
    group, before = plant(trainer, monkeypatch), weights(trainer)
    cause = "stays above the limit" if plant is temperature else f"The cause is the {plant.__name__.replace('_', ' ')}:"
    for judge in (lambda: trainer.probe([group], "it"), lambda: trainer.step([group])):
        with pytest.raises(GapError, match=cause):
            judge()
    torch.testing.assert_close(weights(trainer), before, atol=0, rtol=0)
