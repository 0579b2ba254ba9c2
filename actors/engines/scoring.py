"""The torch engine as a teacher: the logprobs of given tokens, with each prompt computed once."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from actors.engines import Context
from actors.engines.decoders import prefills
from common.model.attention import PackedLayout, using
from common.model.distribution import Distribution, chunk_tokens
from common.model.loading import Model, without_wrapper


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
    for prefill in prefills(rows, 0) if can_share else (part for row in rows for part in prefills([row], 0)):
        layout = PackedLayout(prefill.segments, model.device) if can_share else None
        packing = {"position_ids": layout.positions} if layout else {}
        with using(layout):
            output = backbone(input_ids=torch.tensor([prefill.ids], device=model.device), use_cache=False, **packing)
        yield output.last_hidden_state[0, prefill.sources]
