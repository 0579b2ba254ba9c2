"""Draws the torch engine's next tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from actors.engines import EngineSettings, Request, Sample


def draw(logits: Tensor, requests: Sequence[Request], points: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's token, its logprob, and all of the row's logprobs. `points` are uniform in [0, 1)."""
    temperatures = logits.new_tensor([request.temperature for request in requests])[:, None]
    logprobs = (logits / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
    if any(request.top_k or request.top_p < 1 for request in requests):
        logprobs = _truncated(logprobs, requests)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # fp32 would round rare tokens away
    shares = cumulative.new_tensor(points)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, shares, right=True).clamp(max=logits.shape[1] - 1)
    if not temperatures.all():
        tokens = tokens.where(temperatures > 0, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0], logprobs


def record_likeliest(
    logprobs: Tensor, requests: Sequence[Request], samples: Sequence[Sample], settings: EngineSettings
) -> None:
    """Adds to each sample what the settings ask it to record of its row's distribution."""
    if not (width := max(settings.rollout.kept_tokens or 0, settings.top_logprobs)):
        return
    found = (part.cpu().numpy() for part in logprobs.topk(min(width, logprobs.shape[1])))
    for request, sample, values, ids in zip(requests, samples, *found, strict=True):
        if settings.records_kept(request):
            sample.kept.append(ids[np.isfinite(values)].astype(np.int32))
        if count := settings.top_logprobs:
            sample.top_ids.append(ids[:count].tolist())
            sample.top_logprobs.append(values[:count].tolist())


def _truncated(logprobs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Top-k, and then top-p of what is left, as in vLLM."""
    widths = [request.top_k or logprobs.shape[1] for request in requests]
    ranked, order = logprobs.topk(min(max(widths), logprobs.shape[1]))
    top_k = order.new_tensor(widths)[:, None]
    ranked = ranked.masked_fill(torch.arange(ranked.shape[1], device=order.device) >= top_k, -torch.inf)
    top_p = ranked.new_tensor([request.top_p for request in requests])[:, None]
    shares = ranked.softmax(-1)
    ranked = ranked.masked_fill((shares.cumsum(-1) - shares >= top_p) & (top_p < 1), -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter_(1, order, ranked.log_softmax(-1))
