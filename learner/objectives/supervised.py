"""The likelihood of written answers, which SFT raises."""

from collections.abc import Mapping, Sequence
from itertools import chain

import torch

from common.messages import Likelihood
from common.trajectory import Group
from learner.model.packing import WeightedEpisode
from learner.model.policy import Policy


def likelihood(policy: Policy, groups: Sequence[Group], tags: Mapping[str, int], budget: int) -> Likelihood:
    """With gradients on, it also accumulates that of the mean loss per token."""
    # Packed as one group, so that a system prompt which all rows share is computed once.
    episodes = [WeightedEpisode(episode, 0) for group in groups for episode in group.episodes]
    tokens = policy.ranks.gather(sum(weighted.episode.sampled_tokens for weighted in episodes))[0]
    own = []
    for batch, (logprobs, *_) in policy.run(policy.micro_batches([episodes], budget)):
        if torch.is_grad_enabled():
            (-logprobs.sum() / tokens).backward()
        own.append(Likelihood.of(batch.targets, logprobs.detach().cpu().numpy(), tags))
    return sum(chain(*policy.ranks.gather(own)), Likelihood())
