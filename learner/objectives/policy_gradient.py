"""The policy gradient of one step's groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from common.trajectory import Group
from learner import guard
from learner.model.packing import PackedBatch, WeightedEpisode
from learner.model.policy import Policy
from learner.model.trainable import swapped
from learner.objectives.distillation import distillation_loss
from learner.objectives.losses import Loss, policy_loss
from learner.objectives.tokens import Tokens, Totals
from learner.settings import LearnerSettings


@dataclass
class Findings:
    """What one micro-batch showed."""

    loss: float
    tokens: int
    sums: dict[str, float]
    gaps: np.ndarray


def means_of(parts: Sequence[Findings]) -> dict[str, float | None]:
    tokens, names = sum(part.tokens for part in parts), dict.fromkeys(name for part in parts for name in part.sums)
    means = {name: sum(part.sums.get(name, 0) for part in parts) / tokens for name in names}
    return {name: mean if np.isfinite(mean) else None for name, mean in means.items()}


def totals_of(groups: Sequence[Group], settings: LearnerSettings) -> tuple[Totals, str | None]:
    """The step's size, and why it has nothing to train on, if it has not."""
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.sampled_tokens for episode in episodes if episode.trainable)
    skipped = None
    if not tokens and any(episode.reward is None and episode.finish_reason != "length" for episode in episodes):
        skipped = "the agent failed in every episode that was not masked"
    elif not tokens:
        skipped = "every completion was truncated and masked; raise rollout.max_tokens"
    elif all(episode.reward is None and not episode.has_teacher_scores for episode in episodes):
        skipped = "the teacher could score no token" if settings.distill else "no completion got a reward"
    return Totals(tokens, len(episodes), settings.max_sampled), skipped


def adds_to_gradient(weighted: WeightedEpisode, settings: LearnerSettings) -> bool:
    """In a built-in loss with no KL term or teacher, an episode whose advantage is 0 adds nothing."""
    has_more = settings.train.kl_coef or "loss" in settings.code or weighted.episode.has_teacher_scores
    return weighted.episode.trainable and bool(has_more or np.any(weighted.advantage))


def accumulate(
    policy: Policy,
    batches: Sequence[PackedBatch | None],
    totals: Totals,
    settings: LearnerSettings,
    version: int,
    reference: dict[str, torch.Tensor],
    own_loss: Loss | None = None,
) -> list[Findings]:
    """Adds the batches' gradient to the policy's. `reference` is what trains, as the KL term's policy has it."""
    references: dict[int, torch.Tensor] = {}
    if reference and batches:
        with swapped(policy.model, reference), torch.no_grad():
            references = {id(batch): logprobs for batch, (logprobs, *_) in policy.run(batches)}

    def objective(batch: PackedBatch, outputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, Findings]:
        logprobs, entropy, *more = outputs
        on_device = partial(torch.as_tensor, device=logprobs.device)
        columns = {name: on_device(values) for name, values in batch.columns.items()}
        tokens = Tokens(
            settings.train,
            totals,
            logprobs,
            sampler_logprobs=columns["logprobs"],
            advantages=on_device(batch.advantages),
            episodes=on_device(batch.episodes),
            reference_logprobs=references.get(id(batch)),
            is_on_policy=columns["policy_versions"] == version,
            ids=on_device(batch.targets),
            entropy=entropy,
            top_logprobs=more[-1] if "top_logprobs" in columns else None,
            sampler_top_logprobs=columns.get("top_logprobs"),
        )
        tokens.log("entropy", entropy)
        if batch in policy.rerouted:
            tokens.log("sampling/rerouted_share", policy.rerouted[batch].float().mean())
        share = policy_loss(tokens, own_loss)
        if settings.distill:
            share = share + distillation_loss(tokens, more[0], columns, settings.distill)
        sums = {name: total.item() for name, total in tokens.logged.items()}
        return share, Findings(share.item(), len(logprobs), sums, guard.gaps(logprobs, batch.columns, version))

    return policy.descend(batches, objective)
