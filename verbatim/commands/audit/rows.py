"""Where each token's input and output row comes from, and whether it still equals a known start."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common.model.adapters import Contents
from common.model.source import Source
from common.model.vocabulary_files import Side, claims_tie, is_tied, read_matrices, side_of

# Relative to a row's length. Storing it in bf16 moves it by 0.002, and training by 0.06 or more.
UNMOVED = 0.01


@dataclass(frozen=True)
class RowState:
    origin: str  # "model", "adapter", "left out" (of the adapter) or "missing"
    start: str | None = None  # the initialisation that it still equals


class Vocabulary:
    """The embedding and the head as the model computes with them, read without loading the rest."""

    def __init__(self, source: Source, tags: Collection[int]) -> None:
        self._base = read_matrices(source.base)
        self._adapter = Contents.of(source) if source.is_adapter else None
        self._saved_modules = source.adapter_config.get("modules_to_save") or []
        saved = self._adapter.matrices if self._adapter else {}
        self.is_tied = is_tied(source.base)
        self.tie_is_false = claims_tie(source.base) and not self.is_tied
        # `modules_to_save` makes a copy of one side, and leaves the other as it was.
        trained = {side for side in ("input", "output") if self._trains_whole(side)}
        shares = self.is_tied and (not trained or source.adapter_config.get("ensure_weight_tying"))
        self.sides: list[Side] = ["input"] if shares else ["input", "output"]
        self._matrices = {side: saved.get(side, self._base.get(side, self._base["input"])) for side in self.sides}
        # A resize starts new rows at the mean of those that were there, with or without the spare ones.
        ends = [min(tags, default=0) or None, len(self._base["input"])]
        self._means = {s: [m[:end].mean(0, dtype=torch.float32) for end in ends] for s, m in self._matrices.items()}
        self.base_rows = len(self._base["input"])
        self.trained_ids = [token for rows in self._adapter.rows.values() for token in rows] if self._adapter else []
        self.rows = max(len(self._matrices["input"]), max(self.trained_ids, default=-1) + 1)

    def state(self, side: Side, token: int, pieces: Sequence[int]) -> RowState:
        matrix = self._matrices[side]
        row = self._adapter.rows.get(side, {}).get(token) if self._adapter else None
        if row is not None:
            return RowState("adapter", self._start(side, row, pieces))
        if token >= len(matrix):
            return RowState("missing")
        if self._adapter and any(side_of(name) == side and ".lora_" in name for name in self._adapter.others):
            return RowState("adapter")  # LoRA on the matrix itself moves the row without storing it
        origin = "model" if not self._adapter else "adapter" if self._trains_whole(side) else "left out"
        return RowState(origin, self._start(side, matrix[token], pieces))

    def _trains_whole(self, side: str) -> bool:
        return any(side_of(f"{name}.weight") == side for name in self._saved_modules)

    def _start(self, side: Side, row: Tensor, pieces: Sequence[int]) -> str | None:
        row, matrix = row.float(), self._matrices[side]
        starts = [("zero", torch.zeros_like(row)), *(("the mean row", mean) for mean in self._means[side])]
        if len(pieces := [piece for piece in pieces if piece < len(matrix)]) > 1:  # one piece is the token itself
            starts.append(("the mean of its pieces", matrix[pieces].float().mean(0)))
        length = max(float(row.norm()), float(self._means[side][0].norm()))
        return next((name for name, start in starts if (row - start).norm() <= UNMOVED * length), None)
