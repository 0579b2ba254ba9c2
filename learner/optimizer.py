"""AdamW with a schedule and clipping, and its state as a flat dictionary of tensors."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import safe_open
from torch import Tensor

from common.config import TrainConfig
from common.errors import GradientError, RunError
from common.model.loading import Model, vocabulary_layers
from learner.model.sharding import ALONE, Ranks, laid_out_like, local
from learner.offload import OffloadedAdamW, zeros_on_host

MOMENTS = "exp_avg", "exp_avg_sq"
TAG_SPEED = 10  # a new tag's row has much further to go than any other weight


def learning_rate(step: int, config: TrainConfig) -> float:
    """For a step counted from 1. Neither the first step nor the last has a rate of 0."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    done = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


class Optimizer:
    """It works on this rank's rows, as plain tensors."""

    def __init__(self, model: Model, config: TrainConfig, tag_ids: Sequence[int] = (), ranks: Ranks = ALONE) -> None:
        self._config, self._ranks, self._is_half_applied = config, ranks, False
        self._parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self._parts = {name: local(tensor) for name, tensor in self._parameters.items()}
        self._tag_speed = config.tag_lr / config.lr if config.tag_lr else TAG_SPEED
        tags = [tensor for name, tensor in self._parts.items() if name.startswith("tag_rows.")]
        others = [tensor for name, tensor in self._parts.items() if not name.startswith("tag_rows.")]
        groups: list[dict[str, Any]] = [
            {"params": [t for t in others if t.ndim > 1], "speed": 1, "weight_decay": config.weight_decay},
            {"params": [t for t in others if t.ndim <= 1], "speed": 1, "weight_decay": 0},  # norms and biases
            {"params": tags, "speed": self._tag_speed, "weight_decay": 0},
        ]
        adam = OffloadedAdamW if config.offload_optimizer else torch.optim.AdamW
        self._adam = adam(groups, lr=config.lr, fused=True)
        # Made now: a lack of memory shows at the start, and nothing that lasts lands between two activations.
        for name, part in self._parts.items():
            self._parameters[name].grad = torch.zeros_like(self._parameters[name])
            self._adam.state[part] = {"step": part.new_zeros(())}
        parts = list(self._parts.values())
        for key in MOMENTS:
            moments = zeros_on_host(parts, self._adam) if config.offload_optimizer else map(torch.zeros_like, parts)
            for part, moment in zip(parts, moments, strict=True):
                self._adam.state[part][key] = moment
        # When all weights train, the tags' rows lie inside these, and cannot be a group of their own.
        self._holders: list[tuple[Tensor, list[int]]] = []
        for layer in vocabulary_layers(model).values() if tag_ids and not tags else []:
            span = ranks.span(len(matrix := layer.get_parameter("weight")))
            self._holders.append((local(matrix), [i - span.start for i in tag_ids if span.start <= i < span.stop]))

    def step(self, step: int) -> dict[str, float]:
        """A gradient stays 0 where flat groups were skipped, as it would have been."""
        gradients = []
        for name, part in self._parts.items():
            part.grad = local(cast(Tensor, self._parameters[name].grad))
            gradients.append(part.grad)
        norm = math.hypot(*self._ranks.gather(float(torch.nn.utils.get_total_norm(gradients))))
        if not math.isfinite(norm):
            raise GradientError(f"step {step}: the gradient is {norm}, so it was not applied. Try a lower train.lr")
        if norm > (limit := self._config.max_grad_norm or math.inf):
            torch.nn.utils.clip_grads_with_norm_(self._parts.values(), limit, torch.tensor(norm))
        rate = learning_rate(step, self._config)
        for group in self._adam.param_groups:
            group["lr"] = rate * group["speed"]
        before = [matrix[ids] for matrix, ids in self._holders]
        self._is_half_applied = True
        self._adam.step()
        for (matrix, ids), rows in zip(self._holders, before, strict=True):  # AdamW's step is proportional to its rate
            decayed = rows * (1 - rate * self._config.weight_decay)
            matrix[ids] = rows + (matrix[ids] - decayed) * self._tag_speed
        self._is_half_applied = False
        self._adam.zero_grad(set_to_none=False)
        return {"grad_norm": norm, "learning_rate": rate}

    @property
    def updates_once_a_step(self) -> bool:
        return self._config.minibatches == 1

    def before(self, step: int) -> Iterator[tuple[str, Tensor]]:
        """This rank's rows as they were before the last update, which was this step's. The moments tell what it was."""
        groups = {id(part): group for group in self._adam.param_groups for part in group["params"]}
        for name, part in self._parts.items():
            group, state = groups[id(part)], self._adam.state[part]
            rate, count = learning_rate(step, self._config) * group["speed"], max(1, int(state["step"]))
            first, second = (state[k].to(part) / (1 - b**count) for k, b in zip(MOMENTS, group["betas"], strict=True))
            moved = rate * first / (second.sqrt() + group["eps"])
            values = (part + moved) / (1 - rate * group["weight_decay"])
            for ids in (ids for matrix, ids in self._holders if matrix.data_ptr() == part.data_ptr()):
                values[ids] = part[ids] + moved[ids] * self._tag_speed
            yield name, values

    def state(self) -> dict[str, Tensor]:
        if self._is_half_applied:
            raise RunError("the optimiser failed when it had changed only some of the weights")
        return {
            f"{name}/{key}": laid_out_like(self._parameters[name], value) if key in MOMENTS else value
            for name, part in self._parts.items()
            for key, value in self._adam.state[part].items()
        }

    def load_state(self, paths: Sequence[Path]) -> None:
        for path in paths:
            with safe_open(path, "pt") as file:
                for label in file.keys():  # noqa: SIM118  # not a dict
                    name, _, key = label.rpartition("/")
                    saved = file.get_tensor(label)  # a mapping of the file, of which only these rows are read
                    own = saved[self._ranks.span(len(saved))] if key in MOMENTS else saved
                    self._adam.state[self._parts[name]][key].copy_(own)
