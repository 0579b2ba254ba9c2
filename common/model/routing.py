"""Routing replay: an engine records the experts behind each sampled token, and the learner uses the same ones.

Only the answer of a router's `topk` is changed. Its weights for those experts are its own, and have gradients.
"""

import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from common.model.context import setter


class Routing(Protocol):
    def choose(self, layer: int, layers: int, own: Tensor) -> Tensor:
        """The experts to use, given those that the router picked: [tokens, top-k]."""


current_routing: ContextVar[Routing | None] = ContextVar("routing", default=None)
routed_by = setter(current_routing)


class Recording:
    """Of one forward pass."""

    def __init__(self) -> None:
        self._experts: Tensor | None = None

    def choose(self, layer: int, layers: int, own: Tensor) -> Tensor:
        if self._experts is None:
            self._experts = own.new_zeros(len(own), layers, own.shape[1])
        self._experts[:, layer] = own
        return own

    def at(self, places: np.ndarray) -> np.ndarray:
        """[places, layers * top-k], with zeros for a dense layer. It has no width if no router was followed."""
        found = np.empty((len(places), 0)) if self._experts is None else self._experts[places].flatten(1).cpu().numpy()
        return found.astype(np.int16)


class Replay:
    """The experts for some of a batch's places. The routers pick at the others."""

    def __init__(self, places: np.ndarray, experts: np.ndarray, device: torch.device) -> None:
        self._places, self._experts = (torch.as_tensor(array, device=device).long() for array in (places, experts))
        self.rerouted = torch.zeros_like(self._places, dtype=torch.bool)  # where some router would have picked others
        self.is_used = False  # a router may pick in a way of its own

    def choose(self, layer: int, layers: int, own: Tensor) -> Tensor:
        recorded = self._experts.unflatten(1, (layers, own.shape[1]))[:, layer]
        self.is_used = True
        self.rerouted |= (own[self._places].sort().values != recorded.sort().values).any(1)
        return own.index_copy(0, self._places, recorded)


def routers(model: Any) -> dict[int, torch.nn.Module]:
    """By the index of their layer. They are those that transformers writes in its usual way."""
    return {
        int(match[1]): module
        for name, module in model.named_modules()
        if type(module).__name__.lower().endswith("topkrouter")
        and (match := re.search(r"layers\.(\d+)\.", name))
        and hasattr(module, "top_k")
        and hasattr(module, "num_experts")
    }


def follow_routing(model: Any) -> bool:
    """Returns whether it has routers, which from now on obey `routed_by`."""
    for layer, router in (found := routers(model)).items():
        if not isinstance(router, _Router):
            router.__class__ = _following(cast(Any, type(router)))
        vars(router)["place"] = layer, model.config.get_text_config().num_hidden_layers
    return bool(found)


class _Router(torch.nn.Module):
    place: tuple[int, int]
    top_k: int
    num_experts: int

    @torch.compiler.disable  # a compiled layer calls it as it is, whatever the routing
    def forward(self, *args: object, **kwargs: object) -> Any:
        if not (routing := current_routing.get()):
            return super().forward(*args, **kwargs)
        with _Choice(self, routing):
            return super().forward(*args, **kwargs)


@cache
def _following(kind: type) -> Any:
    return type(kind.__name__, (_Router, kind), {})


class _Choice(TorchFunctionMode):
    def __init__(self, router: _Router, routing: Routing) -> None:
        self._router, self._routing = router, routing

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, router = func(*args, **(kwargs or {})), self._router
        # DeepSeek's routers also call it to pick groups of experts.
        is_topk = func in (torch.topk, Tensor.topk)
        if not (is_topk and args[0].shape[1:] == (router.num_experts,) and result.indices.shape[1] == router.top_k):
            return result
        experts = self._routing.choose(*router.place, result.indices)
        return torch.return_types.topk((args[0].gather(1, experts), experts))
