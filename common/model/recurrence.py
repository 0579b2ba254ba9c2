"""Makes a hybrid's convolutions and gated delta nets follow the current layout, as its attention does.

In transformers each mixes tokens in one function of the model's module. Those are wrapped, and outside of a layout they
behave as before.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from common.model.attention import current_layout

CONVOLUTION, SCAN, SCAN_OF_ONE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
MIXERS = {"full_attention": 0, "sliding_attention": 0, "conv": 1, "linear_attention": 2}  # calls, by the kind of layer


def follow_layouts(model: torch.nn.Module) -> None:
    wrappers: dict[str, Callable[..., Any]] = {CONVOLUTION: _convolve, SCAN: _scan}
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, wrapper in wrappers.items():
            if (own := vars(source).get(name)) and getattr(own, "func", None) is not wrapper:
                setattr(source, name, partial(wrapper, source, own))


def _convolve(source: Any, own: Any, inputs: Tensor, weight: Tensor, *more: Any, **options: Any) -> Tensor:
    """`inputs` are [batch, channels, tokens]. The state is the last few of them."""
    if not (layout := current_layout.get()):
        return own(inputs, weight, *more, **options)
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def mix(tail: Tensor | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        joined = torch.nn.functional.pad(tokens, (0, 0, reach, 0)) if tail is None else torch.cat([tail, tokens], 1)
        return own(joined.mT, weight, *more, **options).mT[:, reach:], joined[:, -reach:]

    return layout.recur(mix, inputs.mT).mT


def _scan(source: Any, own: Any, *inputs: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    if not (layout := current_layout.get()):
        return own(*inputs, **options)
    kept = {"output_final_state": True, "use_qk_l2norm_in_kernel": options["use_qk_l2norm_in_kernel"]}

    def mix(state: Tensor | None, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Any:
        # The chunked form would pad one token to 64. On a GPU, the other one has no backward pass.
        scan = getattr(source, SCAN_OF_ONE) if query.shape[1] == 1 and not torch.is_grad_enabled() else own
        return scan(query, key, value, g=g, beta=beta, initial_state=state, **kept)

    return layout.recur(mix, *inputs, options["g"], options["beta"]), None
