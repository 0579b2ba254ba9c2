"""The policy gradient of one step's groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from common.config import Config, TrainConfig
from common.errors import RunError
from common.trajectory import Group
from learner.model.packing import PackedBatch, WeightedEpisode
from learner.model.policy import Policy
from learner.model.trainable import swapped
from learner.objectives.advantages import advantages
from learner.objectives.distillation import distillation_loss
from learner.objectives.losses import Tokens, Totals, policy_loss


@dataclass
class Findings:
    """What one rank saw."""

    loss: float = 0
    tokens: int = 0
    sums: Counter[str] = field(default_factory=Counter)
    gaps: list[np.ndarray] = field(default_factory=list)


def lags(groups: Sequence[Group], version: int, limit: int) -> np.ndarray:
    """By how many steps the weights that sampled each token were behind. It raises if any is over the limit."""
    found = [np.empty(0, np.int32)]
    for group in groups:
        rows = [row for episode in group.episodes for row in episode.rows]
        sampled = [row.policy_versions[row.loss_mask == 1] for row in rows if row.policy_versions is not None]
        if len(sampled) < len(rows):
            raise RunError(f"group {group.id} was written and not sampled, so GRPO cannot train on it")
        found.append(lag := version - np.concatenate(sampled))
        if len(wrong := lag[(lag < 0) | (lag > limit)]):
            raise RunError(
                f"group {group.id} was sampled with version {version - wrong[0]} of the weights, but the learner is at "
                f"version {version} and allows a lag of {limit}: a weight update did not reach its rollout actor"
            )
    return np.concatenate(found)


def totals_of(groups: Sequence[Group], config: Config) -> tuple[Totals, str | None]:
    """The step's size, and why it has nothing to train on, if it has not."""
    episodes = [episode for group in groups for episode in group.episodes]
    tokens = sum(episode.sampled_tokens for episode in episodes if episode.trainable)
    skipped = None
    if not tokens:
        skipped = "every completion was truncated and masked; raise rollout.max_tokens"
    elif all(episode.reward is None and not episode.chunks for episode in episodes):
        skipped = "the teacher could score no token" if config.teacher else "no completion got a reward"
    turns = config.episode.max_turns if config.has_turns else 1
    return Totals(tokens, len(episodes), turns * config.rollout.max_tokens), skipped


def examples_of(groups: Sequence[Group], train: TrainConfig) -> list[list[WeightedEpisode]]:
    """The episodes that add to the gradient. Without a KL term or a teacher, one whose advantage is 0 adds nothing."""
    scale = train.scale_rewards
    if scale == "auto":
        scale = "none" if train.loss == "dr_grpo" else "group"
    values = advantages([[episode.reward for episode in group.episodes] for group in groups], scale)
    return [
        [
            WeightedEpisode(episode, advantage)
            for episode, advantage in zip(group.episodes, group_values, strict=True)
            if episode.trainable and (advantage or train.kl_coef or episode.chunks)
        ]
        for group, group_values in zip(groups, values, strict=True)
    ]


def accumulate(
    policy: Policy,
    batches: Sequence[PackedBatch | None],
    totals: Totals,
    config: Config,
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
        columns = batch.sampler_logprobs, batch.advantages[batch.episodes], batch.episodes, batch.versions == version
        sampler, advantage, episodes, is_on_policy = (torch.as_tensor(c, device=logprobs.device) for c in columns)
        tokens = Tokens(logprobs, sampler, advantage, episodes, references.pop(0) if references else None, is_on_policy)
        share, statistics = policy_loss(tokens, totals, config.train)
        if batch.teacher:
            taught, more = distillation_loss(tokens, plain[0], batch.teacher, totals, config)
            share, statistics = share + taught, statistics | more
            del taught
        share.backward()
        found.loss += share.item()
        found.tokens += len(logprobs)
        found.gaps.append(gaps(logprobs, batch, version))
        found.sums.update({name: values.sum().item() for name, values in {"entropy": entropy, **statistics}.items()})
        del logprobs, plain, tokens, share  # what is left of their graph would lie among the next one's activations
    return found


def gaps(logprobs: torch.Tensor, batch: PackedBatch, version: int) -> np.ndarray:
    """On the tokens that these very weights sampled. On older ones a difference is learning, and no fault."""
    return (logprobs.detach().cpu().numpy() - batch.sampler_logprobs)[batch.versions == version]
