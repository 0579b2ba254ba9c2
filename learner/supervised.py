"""The likelihood of written answers, which SFT raises."""

from collections.abc import Mapping, Sequence

import torch

from common.messages import Likelihood
from common.trajectory import Group
from learner.packing import Example
from learner.policy import Policy


def likelihood(policy: Policy, groups: Sequence[Group], tags: Mapping[str, int], budget: int) -> Likelihood:
    """With gradients on, it also accumulates that of the mean loss per token."""
    # Packed as one group, so that a system prompt which all rows share is computed once.
    examples = [Example(episode, 0) for group in groups for episode in group.episodes]
    tokens = sum(example.episode.sampled_tokens for example in examples)
    total = Likelihood()
    for batch in policy.micro_batches([examples], budget):
        logprobs, _ = policy(batch)
        if torch.is_grad_enabled():
            (-logprobs.sum() / tokens).backward()
        total.add(Likelihood.of(batch.targets, logprobs.detach().cpu().numpy(), tags))
    return total
