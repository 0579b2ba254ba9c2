"""QLoRA's base: the decoder's linear layers in 4-bit NormalFloat (Dettmers et al., 2023).

bitsandbytes has the same format. It is not used, as on some processors importing it runs code from the hub.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from common.errors import InputError

MERGED_NOTE = "merged_from.json"  # in a model that was merged into a rounded base
BLOCK = 64  # weights that share a scale
BYTES_PER_WEIGHT = 1 / 2 + 2 / BLOCK


def _levels() -> Tensor:
    """Evenly spaced quantiles of a normal distribution: seven below zero, zero itself, and eight above."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, outermost, n, dtype=torch.float64)) for n in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


LEVELS = _levels()


def quantisable(model: Any) -> list[torch.nn.Linear]:
    """Not the head, a vision tower or fused experts, nor those whose owners read their weights themselves."""
    named, head = model.get_decoder().named_modules(), model.get_output_embeddings()
    layers = (layer for name, layer in named if layer is not head and not {"router", "dt_proj"} & {*name.split(".")})
    return [layer for layer in layers if type(layer) is torch.nn.Linear and layer.weight.numel() % BLOCK == 0]


@torch.no_grad()
def quantise(model: Any, device: str, keeps_4_bits: bool, offloads: bool = False) -> None:
    """Moves it to the device a layer at a time. Layers that do not keep 4 bits get the same values, widened.

    With `offloads`, the 4 bits stay in the node's memory, and are copied to the device for each product.
    """
    if not (layers := quantisable(model)):
        raise InputError(f"model.quantization: {model.config.model_type} models have no linear layers to quantise")
    levels, dtype = LEVELS.to(device), model.dtype
    pairs = torch.cartesian_prod(levels, levels).to(dtype)  # what each byte stands for
    for layer in layers:
        # Through bf16, so that the result does not depend on the dtype that the model was loaded in.
        blocks = layer.weight.to(device, torch.bfloat16).reshape(-1, BLOCK)
        scales = blocks.abs().amax(1, keepdim=True)
        codes = torch.bucketize(blocks.float() / scales.float(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
        codes = codes.clamp_(max=15).to(torch.uint8)  # a block of zeros has any code
        weight = codes[:, ::2] * 16 + codes[:, 1::2]
        if keeps_4_bits:
            layer.__class__, layer.packed, layer.scales, layer.pairs = Nf4Linear, weight, scales, pairs
            if offloads:
                layer.packed = torch.empty_like(weight, device="cpu", pin_memory=weight.is_cuda).copy_(weight)
                weight = weight.new_zeros(()).expand_as(weight)  # one byte, as PEFT puts an adapter where this is
        else:
            weight = _widened(weight, scales, pairs).view_as(layer.weight)
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    model.to(device)
    try:
        model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise InputError(
            f"model.quantization: {model.config.model_type} models do not run in 4 bits: {error}"
        ) from None


def _widened(packed: Tensor, scales: Tensor, pairs: Tensor) -> Tensor:
    return torch.nn.functional.embedding(packed.int(), pairs).flatten(1).mul_(scales)


class Nf4Linear(torch.nn.Linear):
    packed: Tensor
    scales: Tensor
    pairs: Tensor

    def widened(self) -> Tensor:
        packed = self.packed.to(self.scales.device, non_blocking=True)
        return _widened(packed, self.scales, self.pairs).view(self.out_features, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler would merge `_Product`'s two widenings, and keep the result
            weight = checkpoint(self.widened, use_reentrant=False)
            outputs = torch.nn.functional.linear(input.to(weight.dtype), weight)
        else:
            outputs = _Product.apply(input, self)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    """It widens the weight again for the backward pass, where autograd would keep every layer's."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Nf4Linear) -> Tensor:
        context.layer = layer
        return torch.nn.functional.linear(inputs.to(layer.pairs.dtype), layer.widened())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.widened(), None
