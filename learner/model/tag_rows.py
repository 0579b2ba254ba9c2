"""The tags' input and output rows, as small parameters beside a frozen embedding and head.

PEFT's trainable tokens do the same, and we write its file format. But it copies the whole matrix in each forward
pass and gives the copy a gradient, which would undo the chunked head.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from common.model.loading import Model, vocabulary_layers, write_rows
from common.model.vocabulary_files import Rows, Side


def start_rows(model: Model, pieces: Mapping[int, Sequence[int]]) -> None:
    """Each new tag starts at the mean of its own pieces. At the mean of all rows, tags could not be told apart."""
    rows: Rows = {}
    for side, layer in vocabulary_layers(model).items():
        matrix = layer.get_parameter("weight").detach()
        rows[side] = {token: matrix[list(ids)].float().mean(0) for token, ids in pieces.items()}
    write_rows(model, rows)


def rows_of(model: Model, ids: Collection[int]) -> dict[Side, Tensor]:
    """Each is [tags, hidden]."""
    layers = vocabulary_layers(model)
    return {side: layer.get_parameter("weight").detach()[sorted(ids)].float() for side, layer in layers.items()}


class TagRows(torch.nn.Module):
    ids: Tensor

    def __init__(self, model: Model, ids: Collection[int], stored: Mapping[Side, Tensor]) -> None:
        """Starts from the model's own rows, and stands in for them from now on. `stored` are an engine's first ones."""
        super().__init__()
        self.stored = stored
        layers = vocabulary_layers(model)
        names = {module: name for name, module in model.named_modules()}
        self.layer_names = {side: names[layer] for side, layer in layers.items()}
        self.register_buffer("ids", torch.tensor(sorted(ids), device=model.device), persistent=False)
        self.matrices = torch.nn.ParameterDict(rows_of(model, ids).items())
        model.get_input_embeddings().register_forward_hook(self._embed)
        model.get_output_embeddings().register_forward_hook(self._score)

    def load(self, rows: Rows) -> None:
        for side in self.layer_names:
            for token, row in rows[side].items():
                self.matrices[side].detach()[self.ids == token] = row.to(self.matrices[side])

    def outputs(self, hidden: Tensor) -> Tensor:
        """What the head gives the tags, before its bias: [..., tags]."""
        rows = self.matrices["output" if "output" in self.matrices else "input"]
        return torch.nn.functional.linear(hidden, rows.to(hidden.dtype))

    def _embed(self, layer: Any, inputs: tuple[Tensor, ...], embedded: Tensor) -> Tensor:
        slots = torch.searchsorted(self.ids, inputs[0].contiguous()).clamp(max=len(self.ids) - 1)
        rows = torch.nn.functional.embedding(slots, self.matrices["input"]).to(embedded.dtype)
        if hasattr(layer, "embed_scale"):  # Gemma
            rows = rows * torch.as_tensor(layer.embed_scale).to(rows)
        return torch.where((self.ids[slots] == inputs[0])[..., None], rows, embedded)

    def _score(self, layer: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        own = self.outputs(inputs[0]) if layer.bias is None else self.outputs(inputs[0]) + layer.bias[self.ids]
        return logits.index_copy(-1, self.ids, own.to(logits.dtype))
