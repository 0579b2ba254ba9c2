"""One GRPOConfig, with the same sampled IDs and rewards: TRL's own code beside our learner on the translation."""

from itertools import product

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

from actors.rewards.worker import Score
from actors.rollout.groups import total_reward
from common.groups import GroupId
from common.trajectory import Episode, Group
from tests.tiny import freeze, make_row, make_tokenizer, new_trainer, own_logprobs

TOKENIZER = make_tokenizer()
PROMPTS, SIZE, LIMIT = ["hello", "abc abc", "a longer prompt"], 4, 8
LENGTHS = [3, 8, 1, 5, 6, 2, 8, 4, 7, 3, 5, 2]  # those at the limit are truncated
COMPLETIONS = [
    [
        *np.random.default_rng(row).integers(256, size=length - 1).tolist(),
        9 if length == LIMIT else TOKENIZER.eos_token_id,
    ]
    for row, length in enumerate(LENGTHS)
]
# The first group has an unscored row, the second is flat in one reward, and the third in both.
SCORES = {
    "first": [1, 0, None, 0.25, 1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5],
    "second": [None, 3, None, -2, 0, 4, 1, 9, None, None, None, None],
}
LOSSES = {
    "dapo": {"epsilon_high": 0.28, "mask_truncated_completions": True},
    "grpo": {"loss_type": "grpo", "mask_truncated_completions": True},
    "bnpo": {"loss_type": "bnpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon": 0.1},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
}
ADVANTAGES = {
    "group": {},
    "batch": {"scale_rewards": "batch"},
    "none": {"scale_rewards": "none"},
    "gdpo": {"multi_objective_aggregation": "normalize_then_sum"},
    "rloo": {"scale_rewards": "none"},
}


def first(**kwargs):
    return SCORES["first"]


def second(**kwargs):
    return SCORES["second"]


COMMON = {
    "reward_funcs": [first, second],
    "reward_weights": [2.0, 0.5],
    "train_dataset": Dataset.from_dict({"prompt": PROMPTS}),
    "shuffle_dataset": False,
    "per_device_train_batch_size": len(LENGTHS),
    "num_generations": SIZE,
    "max_completion_length": LIMIT,
    "temperature": 0.7,
}


def scripted(trainer):
    """Only TRL's sampling is replaced."""
    trainer._generate_single_turn = lambda *arguments: ([list(ids) for ids in COMPLETIONS], None, None)
    trainer.model.train()
    return trainer


def trls_batch(trainer):
    return trainer._generate_and_score_completions([{"prompt": prompt} for prompt in PROMPTS for _ in range(SIZE)])


def rloo_advantages(model, folder):
    names = "reward_weights", "per_device_train_batch_size", "num_generations", "max_completion_length"
    args = trl.RLOOConfig(str(folder), use_cpu=True, bf16=False, beta=0, **{name: COMMON[name] for name in names})
    trainer = trl.RLOOTrainer(str(model), [first, second], args, COMMON["train_dataset"])
    trainer._generate_single_turn = lambda *arguments: [list(ids) for ids in COMPLETIONS]
    trainer.model.train()
    return trls_batch(trainer)["advantages"]


