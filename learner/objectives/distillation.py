"""The distillation losses. Like the policy's, each gives a micro-batch's share of the step's loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from common.config import DistillConfig
from common.errors import RunError
from common.trajectory import TEACHER_COLUMNS
from learner.objectives.losses import dapo, masked
from learner.objectives.tokens import Tokens


@dataclass(frozen=True)
class Chunks:
    """The c chunks of a micro-batch's n sampled tokens."""

    members: Tensor  # [m], the tokens that are in one
    owners: Tensor  # [m], which one
    lasts: Tensor  # [c], each one's last token
    teacher_logprobs: Tensor  # [c]
    teacher_top_k: Tensor  # [c * (k + 1)]

    @classmethod
    def of(cls, columns: Mapping[str, Tensor]) -> "Chunks":
        places, logprobs, top = (columns[name] for name in TEACHER_COLUMNS)
        members = places.nonzero()[:, 0]
        lasts = ((places > 0) & (places.roll(-1) <= 1)).nonzero()[:, 0]
        return cls(members, (places == 1).cumsum(0)[members] - 1, lasts, logprobs[places == 1], top)

    def sums(self, values: Tensor) -> Tensor:
        """Of a value for each token."""
        return values.new_zeros(len(self.lasts)).index_add(0, self.owners, values[self.members])


def distillation_loss(tokens: Tokens, plain: Tensor, columns: Mapping[str, Tensor], config: DistillConfig) -> Tensor:
    """`plain` is [n, 1 + k] at temperature 1: each token's logprob, then the highest ones where it was sampled."""
    chunks = Chunks.of(columns)
    advantages = chunks.teacher_logprobs - chunks.sums(plain[:, 0].detach())
    if config.loss == "uld":
        episodes = tokens.episodes[chunks.lasts]
        loss = (sorted_distance(plain, chunks, config.top_k) / episodes.bincount()[episodes]).sum()
        loss = loss / tokens.totals.episodes
    else:
        own = torch.zeros_like(tokens.advantages).index_put((chunks.members,), advantages[chunks.owners])
        taught = replace(tokens, advantages=own, logged={})
        loss = masked(taught, dapo(taught)).sum() / tokens.totals.tokens
    tokens.logged.update({"distill/advantage": advantages.sum(), "distill/abs_advantage": advantages.abs().sum()})
    return config.weight * loss


def sorted_distance(plain: Tensor, chunks: Chunks, k: int) -> Tensor:
    """ULD: the L1 distance between the two sides' sorted probabilities, for each chunk.

    A chunk's distribution is the one at its last token, times the probability of its earlier tokens. All that lies
    beyond the first k counts as one entry, which makes this a lower bound that is exact for the whole vocabulary.
    """
    if len(chunks.teacher_top_k) != len(chunks.lasts) * (k + 1):
        raise RunError(f"a batch was refused: it does not have the teacher's top {k} for each chunk")
    last = plain[chunks.lasts]
    top = torch.nn.functional.pad(last[:, 1:].exp(), (0, k + 1 - plain.shape[1]))  # k may exceed the vocabulary
    earlier = (chunks.sums(plain[:, 0]) - last[:, 0]).exp()
    ours = torch.cat([top, 1 - top.sum(1, keepdim=True)], 1) * earlier[:, None]
    return (ours - chunks.teacher_top_k.view(-1, k + 1)).abs().sum(1)
