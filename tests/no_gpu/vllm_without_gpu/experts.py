"""The two kernels of a mixture of experts, in plain torch. vLLM's own router calls them, and records its choices."""

from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod


def topk_softmax(weights: Tensor, ids: Tensor, _: Tensor, logits: Tensor, renormalize: bool, **__: Any) -> None:
    found = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(found.values / found.values.sum(-1, keepdim=True) if renormalize else found.values)
    ids.copy_(found.indices)


def apply(_: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **__: Any) -> Tensor:
    gate, up = torch.einsum("th,tkih->tki", x, layer.w13_weight[topk_ids]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * topk_weights[..., None]
    return torch.einsum("tki,tkhi->th", inner.to(x.dtype), layer.w2_weight[topk_ids])


def install() -> None:
    _custom_ops.topk_softmax = topk_softmax
    UnquantizedFusedMoEMethod.apply, UnquantizedFusedMoEMethod.is_monolithic = apply, False