def our_groups(learner, config, old=None):
    """`old` has the logprobs of an earlier policy that sampled. Without it, the learner's present weights did."""
    episodes = []
    for index, ids in enumerate(COMPLETIONS):
        prompt, scores = TOKENIZER.encode(PROMPTS[index // SIZE]), {name: SCORES[name][index] for name in SCORES}
        with torch.no_grad():
            own = own_logprobs(learner.policy.model, make_row(prompt, ids), len(TOKENIZER), config.rollout.temperature)
        logprobs, lag = (own, 0) if old is None else (old[index, : len(ids)], 1)
        row = make_row(prompt, ids, logprobs.numpy(), learner.version - lag)
        reward = total_reward(config.reward_weights, {name: Score(value) for name, value in scores.items()})
        is_masked = config.train.mask_truncated and len(ids) == LIMIT
        episodes.append(Episode((row,), reward, not is_masked, reward_values=scores))
    parts = [tuple(episodes[start : start + SIZE]) for start in range(0, len(episodes), SIZE)]
    return [Group(GroupId(learner.version + 1, slot), slot, part) for slot, part in enumerate(parts)]


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def cases():
    """The default suite has each loss, and each advantage with and without the KL term."""
    for (i, loss), (j, advantage), beta in product(enumerate(LOSSES), enumerate(ADVANTAGES), (0, 0.3)):
        is_quick = j == (i + bool(beta)) % len(ADVANTAGES)
        yield pytest.param(loss, advantage, beta, marks=() if is_quick else pytest.mark.cluster)


@pytest.mark.parametrize(("loss", "advantage", "beta"), list(cases()))
def test_loss_and_gradient_equal_trls(make, config_of, model_folder, tmp_path, loss, advantage, beta):
    settings = COMMON | LOSSES[loss] | ADVANTAGES[advantage] | {"beta": beta}
    overrides = ["train.max_staleness=1", *(["train.advantage=rloo"] if advantage == "rloo" else [])]
    config = config_of(make(**settings, overrides=overrides))
    learner, theirs = (
        new_trainer(config, freeze(config.model), "cpu", 64),
        scripted(make(**settings, trainer=trl.GRPOTrainer)),
    )
    ours, found = trained(learner.policy.model), {}
    for name, weight in trained(theirs.model).items():  # away from the reference
        weight.data += 0.01 * torch.randn_like(weight)
        ours[name].data.copy_(weight)

    def keep_gradient(step):
        found.update({name: weight.grad.clone() for name, weight in ours.items()})
        learner.policy.zero_grad(set_to_none=False)
        return {}

    learner.optimizer.step, theirs.current_gradient_accumulation_steps = keep_gradient, 1
    batch = trls_batch(theirs)
    if advantage == "rloo":
        batch["advantages"] = rloo_advantages(model_folder(spare=0), tmp_path)
    ids, mask = (torch.cat([batch[f"prompt_{part}"], batch[f"completion_{part}"]], 1) for part in ("ids", "mask"))
    now = theirs._get_per_token_logps_and_entropies(theirs.model, ids, mask, LIMIT)[0].detach()
    drift = torch.tensor([0.0, 0.5, 0, 0.4, 0.5, -0.4, 0.4, -0.5, 0, 0, 0, 0])[:, None]  # of whole sequences

    for old in (None, now + drift + 0.3 * torch.randn_like(now)):
        expected = theirs.compute_loss(theirs.model, batch | {"old_per_token_logps": old})
        gradient = dict(zip(ours, torch.autograd.grad(expected, list(trained(theirs.model).values())), strict=True))
        result = learner.step(our_groups(learner, config, old))

        assert result.loss == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(found, gradient, rtol=0, atol=1e-5)
        assert max(part.abs().max() for part in gradient.values()) > 0.01
        clipped = result.metrics["cispo_clip_ratio" if loss == "cispo" else "clip_ratio/region_mean"]
        assert (clipped > 0) == (old is not None)


def test_some_steps_end_at_trls_adapter(make, config_of):
    """From the seed to the last update: the adapter's start, accumulation, clipping, the schedule and the decay."""
    settings = COMMON | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "max_steps": 3}
    settings |= {"learning_rate": 1e-2, "weight_decay": 0.5, "max_grad_norm": 0.1, "beta": 0.1, "save_strategy": "no"}
    lora = {"task_type": "CAUSAL_LM", "r": 4, "use_rslora": True, "layers_to_transform": [1]}
    config = config_of(make(**settings, peft_config=LoraConfig(**lora)))
    learner = new_trainer(config, freeze(config.model), "cpu", 64)
    for _ in range(config.train.steps):
        learner.step(our_groups(learner, config))

    theirs = scripted(make(**settings, peft_config=LoraConfig(**lora), trainer=trl.GRPOTrainer))
    theirs.train()
    torch.testing.assert_close(trained(learner.policy.model), trained(theirs.model), rtol=0, atol=1e-4)
    assert all(weight.abs().max() > 0.01 for weight in trained(theirs.model).values())
