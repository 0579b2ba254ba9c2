"""The likelihood of written answers, which SFT raises."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch

from common.messages import Likelihood
from common.trajectory import Group
from learner.model.packing import PackedBatch, WeightedEpisode
from learner.model.policy import Policy


def likelihood(policy: Policy, groups: Sequence[Group], tags: Mapping[str, int], budget: int) -> Likelihood:
    """With gradients on, it also accumulates that of the mean loss per token."""
    # Packed as one group, so that a system prompt which all rows share is computed once.
    episodes = [WeightedEpisode(episode, 0) for group in groups for episode in group.episodes]
    tokens = policy.ranks.gather(sum(weighted.episode.sampled_tokens for weighted in episodes))[0]

    def objective(batch: PackedBatch, outputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, Likelihood]:
        return -outputs[0].sum() / tokens, Likelihood.of(batch.targets, outputs[0].detach().cpu().numpy(), tags)

    batches = policy.micro_batches([episodes], budget)
    if torch.is_grad_enabled():
        own = policy.descend(batches, objective)
    else:
        own = [objective(*ran)[1] for ran in policy.run(batches)]
    return sum(chain(*policy.ranks.gather(own)), Likelihood())
