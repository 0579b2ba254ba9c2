"""QLoRA's base: the decoder's linear layers in 4-bit NormalFloat, by bitsandbytes' two functions.

Its own layer is not used, as on some processors that rewrites its weights in a forward pass in eval mode.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from common.errors import InputError

# Four bits, a byte for each block of 64, and four more for each 256 blocks.
BYTES_PER_WEIGHT = 1 / 2 + 1 / 64 + 4 / (64 * 256)


def quantisable(model: Any) -> list[torch.nn.Linear]:
    """Not the head, a vision tower or fused experts."""
    head = model.get_output_embeddings()
    return [layer for layer in model.get_decoder().modules() if type(layer) is torch.nn.Linear and layer is not head]


@torch.no_grad()
def quantise(model: Any, device: str, keeps_4_bits: bool) -> None:
    """Moves it to the device a layer at a time. Layers that do not keep 4 bits get the same values, widened."""
    if not find_spec("bitsandbytes"):
        raise InputError("model.quantization: nf4 needs bitsandbytes; install the `qlora` extra")
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for layer in quantisable(model):
        # Through bf16, so that the result does not depend on the dtype that the model was loaded in.
        values = layer.weight.to(device, torch.bfloat16).float()
        packed, state = quantize_4bit(values, blocksize=64, compress_statistics=True, quant_type="nf4")
        state.dtype = layer.weight.dtype
        widened = partial(dequantize_4bit, packed, state)
        layer.weight = torch.nn.Parameter(packed if keeps_4_bits else widened(), requires_grad=False)
        if keeps_4_bits:
            layer.__class__, vars(layer)["widened"] = Nf4Linear, widened
    model.to(device)


class Nf4Linear(torch.nn.Linear):
    widened: Callable[[], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        outputs = _Product.apply(input, self.widened)
        return outputs if self.bias is None else outputs + self.bias


class _Product(torch.autograd.Function):
    """It widens the weight again for the backward pass, where autograd would keep every layer's."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, widened: Callable[[], Tensor]) -> Tensor:
        context.widened, weight = widened, widened()
        return torch.nn.functional.linear(inputs.to(weight.dtype), weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.widened(), None
