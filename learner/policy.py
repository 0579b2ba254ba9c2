"""The logprobs of sampled tokens under a model: the backbone on a micro-batch, then the head in chunks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from common.attention import PackedLayout, adopt_layouts, current_layout, same_logprobs, using
from common.errors import InputError
from common.models import Model, without_wrapper
from common.trajectory import Episode, Row
from learner.packing import Example, MicroBatch, pack, pad

# The most logits that exist at once. On a CPU they should stay in the cache; a GPU wants large products.
CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}


class Policy(torch.nn.Module):
    """The sampler's distribution: its temperature, over the IDs that the tokenizer has."""

    def __init__(self, model: Model, id_count: int, temperature: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.model: Model = model
        self.device: torch.device = model.device
        self.dtype = dtype
        self.temperature = temperature
        config = model.config.get_text_config()
        self.id_count = min(id_count, config.vocab_size)
        self.chunk_tokens = max(1, CHUNK_LOGITS[self.device.type] // config.vocab_size)
        # What architectures do between their head and their logits. The start-up comparison catches any other.
        self._softcap = getattr(config, "final_logit_softcapping", None)
        scale, multiplier, divisor = (
            getattr(config, name, None) or 1 for name in ("logit_scale", "lm_head_multiplier", "logits_scaling")
        )
        self._scale = scale * multiplier / divisor
        self.why_unshared = self._compare_with_own_forward()

    def checkpoint_layers(self) -> None:
        """Recomputes each layer in the backward pass. transformers' own switch needs train mode, and so dropout."""
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise InputError("this architecture has no layers to checkpoint; set train.gradient_checkpointing: false")
        for layer in layers:
            layer.forward = partial(_recomputed, layer.forward)

    def micro_batches(self, groups: Sequence[Sequence[Example]], budget: int) -> Iterator[MicroBatch]:
        return pad(groups, budget) if self.why_unshared else pack(groups, budget)

    def forward(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The logprob of each sampled token, and the entropy where it was sampled: both [n]."""
        input_ids, sources, targets = (
            torch.as_tensor(array, device=self.device) for array in (batch.input_ids, batch.sources, batch.targets)
        )
        layout = PackedLayout(batch.segments, self.device) if batch.segments else None
        packing = {"position_ids": layout.positions} if layout else {}
        with self._autocast(), using(layout):
            output = without_wrapper(self.model).base_model(input_ids=input_ids, use_cache=False, **packing)
            hidden = output.last_hidden_state.flatten(0, 1).index_select(0, sources)  # [n, hidden]
            chunks = [
                _recomputed(self._head, *chunk)
                for chunk in zip(hidden.split(self.chunk_tokens), targets.split(self.chunk_tokens), strict=True)
            ]
        logprobs, entropies = zip(*chunks, strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def _head(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.get_output_embeddings()(hidden).float()  # [chunk, vocabulary]
        if self._scale != 1:
            logits = logits * self._scale
        if self._softcap:
            logits = torch.tanh(logits / self._softcap) * self._softcap
        logprobs = self._normalise(logits)
        chosen = logprobs.gather(1, targets[:, None])[:, 0]
        with torch.no_grad():  # last, so that the recomputation for the backward pass stops short of it
            return chosen, -logprobs.exp().mul_(logprobs).sum(-1)

    def _normalise(self, logits: Tensor) -> Tensor:
        if logits.shape[-1] > self.id_count:
            logits = logits[..., : self.id_count]
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @torch.no_grad()
    def _compare_with_own_forward(self) -> str | None:
        """Checks the head, and adopts shared prefixes if they are right. Otherwise returns why they are not."""
        prefix, length = 6, 12
        ids = np.random.default_rng(0).integers(self.id_count, size=(3, length))
        ids[:, :prefix] = ids[0, :prefix]
        mask = np.arange(length) >= prefix
        group = [Example(Episode((Row(row, mask, np.zeros(length), np.zeros(length)),)), 0) for row in ids]

        inputs = torch.as_tensor(ids, device=self.device)
        with self._autocast():
            logits = self.model(input_ids=inputs, use_cache=False).logits[:, prefix - 1 : -1].float()
        expected = self._normalise(logits).gather(2, inputs[:, prefix:, None]).flatten()

        def agrees(batches: Iterator[MicroBatch]) -> bool:
            # A low temperature magnifies rounding, which is not what is being tested.
            weight = min(self.temperature, 1)
            return same_logprobs(self(next(batches))[0] * weight, expected * weight, self.dtype)

        if not agrees(pad([group], ids.size)):
            raise InputError(
                f"model.name: {self.model.config.model_type} models change their logits in a way that the learner "
                "does not know, so its logprobs would be wrong. This architecture is not supported"
            )
        return adopt_layouts(without_wrapper(self.model), lambda: agrees(pack([group], ids.size)))


def _recomputed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps only the inputs, and calls the function again, under the same layout, in the backward pass."""
    layout = current_layout.get()

    def call(*args: Any) -> Any:
        with using(layout):
            return function(*args, **kwargs)

    return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
