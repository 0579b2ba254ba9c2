"""The policy gradient of one step's groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from common.trajectory import Group
from learner import guard
from learner.model.packing import PackedBatch
from learner.model.policy import Policy
from learner.model.trainable import swapped
from learner.objectives.distillation import distillation_loss
from learner.objectives.losses import Tokens, Totals, policy_loss
from learner.settings import LearnerSettings


@dataclass
class Findings:
    """What one micro-batch showed."""

    loss: float
    tokens: int
    sums: dict[str, float]
    gaps: np.ndarray


def totals_of(groups: Sequence[Group], settings: LearnerSettings) -> tuple[Totals, str | None]:
    """The step's size, and why it has nothing to train on, if it has not."""
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.sampled_tokens for episode in episodes if episode.trainable)
    skipped = None
    if not tokens:
        skipped = "every completion was truncated and masked; raise rollout.max_tokens"
    elif all(episode.reward is None and not episode.has_teacher_scores for episode in episodes):
        skipped = "the teacher could score no token" if settings.distill else "no completion got a reward"
    return Totals(tokens, len(episodes), settings.max_sampled), skipped


def accumulate(
    policy: Policy,
    batches: Sequence[PackedBatch | None],
    totals: Totals,
    settings: LearnerSettings,
    version: int,
    reference: dict[str, torch.Tensor],
) -> list[Findings]:
    """Adds the batches' gradient to the policy's. `reference` is what trains, as the KL term's policy has it."""
    references: dict[int, torch.Tensor] = {}
    if reference and batches:
        with swapped(policy.model, reference), torch.no_grad():
            references = {id(batch): logprobs for batch, (logprobs, *_) in policy.run(batches)}

    def objective(batch: PackedBatch, outputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, Findings]:
        logprobs, entropy, *plain = outputs
        on_device = partial(torch.as_tensor, device=logprobs.device)
        columns = {name: on_device(values) for name, values in batch.columns.items()}
        tokens = Tokens(
            logprobs,
            sampler_logprobs=columns["logprobs"],
            advantages=on_device(batch.advantages[batch.episodes]),
            episodes=on_device(batch.episodes),
            reference_logprobs=references.get(id(batch)),
            is_on_policy=columns["policy_versions"] == version,
        )
        share, statistics = policy_loss(tokens, totals, settings.train)
        if settings.distill:
            taught, more = distillation_loss(tokens, plain[0], columns, totals, settings.distill, settings.train)
            share, statistics = share + taught, statistics | more
        sums = {name: values.sum().item() for name, values in {"entropy": entropy, **statistics}.items()}
        return share, Findings(share.item(), len(logprobs), sums, guard.gaps(logprobs, batch.columns, version))

    return policy.descend(batches, objective)
