"""The torch engine as a teacher: the logprobs of given tokens, with each prompt computed once."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from actors.engines import PREFILL_TOKENS, Context
from common.model.attention import using
from common.model.distribution import Distribution, chunk_tokens
from common.model.layouts import PackedLayout
from common.model.loading import Model, without_wrapper
from common.model.trees import Packed


def score(model: Model, distribution: Distribution, rows: Sequence[Context], can_share: bool) -> list[Tensor]:
    head, device = model.get_output_embeddings(), model.device
    size = chunk_tokens(device.type, distribution.id_count, False)
    targets = torch.tensor(list(chain.from_iterable(row.sampled for row in rows)), device=device)
    found, done = [], 0
    for hidden in _hidden_states(model, rows, can_share):
        for part in hidden.split(size):
            found.append(distribution.score(head(part), targets[done : done + len(part)])[2])
            done += len(part)
    return list(torch.cat(found).cpu().split([len(row.sampled) for row in rows]))


def _hidden_states(model: Model, rows: Sequence[Context], can_share: bool) -> Iterator[Tensor]:
    backbone = without_wrapper(model).base_model
    for run in _runs(rows) if can_share else ([row] for row in rows):
        packed = Packed.of([np.array([*row.prompt, *row.sampled]) for row in run])
        sources = [places[len(row.prompt) - 1 : -1] for row, places in zip(run, packed.places, strict=True)]
        layout = PackedLayout(packed.segments, model.device) if can_share else None
        packing = {"position_ids": layout.positions} if layout else {}
        with using(layout):
            output = backbone(
                input_ids=torch.as_tensor(packed.ids[None], device=model.device), use_cache=False, **packing
            )
        yield output.last_hidden_state[0, np.concatenate(sources)]


def _runs(rows: Sequence[Context]) -> Iterator[list[Context]]:
    """Each fits in one forward pass, in which neighbours with the same prompt share it."""
    run: list[Context] = []
    tokens = 0
    for row in rows:
        tokens += len(row.sampled) + (0 if run and run[-1].prompt == row.prompt else len(row.prompt))
        if run and tokens > PREFILL_TOKENS:
            yield run
            run, tokens = [], len(row.prompt) + len(row.sampled)
        run.append(row)
    yield run
