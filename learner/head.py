"""From hidden states to the logprobs of sampled tokens, in chunks, so that the whole matrix of logits never exists."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.models import Model

# The most logits that exist at once. On a CPU they should stay in the cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 3 * 2**21, "cuda": 2**26}

Scorer = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def chunk_tokens(device: str, vocabulary: int, head_trains: bool) -> int:
    # Each chunk casts a head that trains, and adds to its gradient: two passes over the matrix to spread out.
    return max(1, CHUNK_LOGITS[device] * (4 if head_trains and device == "cuda" else 1) // vocabulary)


@dataclass(frozen=True)
class Distribution:
    """The sampler's: its temperature, over the IDs that the tokenizer has."""

    id_count: int
    temperature: float
    # What architectures do between their head and their logits. The start-up comparison catches any other.
    scale: float = 1
    softcap: float | None = None

    @classmethod
    def of(cls, model: Model, id_count: int, temperature: float) -> "Distribution":
        config = model.config.get_text_config()
        scale, multiplier, divisor = (
            getattr(config, name, None) or 1 for name in ("logit_scale", "lm_head_multiplier", "logits_scaling")
        )
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(min(id_count, config.vocab_size), temperature, scale * multiplier / divisor, softcap)

    def normalise(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] > self.id_count:
            logits = logits[..., : self.id_count]
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def score(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The targets' logprobs and the entropies, from the head's outputs: [chunk, vocabulary]."""
        logits = outputs.float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            logits = torch.tanh(logits / self.softcap) * self.softcap
        logprobs = self.normalise(logits)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        with torch.no_grad():  # last, so that a recomputation for the backward pass stops short of it
            return chosen, -logprobs.exp().mul_(logprobs).sum(-1)


def score_chunk(model: Model, score: Scorer, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Nothing as wide as the vocabulary is kept for the backward pass."""
    head = model.get_output_embeddings()
    if not hidden.requires_grad:
        return score(head(hidden), targets)
    if head.weight.requires_grad:
        return checkpoint(lambda h: score(head(h), targets), hidden, use_reentrant=False, preserve_rng_state=False)

    # A logprob depends on its own row of `hidden` alone. So its slope can be taken now, while the logits exist, and
    # the backward pass only scales it. That saves computing the logits a second time.
    leaf = hidden.detach().requires_grad_()
    outputs = head(leaf)
    chosen, entropy = score(outputs, targets)
    by_hidden, by_outputs = torch.autograd.grad(chosen.sum(), [leaf, outputs])
    linear = (hidden.float() * by_hidden).sum(-1)
    if tags := getattr(model, "tag_rows", None):
        linear = linear + (tags.outputs(hidden.detach()).float() * by_outputs[:, tags.ids]).sum(-1)
    return chosen.detach() + (linear - linear.detach()), entropy
