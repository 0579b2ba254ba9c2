"""Draws the torch engine's next tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from actors.engines import Request


def draw(logits: Tensor, requests: Sequence[Request], points: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Each row's token and its logprob. `points` are uniform in [0, 1)."""
    temperatures = logits.new_tensor([request.temperature for request in requests])[:, None]
    logprobs = (logits / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
    if any(request.top_k or request.top_p < 1 for request in requests):
        logprobs = _truncated(logprobs, requests)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # fp32 would round rare tokens away
    shares = cumulative.new_tensor(points)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, shares, right=True).clamp(max=logits.shape[1] - 1)
    if not temperatures.all():
        tokens = tokens.where(temperatures > 0, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _truncated(logprobs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Top-k, and then top-p of what is left, as in vLLM."""
    ranked, order = logprobs.sort(descending=True)
    top_k = order.new_tensor([request.top_k or ranked.shape[1] for request in requests])[:, None]
    ranked = ranked.masked_fill(torch.arange(ranked.shape[1], device=order.device) >= top_k, -torch.inf)
    top_p = ranked.new_tensor([request.top_p for request in requests])[:, None]
    shares = ranked.softmax(-1)
    ranked = ranked.masked_fill((shares.cumsum(-1) - shares >= top_p) & (top_p < 1), -torch.inf)
    return logprobs.scatter(1, order, ranked.log_softmax(-1))
