"""AdamW with a schedule and clipping, and its state as a flat dictionary of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from common.config import TrainConfig
from common.errors import RunError
from common.models import Model, vocabulary_layers

TAG_SPEED = 10  # a tag's row has much further to go than any other weight


def learning_rate(step: int, config: TrainConfig) -> float:
    """For a step counted from 1. Neither the first step nor the last has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


class Optimizer:
    def __init__(self, model: Model, config: TrainConfig, tag_ids: Sequence[int] = ()) -> None:
        self._config = config
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._tag_speed = config.tag_lr / config.lr if config.tag_lr else TAG_SPEED
        tags = [tensor for name, tensor in self._parameters.items() if name.startswith("tag_rows.")]
        others = [tensor for name, tensor in self._parameters.items() if not name.startswith("tag_rows.")]
        groups: list[dict[str, Any]] = [
            {"params": [t for t in others if t.ndim > 1], "speed": 1, "weight_decay": config.weight_decay},
            {"params": [t for t in others if t.ndim <= 1], "speed": 1, "weight_decay": 0},  # norms and biases
            {"params": tags, "speed": self._tag_speed, "weight_decay": 0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=config.lr, fused=True)
        # When all weights train, the tags' rows lie inside these, and cannot be a group of their own.
        layers = vocabulary_layers(model).values() if tag_ids and not tags else []
        self._holders, self._tag_ids = [layer.get_parameter("weight").detach() for layer in layers], list(tag_ids)

    def step(self, step: int) -> dict[str, float]:
        for parameter in self._parameters.values():
            if parameter.grad is None:  # flat groups were skipped, and would have given zeros
                parameter.grad = torch.zeros_like(parameter)
        limit = self._config.max_grad_norm or math.inf
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters.values(), limit))
        if not math.isfinite(norm):
            raise RunError(f"step {step}: the gradient is {norm}, so it was not applied. Try a lower train.lr")
        rate = learning_rate(step, self._config)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["speed"]
        before = [matrix[self._tag_ids] for matrix in self._holders]
        self._adam.step()
        for matrix, rows in zip(self._holders, before, strict=True):  # AdamW's step is proportional to its rate
            decayed = rows * (1 - rate * self._config.weight_decay)
            matrix[self._tag_ids] = rows + (matrix[self._tag_ids] - decayed) * self._tag_speed
        self._adam.zero_grad()
        return {"grad_norm": norm, "learning_rate": rate}

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._adam.state.get(parameter, {}).items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for label, value in tensors.items():
            name, _, key = label.rpartition("/")
            parameter = self._parameters[name]
            self._adam.state[parameter][key] = value.to(parameter.device, copy=True)
