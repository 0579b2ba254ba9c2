"""From a head's outputs to logprobs, as the sampler, the learner and a teacher must all compute them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.model.loading import Model

# The most logits that exist at once. On a CPU they should stay in the cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 3 * 2**21, "cuda": 2**26}


def chunk_tokens(device: str, vocabulary: int, head_trains: bool) -> int:
    # Each chunk casts a head that trains, and adds to its gradient: two passes over the matrix to spread out.
    return max(1, CHUNK_LOGITS[device] * (4 if head_trains and device == "cuda" else 1) // vocabulary)


@dataclass(frozen=True)
class Distribution:
    """The sampler's: its temperature, over the IDs that the tokenizer has."""

    id_count: int
    temperature: float
    top_k: int | None = None  # in distillation, how many of the likeliest tokens' logprobs are wanted
    # What architectures do between their head and their logits. The start-up comparison catches any other.
    scale: float = 1
    softcap: float | None = None

    @classmethod
    def of(cls, model: Model, id_count: int, temperature: float, top_k: int | None = None) -> "Distribution":
        config = model.config.get_text_config()
        scale, multiplier, divisor = (
            getattr(config, name, None) or 1 for name in ("logit_scale", "lm_head_multiplier", "logits_scaling")
        )
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(min(id_count, config.vocab_size), temperature, top_k, scale * multiplier / divisor, softcap)

    def normalise(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] > self.id_count:
            logits = logits[..., : self.id_count]
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def logits_at(self, outputs: Tensor, ids: Tensor) -> Tensor:
        """After temperature, for a few IDs in each row. A negative ID is padding, and gets minus infinity."""
        return (self._logits(outputs.gather(1, ids.clamp(min=0))) / self.temperature).masked_fill(ids < 0, -torch.inf)

    def score(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """The targets' logprobs and the entropies, from the head's outputs: [chunk, vocabulary].

        In distillation there is a third result, at temperature 1: the target's logprob and then the highest ones.
        """
        logits = self._logits(outputs)
        logprobs = self.normalise(logits)
        chosen = _picked(logprobs, targets)
        plain = []
        if self.top_k is not None:
            at_one = logprobs if self.temperature == 1 else logits[..., : self.id_count].log_softmax(-1)
            highest = at_one.topk(min(self.top_k, self.id_count)).values
            plain.append(torch.cat([_picked(at_one, targets)[:, None], highest], 1))
        with torch.no_grad():  # last, so that a recomputation for the backward pass stops short of it
            return chosen, -logprobs.exp().mul_(logprobs).sum(-1), *plain

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.float()
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


def _picked(logprobs: Tensor, targets: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return logprobs.gather(1, targets[:, None])[:, 0]
    # A sum joins the softmax's kernel. For a gather, all logprobs and their gradient would be written out in fp32.
    return logprobs.where(torch.arange(logprobs.shape[1], device=targets.device) == targets[:, None], 0).sum(1)
