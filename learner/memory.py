"""Estimates the learner's peak memory on one GPU from a model's config. Every figure is in bytes."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common.config import ModelConfig, TrainConfig
from common.distribution import chunk_tokens
from common.models import attention_shape
from learner.weights import add_lora


@dataclass(frozen=True)
class Size:
    config: Any  # the text model's
    weights: int
    trained: int
    value_bytes: int  # in the compute dtype

    @classmethod
    def of(cls, config: Any, settings: ModelConfig, device: str) -> "Size":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
            weights = model.num_parameters()
            trained = add_lora(model, settings, 0).get_nb_trainable_parameters()[0] if settings.lora else weights
        return cls(config.get_text_config(), weights, trained, getattr(torch, settings.compute_dtype(device)).itemsize)

    @property
    def inner_width(self) -> int:
        """Of the feed-forward layers that one token goes through."""
        config = self.config
        width = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        return (width or 4 * config.hidden_size) * (getattr(config, "num_experts_per_tok", None) or 1)


@dataclass(frozen=True)
class Estimate:
    state: int  # weights, gradients and the optimiser's moments
    activations: int

    @property
    def peak(self) -> int:
        return self.state + self.activations


def estimate(size: Size, train: TrainConfig, tokens: int, device: str) -> Estimate:
    """For a micro-batch of so many tokens."""
    config, value, trains_all = size.config, size.value_bytes, size.trained == size.weights
    hidden, layers, head = config.hidden_size, config.num_hidden_layers, config.hidden_size * config.vocab_size
    layer = (size.weights - head) // layers

    # In fp32: the value, its gradient, two moments, and the KL term's reference.
    state = ((20 if train.kl_coef else 16) * size.trained + (0 if trains_all else value * size.weights)) // train.ranks
    if train.ranks > 1:  # the embedding, the head and two layers are whole at a time
        state += (2 * head + 2 * layer) * (value + (4 if trains_all else 0))

    heads, groups, width = attention_shape(config)
    residual = 4 if trains_all and train.ranks == 1 else value
    norm = 4 + (residual if trains_all else 0)  # its input in fp32, and its output if its weight trains
    copies = 5 if residual > value else 2  # each product casts a wide input for itself
    per_token = (
        hidden * (2 * norm + copies * value)
        + (heads + groups) * width * norm  # not every architecture normalises queries and keys
        + 2 * (heads + groups) * width * value
        + 4 * size.inner_width * value
    )
    in_layer = tokens * per_token + (layer * value if residual > value else 0)
    kept = layers * (tokens * hidden * residual if train.gradient_checkpointing else in_layer)

    logits = min(tokens, chunk_tokens(device, config.vocab_size, trains_all)) * config.vocab_size
    in_head = logits * (3 * value if device == "cuda" and train.fused_kernels else 12 + value)
    in_head += head * (4 + 2 * value) if trains_all else 0  # a chunk's own gradient
    in_head += tokens * hidden * (8 + 2 * value)  # the last norm, and the hidden states with their slopes
    in_backward = (in_layer if train.gradient_checkpointing else 0) + tokens * (size.inner_width + hidden) * value
    return Estimate(state, kept + max(in_head, in_backward))
