"""From hidden states to the logprobs of sampled tokens, in chunks, so that the whole matrix of logits never exists."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.model.loading import Model

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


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
