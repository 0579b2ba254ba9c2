"""Attention over vLLM's paged cache in plain torch. Interpreting Triton's kernels for it takes most of a step."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl, TritonAttentionMetadata


class PlainAttention(TritonAttentionImpl):
    """A cache is [blocks, key heads, slots of a block, key and value]."""

    def do_kv_cache_update(self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
        [tokens] = torch.where(slots >= 0)  # the others are padding
        size = kv_cache.shape[2]
        kv_cache[slots[tokens] // size, :, slots[tokens] % size] = torch.cat([key[tokens], value[tokens]], -1)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        batch: TritonAttentionMetadata | None,
        output: Tensor,
        **options: Any,
    ) -> Tensor:
        is_special = self.logits_soft_cap or self.sinks is not None or self.alibi_slopes is not None
        if batch is None or is_special or self.sliding_window != (-1, -1):
            return super().forward(layer, query, key, value, kv_cache, batch, output, **options)
        spans, size = pairwise(batch.query_start_loc.tolist()), kv_cache.shape[2]
        for (start, end), length, blocks in zip(spans, batch.seq_lens.tolist(), batch.block_table, strict=False):
            cached = kv_cache[blocks[: -(-length // size)]].transpose(0, 1).flatten(1, 2)[:, :length]
            visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            output[start:end] = torch.nn.functional.scaled_dot_product_attention(
                query[start:end].transpose(0, 1), *cached.chunk(2, -1), visible, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output


class PlainAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[PlainAttention]:
        return PlainAttention
