"""Counts the work of the passes that train, for `computed_tokens` and the share of a GPU's peak."""

from dataclasses import dataclass

import torch

from common.messages import Sums
from common.model.loading import Model, attention_shape
from common.model.trees import Segment, Tree
from learner.model.packing import PackedBatch

# In dense bf16, from the makers' data sheets. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
PEAK_TFLOPS |= {"L40S": 362, "RTX 4090": 165}


@dataclass(frozen=True)
class Work(Sums):
    tokens: int = 0
    flops: float = 0  # without recomputation, and without the scans of a hybrid


class Arithmetic:
    def __init__(self, model: Model) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings().weight
        self._per_token, self._per_target = 0.0, _flops(head)
        for layer in model.get_decoder().modules():
            for weight in layer.parameters(recurse=False) if not isinstance(layer, torch.nn.Embedding) else ():
                is_experts = weight.ndim == 3 and not isinstance(layer, torch.nn.Conv1d)
                share = (getattr(config, "num_experts_per_tok", None) or len(weight)) / len(weight) if is_experts else 1
                self._per_token += share * _flops(weight) if weight is not head else 0
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        self._full, self._sliding = kinds.count("full_attention"), kinds.count("sliding_attention")
        self._window = getattr(config, "sliding_window", None) if self._sliding else None
        heads, _, width = attention_shape(config)
        self._per_pair = 12 * heads * width

    def of(self, batch: PackedBatch) -> Work:
        rows, length = batch.input_ids.shape
        seen = Tree(batch.segments or [Segment(length)] * rows).positions + 1
        pairs = self._full * int(seen.sum()) + self._sliding * int(seen.clip(0, self._window).sum())
        return Work(
            len(seen), self._per_token * len(seen) + self._per_target * len(batch.targets) + self._per_pair * pairs
        )


def peak_flops(card: str) -> float | None:
    return next((rate * 1e12 for name, rate in PEAK_TFLOPS.items() if name in card), None)


def _flops(weight: torch.Tensor) -> int:
    """For a token, forward and backward. A frozen weight needs no gradient of its own, and in 4 bits a byte is two."""
    return weight.numel() * (2 if weight.dtype == torch.uint8 else 1) * (6 if weight.requires_grad else 4)
