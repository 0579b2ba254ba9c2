"""Estimates the learner's peak memory on one GPU from a model's config. Every figure is in bytes."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from common.config import ModelConfig, TrainConfig
from common.model.distribution import chunk_tokens
from common.model.loading import attention_shape
from common.model.nf4 import BYTES_PER_WEIGHT, quantisable
from common.model.wrappers import auto_class
from learner.io.weights import BUCKET_BYTES
from learner.model.trainable import add_lora


@dataclass(frozen=True)
class Size:
    config: Any  # the text model's
    weights: int
    trained: int
    value_bytes: int  # in the compute dtype
    layer: int  # the weights of the largest
    outside_layers: int  # mostly the embedding and the head
    is_quantised: bool
    in_nf4: int  # how many of the weights
    by_rows: Counter[int]  # how many of them are in tensors of so many rows

    @classmethod
    def of(cls, config: Any, settings: ModelConfig, device: str) -> "Size":
        with torch.device("meta"):
            model = auto_class(config, settings.image_processor is not None).from_config(
                config, trust_remote_code=settings.trust_remote_code
            )
            weights = model.num_parameters()
            by_rows = sum((Counter({len(own): own.numel()}) for own in model.parameters() if own.ndim), Counter())
            layers = [set(m.parameters()) for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
            layer = max((sum(map(torch.numel, layer)) for layer in layers), default=0)
            outside = sum(map(torch.numel, set(model.parameters()).difference(*layers)))
            in_nf4 = sum(layer.weight.numel() for layer in quantisable(model)) if settings.quantization else 0
            trained = add_lora(model, settings, 0).get_nb_trainable_parameters()[0] if settings.lora else weights
        value_bytes = getattr(torch, settings.compute_dtype(device)).itemsize
        is_quantised = bool(getattr(config, "quantization_config", None))
        return cls(
            config.get_text_config(), weights, trained, value_bytes, layer, outside, is_quantised, in_nf4, by_rows
        )

    @property
    def trains_all(self) -> bool:
        return self.trained == self.weights

    @property
    def frozen_bytes(self) -> int:
        return self.value_bytes * (self.weights - self.in_nf4) + int(BYTES_PER_WEIGHT * self.in_nf4)

    def share(self, ranks: int) -> float:
        """Of the weights, for each rank. FSDP2 deals out whole rows, and so whole experts, and pads the rest."""
        return sum(count * -(-rows // ranks) / rows for rows, count in self.by_rows.items()) / self.weights

    @property
    def head(self) -> int:
        return self.config.hidden_size * self.config.vocab_size

    @property
    def inner_width(self) -> int:
        """Of the feed-forward layers that one token goes through."""
        config = self.config
        width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        return (width or 4 * config.hidden_size) * (getattr(config, "num_experts_per_tok", None) or 1)

    @property
    def routed_width(self) -> int:
        """Each of a token's experts has its own copy of the input, and its own output."""
        return self.config.hidden_size * (getattr(self.config, "num_experts_per_tok", None) or 0)


@dataclass(frozen=True)
class Estimate:
    state: int  # what stays between steps: weights, gradients and, unless they are offloaded, the moments
    activations: int  # the most that a micro-batch adds, with the weights that it gathers from other ranks
    moments: int  # AdamW's, wherever they are
    export: int  # what sending or saving the weights adds

    @property
    def peak(self) -> int:
        return self.state + self.activations


def estimate(size: Size, train: TrainConfig, tokens: int, device: str, shares_gpu: bool = False) -> Estimate:
    """For a micro-batch of so many tokens."""
    # In fp32: the value, its gradient, and the KL term's reference.
    state = (12 if train.kl_coef else 8) * size.trained + (0 if size.trains_all else size.frozen_bytes)
    if shares_gpu:  # the 4 bits are then in the node's memory
        state -= size.in_nf4 // 2
    moments, share = 8 * size.trained, size.share(train.ranks)
    if not (train.offload_optimizer and device == "cuda"):
        state += moments
    # A file of weights is still held while the next one is made.
    file = max(BUCKET_BYTES, size.value_bytes * max(size.head, size.layer)) if size.trains_all else 2 * size.trained
    return Estimate(int(state * share), _activations(size, train, tokens, device), int(moments * share), 2 * file)


