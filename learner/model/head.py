"""From hidden states to the logprobs of sampled tokens, in chunks, so that the whole matrix of logits never exists."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.model.distribution import Distribution
from common.model.loading import Model
from common.trajectory import NO_ID, NO_LOGPROB

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


def padded_sets(counts: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A row for each token's kept set."""
    sets = np.full((len(counts), counts.max()), NO_ID, ids.dtype)
    sets[np.arange(sets.shape[1]) < counts[:, None]] = ids
    return sets


def as_sampled(distribution: Distribution, whole: Scorer, kept: Tensor | None, top: Tensor | None) -> Scorer:
    """Normalises the targets' logprobs over the `kept` IDs, and adds those of the `top` IDs as the last result.

    The other results stay over the whole vocabulary. All that is as wide as a set is done here, and not in `whole`,
    which may be compiled.
    """

    def score(outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        chosen, *others = whole(outputs, targets)
        if kept is not None:
            logprobs = distribution.logits_at(outputs, kept.long()).log_softmax(-1)
            chosen = logprobs.where(kept == targets[:, None], 0).sum(1)
        if top is not None:  # they have the target's normaliser, so they differ from it as their logits do
            logits = distribution.logits_at(outputs, torch.cat([targets[:, None], top], 1))
            others.append((chosen[:, None] + (logits[:, 1:] - logits[:, :1])).clamp(min=NO_LOGPROB))
        return chosen, *others

    return score


def score_chunk(
    model: Model, score: Scorer, hidden: Tensor, targets: Tensor, only_first: bool = True
) -> tuple[Tensor, ...]:
    """Nothing as wide as the vocabulary is kept for the backward pass. `only_first` of the results needs a gradient."""
    head = model.get_output_embeddings()
    if not hidden.requires_grad:
        return score(head(hidden), targets)
    if head.weight.requires_grad or not only_first:
        return checkpoint(lambda h: score(head(h), targets), hidden, use_reentrant=False, preserve_rng_state=False)

    # A logprob depends on its own row of `hidden` alone. So its slope can be taken now, while the logits exist, and
    # the backward pass only scales it. That saves computing the logits a second time.
    leaf = hidden.detach().requires_grad_()
    outputs = head(leaf)
    chosen, *others = score(outputs, targets)
    by_hidden, by_outputs = torch.autograd.grad(chosen.sum(), [leaf, outputs])
    linear = (hidden.float() * by_hidden).sum(-1)
    if tags := getattr(model, "tag_rows", None):
        linear = linear + (tags.outputs(hidden.detach()).float() * by_outputs[:, tags.ids]).sum(-1)
    return chosen.detach() + (linear - linear.detach()), *(other.detach() for other in others)
