"""Losses against TRL's own code."""

from collections import defaultdict

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from common.config import TrainConfig
from learner.objectives.losses import policy_loss
from learner.objectives.tokens import Tokens, Totals
from tests.tiny import honest_group

LENGTHS, MAX_TOKENS = torch.tensor([6, 1, 4, 5, 3, 0]), 8  # the last row is a masked truncation
ADVANTAGES = torch.tensor([1.0, -0.5, -1.5, 0.7, 0.3, 2.0])
IN_TRL = {
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "grpo": {"loss_type": "grpo", "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "epsilon_high": 0.28, "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.28},  # there it is the cap itself
}


@pytest.mark.parametrize("kl_coef", [0, 0.3])
@pytest.mark.parametrize("loss", IN_TRL)
def test_loss_and_gradient_equal_trls(model_folder, tmp_path, loss, kl_coef):
    torch.manual_seed(0)
    mask = torch.arange(6) < LENGTHS[:, None]
    sampler = -3 * torch.rand(6, 6) - 1
    drift = torch.tensor([0.5, 0.4, -0.6, -0.4, 0, 0])[:, None]  # takes whole sequences out of the clip range
    logprobs = (sampler + drift + 0.3 * torch.randn(6, 6)).requires_grad_()
    reference = sampler + 0.2 * torch.randn(6, 6)

    settings = {"epsilon": 0.2, "beta": kl_coef, "max_completion_length": MAX_TOKENS, **IN_TRL[loss]}
    trl = GRPOTrainer(
        str(model_folder()),
        lambda completions, **kwargs: [0.0] * len(completions),
        GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **settings),
        Dataset.from_dict({"prompt": ["a"] * 8}),
    )
    trl.model.train()
    trl.current_gradient_accumulation_steps = 1
    trl._metrics["train"] = defaultdict(list)
    trl._get_per_token_logps_and_entropies = lambda *args, **kwargs: (logprobs, torch.zeros(6, 6), None)
    ids = torch.ones(6, 6, dtype=torch.long)
    batch = {
        **{"prompt_ids": ids, "prompt_mask": ids, "completion_ids": ids, "completion_mask": mask.long()},
        **{"old_per_token_logps": sampler, "ref_per_token_logps": reference},
        **{"advantages": ADVANTAGES, "num_items_in_batch": mask.sum()},
    }
    expected = trl._compute_loss(trl.model, batch)

    episodes = mask.nonzero()[:, 0]
    config = TrainConfig(steps=1, lr=1, loss=loss, clip_low=0.2, clip_high=0.28, kl_coef=kl_coef)
    columns = logprobs[mask], sampler[mask], ADVANTAGES[episodes], episodes, reference[mask] if kl_coef else None
    found = policy_loss(tokens := Tokens(config, Totals(int(mask.sum()), 6, MAX_TOKENS), *columns))

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, logprobs), torch.autograd.grad(expected, logprobs))
    assert all(tokens.logged.values()), "the batch must be clipped on both sides"
    if loss != "gspo":  # TRL counts clipped sequences there, and we count their tokens
        for name, total in tokens.logged.items():
            assert (total / mask.sum()).item() == pytest.approx(trl._metrics["train"][name][0], rel=1e-5)


@pytest.mark.parametrize("loss", ["gspo", "dapo"])
def test_a_narrow_clip_acts_on_lag_and_never_on_rounding(make_trainer, loss):
    def step(clip, lag):
        train = {"loss": loss, "clip_low": clip, "max_staleness": 1}
        trainer = make_trainer(train=train, guard={"max_logprob_gap": 0.1})
        group = honest_group(trainer, [[1, 2, 3], [4, 5]], [1, 0])
        for episode, noise in zip(group.episodes, (-0.02, 0.02), strict=True):  # each towards its clip
            episode.sequences[0].columns["logprobs"][4:] += noise
        trainer.version += lag
        return trainer.step([group]).metrics

    narrow, wide, lagged = step(3e-4, lag=0), step(0.2, lag=1), step(3e-4, lag=1)
    assert narrow["clip_ratio/region_mean"] == 0
    assert narrow["grad_norm"] == pytest.approx(wide["grad_norm"], rel=1e-5)  # the ratio still weights each token
    assert (lagged["clip_ratio/region_mean"], lagged["grad_norm"]) == (1, 0)