def _activations(size: Size, train: TrainConfig, tokens: int, device: str) -> int:
    """A micro-batch peaks in the head, in a layer's backward pass, or where FSDP2 moves the embedding and the head."""
    config, value, is_sharded = size.config, size.value_bytes, train.ranks > 1
    hidden, is_fused = config.hidden_size, device == "cuda" and train.fused_kernels
    # Of the residual stream, and of a gradient on its way. FSDP2 casts the weights first; alone, they stay in fp32.
    stream = 4 if size.trains_all and not is_sharded else value

    saved = _saved_by_a_fused_layer(size, stream) if is_fused else _saved_by_a_layer(size, stream, device == "cuda")
    in_layer = tokens * (saved + 2 * size.routed_width * stream)
    if stream > value:
        in_layer += size.layer * value  # its weights, cast
    kept = config.num_hidden_layers * (tokens * hidden * stream if train.gradient_checkpointing else in_layer)

    logits = min(tokens, chunk_tokens(device, config.vocab_size, size.trains_all)) * config.vocab_size
    in_head = logits * (2 * value if is_fused else 12 + value)
    in_backward = (in_layer if train.gradient_checkpointing else 0) + tokens * (2 * size.inner_width + hidden) * value
    in_backward += tokens * size.routed_width * stream
    if size.in_nf4:
        in_backward += size.layer * value // 3  # its largest matrix, widened
    if size.trains_all:
        # The chunks' gradient so far, with the cast head and then the logits or this chunk's gradient.
        in_head = size.head * (stream + value) + max(in_head, size.head * stream)
        if is_sharded or size.outside_layers < 2 * size.head:  # a tied head's gradient waits for the embedding's
            in_backward += size.head * stream
    in_head += tokens * hidden * (8 + 2 * value)  # the last norm, and the hidden states with their slopes
    if not is_sharded:
        return kept + max(in_head, in_backward)

    # FSDP2 gathers into a buffer and copies out of it, and it reduces a copy in fp32 while the next layer computes.
    outside, layer = size.outside_layers * value, int(size.layer * size.share(train.ranks) * train.ranks) * value
    in_backward += layer + (4 * layer // value if size.trains_all else 0)
    computing = kept + outside + layer + max(outside + layer, in_head, in_backward)
    return max(computing, outside + 4 * size.outside_layers) if size.trains_all else computing


def _saved_by_a_fused_layer(size: Size, stream: int) -> int:
    """For one token. The compiler keeps what the products and attention read or write, and recomputes the rest."""
    value, (heads, groups, width) = size.value_bytes, attention_shape(size.config)
    return 2 * size.config.hidden_size * (stream + value) + 3 * value * ((heads + groups) * width + size.inner_width)


def _saved_by_a_layer(size: Size, stream: int, repeats_keys: bool) -> int:
    """For one token, until the layer's backward pass."""
    value, (heads, groups, width) = size.value_bytes, attention_shape(size.config)
    norm = 4 + (stream if size.trains_all else 0)  # its input in fp32, and its output if its weight trains
    copies = 5 if stream > value else 2  # each product casts a wide input for itself
    return (
        size.config.hidden_size * (2 * norm + copies * value)
        + (heads + groups) * width * norm  # not every architecture normalises queries and keys
        + 2 * (heads + groups) * width * value
        # The GPU's plain kernel takes keys and values for each head, with the prompt's again for each sample.
        + (4 * heads * width * value if repeats_keys else 0)
        + 4 * size.inner_width * value
    )
