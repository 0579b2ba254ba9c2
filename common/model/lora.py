"""Plain LoRA in two products. PEFT's own forward pass makes three more copies of each layer's output."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from common.model.cpu_linear import packed_product, suits_onednn

EXPERT_MATRICES = "gate_up_proj", "down_proj"  # each is [experts, outputs, inputs], or transposed


class LeanLinear(Linear):
    """A class and not a closure for each layer, which torch would compile anew for each."""

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        down, up = (cast(Any, part["default"]).weight for part in (self.lora_A, self.lora_B))
        flat = x.reshape(-1, x.shape[-1])  # first, as the backward pass of a change to a view copies it
        base, scale = self.base_layer, self.scaling["default"]
        if torch.compiler.is_compiling() and type(base) is torch.nn.Linear:
            dtype = base.weight.dtype
            outputs = _Adapted.apply(flat.to(dtype), base.weight, down.to(dtype), (up * scale).to(dtype))
            outputs = outputs if base.bias is None else outputs + base.bias
        else:
            outputs = base.forward(flat)
            narrow = torch.nn.functional.linear(flat, down.to(flat.dtype))
            outputs.addmm_(narrow, up.to(outputs.dtype).T, alpha=scale)
        return outputs.view(*x.shape[:-1], outputs.shape[-1])


@torch.library.custom_op("verbatim::two_products", mutates_args=())
def _two_products(inputs: Tensor, matrix: Tensor, narrow: Tensor, widening: Tensor) -> Tensor:
    """The large product adds itself to the small one in place. The compiler would copy the result first."""
    return (narrow @ widening).addmm_(inputs, matrix)


_two_products.register_fake(lambda inputs, matrix, *_: inputs.new_empty(inputs.shape[0], matrix.shape[1]))


class _Adapted(torch.autograd.Function):
    """A frozen weight and its adapter, inside a compiled layer."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        narrow = inputs @ down.T
        context.save_for_backward(inputs, weight, down, up, narrow)
        return _two_products(inputs, weight.T, narrow, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        inputs, weight, down, up, narrow = context.saved_tensors
        by_narrow = gradient @ up
        return _two_products(gradient, weight, by_narrow, down), None, by_narrow.T @ inputs, gradient.T @ narrow


class LeanExperts(ParamWrapper):
    """The outer of the two wrappers round fused experts. PEFT would add the adapter to all experts in each call."""

    @torch.compiler.disable  # its shapes depend on the routing
    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        experts: Any = self.get_base_layer()
        order, sizes = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=self.num_experts).tolist()
        wrappers = {own.parameter_name: own for own in (self, cast(ParamWrapper, self.base_layer))}

        def product(name: str, inputs: Tensor) -> Tensor:
            left, right, scale = wrappers[name].get_delta_factors("default")
            matrix = getattr(experts, name)
            factors = (matrix, left, right) if experts.is_transposed else (matrix.mT, right.mT, left.mT)
            parts = zip(inputs.split(sizes), *(factor.unbind() for factor in factors), strict=True)
            outputs = torch.cat(
                [(own @ whole).addmm(own @ down, up, alpha=scale) for own, whole, down, up in parts if len(own)]
            )
            return outputs + getattr(experts, f"{name}_bias")[chosen.flatten()[order]] if experts.has_bias else outputs

        first, second = EXPERT_MATRICES
        outputs = product(second, experts._apply_gate(product(first, x[order // chosen.shape[1]])))
        return (outputs[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(x.dtype)


def are_expert_matrices(parameters: Iterable[str]) -> bool:
    """Whether PEFT's `target_parameters` name both of them, and nothing else."""
    return {name.split(".")[-1] for name in parameters} == {*EXPERT_MATRICES}


def fused_experts(model: torch.nn.Module) -> list[str]:
    """The names of their matrices, if transformers writes them in its usual way."""
    return [
        f"{name}.{matrix}"
        for name, module in model.named_modules()
        if all(hasattr(module, own) for own in (*EXPERT_MATRICES, "_apply_gate", "is_transposed", "has_bias"))
        and not getattr(module, "has_post_expert_norm", False)
        for matrix in EXPERT_MATRICES
    ]


def use_lean_lora(model: torch.nn.Module) -> None:
    """The adapter can then no longer be switched off, and has no dropout."""
    for layer in model.modules():
        if isinstance(layer, Linear):
            layer.__class__ = LeanLinear
        elif isinstance(layer, ParamWrapper) and isinstance(layer.base_layer, ParamWrapper):
            layer.__class__ = LeanExperts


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
