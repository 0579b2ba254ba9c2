"""The policy gradient of one step's groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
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
    """What one rank saw."""

    loss: float = 0
    tokens: int = 0
    sums: Counter[str] = field(default_factory=Counter)
    gaps: list[np.ndarray] = field(default_factory=list)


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
) -> Findings:
    """Adds the batches' gradient to the policy's. `reference` is what trains, as the KL term's policy has it."""
    references: list[torch.Tensor] = []
    if reference and batches:
        with swapped(policy.model, reference), torch.no_grad():
            references = [logprobs for _, (logprobs, *_) in policy.run(batches)]
    found = Findings()
    for batch, (logprobs, entropy, *plain) in policy.run(batches):
        on_device = partial(torch.as_tensor, device=logprobs.device)
        columns = {name: on_device(values) for name, values in batch.columns.items()}
        tokens = Tokens(
            logprobs,
            sampler_logprobs=columns["logprobs"],
            advantages=on_device(batch.advantages[batch.episodes]),
            episodes=on_device(batch.episodes),
            reference_logprobs=references.pop(0) if references else None,
            is_on_policy=columns["policy_versions"] == version,
        )
        share, statistics = policy_loss(tokens, totals, settings.train)
        if settings.distill:
            taught, more = distillation_loss(tokens, plain[0], columns, totals, settings.distill, settings.train)
            share, statistics = share + taught, statistics | more
            del taught
        share.backward()
        found.loss += share.item()
        found.tokens += len(logprobs)
        found.gaps.append(guard.gaps(logprobs, batch.columns, version))
        found.sums.update({name: values.sum().item() for name, values in {"entropy": entropy, **statistics}.items()})
        del logprobs, plain, tokens, share  # what is left of their graph would lie among the next one's activations
    return found
