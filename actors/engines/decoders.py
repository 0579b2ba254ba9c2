"""What the torch engine asks of a decoder, and the one that uses the model's own cache."""

import inspect
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from actors.engines import Context
from common.model.loading import Model, without_wrapper
from common.model.routing import Recording, routed_by


class Decoder(Protocol):
    experts: np.ndarray  # behind each row of the logits that it gave last: `Recording.at`

    @property
    def is_empty(self) -> bool: ...

    def add(self, rows: Sequence[Context], length: int) -> tuple[Tensor, list[int]]:
        """Appends rows that will have at most `length` tokens.

        Returns their next logits, [rows, vocabulary], and how many positions were computed for each.
        """

    def step(self, tokens: Sequence[int]) -> Tensor: ...

    def keep(self, rows: Sequence[int]) -> None:
        """Ends all other rows. Row i is then what was row `rows[i]`."""


class NativeDecoder:
    """Decodes with the model's own cache, where `CachedDecoder` does not fit. It takes one prompt's rows, once."""

    experts: np.ndarray

    def __init__(self, model: Model) -> None:
        self._model = model
        accepted = inspect.signature(without_wrapper(model).forward).parameters
        # The name depends on the architecture and on the version of transformers.
        self._name = next(name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._options: dict[str, object] = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache: Model = None
        self._takes_positions, self._length = "position_ids" in accepted, 0

    @property
    def is_empty(self) -> bool:
        return self._cache is None

    def add(self, rows: Sequence[Context], length: int) -> tuple[Tensor, list[int]]:
        if rows[0].sampled:  # they began together, so they are equally long
            ids = [[*row.prompt, *row.sampled] for row in rows]
            return self._forward(ids), list(map(len, ids))
        logits = self._forward([rows[0].prompt])
        self.keep([0] * len(rows))
        self.experts = self.experts.repeat(len(rows), 0)
        return logits.expand(len(rows), -1), [len(rows[0].prompt)] + [0] * (len(rows) - 1)

    def step(self, tokens: Sequence[int]) -> Tensor:
        return self._forward([[token] for token in tokens])

    def keep(self, rows: Sequence[int]) -> None:
        if rows:
            self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
        else:
            self._cache = None

    def _forward(self, ids: Sequence[Sequence[int]]) -> Tensor:
        inputs = torch.tensor(ids, device=self._model.device)
        start, self._length = self._length, self._length + inputs.shape[1]
        if self._takes_positions:  # left to itself, Bamba would count from 0 for each token
            self._options["position_ids"] = torch.arange(start, self._length, device=inputs.device)[None]
        with routed_by(recording := Recording()):
            output = self._model(inputs, use_cache=True, **{self._name: self._cache}, **self._options)
        self.experts = recording.at(np.arange(1, len(ids) + 1) * len(ids[0]) - 1)
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]
