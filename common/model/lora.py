"""Plain LoRA in two products. PEFT's own forward pass makes three more copies of each layer's output."""

from typing import Any, cast

import torch
from peft.tuners.lora import Linear
from torch import Tensor

from common.model.cpu_linear import packed_product, suits_onednn


class LeanLinear(Linear):
    """A class and not a closure for each layer, which torch would compile anew for each."""

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        down, up = (cast(Any, part["default"]).weight for part in (self.lora_A, self.lora_B))
        flat = x.reshape(-1, x.shape[-1])  # first, as the backward pass of a change to a view copies it
        outputs = self.base_layer.forward(flat)
        narrow = torch.nn.functional.linear(flat, down.to(flat.dtype))
        outputs.addmm_(narrow, up.to(outputs.dtype).T, alpha=self.scaling["default"])
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


def use_lean_lora(model: torch.nn.Module) -> None:
    """The adapter can then no longer be switched off, and has no dropout."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.__class__ = LeanLinear


@torch.no_grad()
def pack_for_sampling(model: torch.nn.Module) -> None:
    """In fp32 on a CPU, each layer computes with a packed copy that has the adapter added. The weights stay apart.

    It must be called again after each change. In bf16 the sum would round small updates away.
    """
    for layer in model.modules():
        base: Any = layer.base_layer if isinstance(layer, Linear) else None
        if isinstance(layer, Linear) and type(base) is torch.nn.Linear and suits_onednn(base.weight):
            down, up = (cast(Any, part["default"]).weight for part in (layer.lora_A, layer.lora_B))
            weight = base.weight.addmm(up, down, alpha=layer.scaling["default"])
            layer.forward = packed_product(weight, base.bias)  # type: ignore[assignment]
