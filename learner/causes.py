"""Looks for the cause of a logprob gap: it scores the same IDs again, with one thing changed at a time.

Every rank runs it. It uses up the gradient, which a run whose guard has tripped will not apply.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from common.trajectory import EXPERTS, Episode, Group
from learner import guard
from learner.model.packing import WeightedEpisode
from learner.model.policy import Policy
from learner.model.sharding import local
from learner.model.trainable import swapped
from learner.optimizer import Optimizer

CAUSES = {
    "adapter": "without the adapter, so the engine is ignoring it",
    "tag rows": "with the base model's rows for the tags, so the engine has not taken the trained ones",
    "version": "with the weights of the step before, so the last update has not reached the engine",
    "routing": "without routing replay, so the recorded experts are wrong. Set train.routing_replay: false",
    "packing": "with each episode alone, so sharing prefixes is wrong for this model. Set train.micro_batch_tokens: 1",
    "kernels": "without the fused kernels, so they are wrong for this model. Set train.fused_kernels: false",
}


@dataclass(frozen=True)
class Rescorer:
    policy: Policy
    optimizer: Optimizer
    groups: Sequence[Group]
    version: int
    budget: int

    @torch.no_grad()
    def gaps(self) -> list[np.ndarray]:
        episodes = [[WeightedEpisode(episode, 0) for episode in group.episodes] for group in self.groups]
        scored = self.policy.run(self.policy.micro_batches(episodes, self.budget))
        found = [guard.gaps(logprobs, batch.columns, self.version) for batch, (logprobs, *_) in scored]
        return list(chain(*self.policy.ranks.gather(found)))

    def explain(self, limit: guard.Limit) -> str:
        if (guard.measure(self.gaps()).mean or 0) <= limit.mean:  # it tripped on earlier steps' tokens, or only some
            return "The gap is within the limit when all of these groups are scored again"
        found = {name: guard.measure(gaps).mean or 0 for name, gaps in self._trials()}
        if found[best := min(found, key=found.__getitem__)] <= limit.mean:
            return f"The cause is the {best}: the gap falls to {found[best]:.3g} {CAUSES[best]}"
        return f"It stays above the limit with each of these changed: {', '.join(found)}"

    def _trials(self) -> Iterator[tuple[str, list[np.ndarray]]]:
        model, ranks = self.policy.model, self.policy.ranks
        if ups := [name for name, _ in model.named_parameters() if ".lora_B." in name]:
            with self._weights((name, torch.zeros(())) for name in ups):
                yield "adapter", self.gaps()
        if rows := getattr(model, "tag_rows", None):
            with self._weights(
                (f"tag_rows.matrices.{side}", own[ranks.span(len(own))]) for side, own in rows.stored.items()
            ):
                yield "tag rows", self.gaps()
        if self.version and self.optimizer.updates_once_a_step:
            with self._weights(self.optimizer.before(self.version)):
                yield "version", self.gaps()
        sequences = (sequence for group in self.groups for own in group.episodes for sequence in own.sequences)
        if ranks.gather(any(EXPERTS in sequence.columns for sequence in sequences))[0]:
            unrouted = [replace(group, episodes=tuple(map(_unrouted, group.episodes))) for group in self.groups]
            yield "routing", replace(self, groups=unrouted).gaps()
        yield "packing", replace(self, budget=1).gaps()
        if self.policy.is_fused:
            with self.policy.unfused():
                yield "kernels", self.gaps()

    @contextmanager
    def _weights(self, values: Iterator[tuple[str, Tensor]]) -> Iterator[None]:
        """They are held in the gradients' memory, as there may be room for no other copy."""
        model = self.policy.model
        held = {name: local(cast(Tensor, model.get_parameter(name).grad)).copy_(value) for name, value in values}
        with swapped(model, held):
            yield
        self.policy.zero_grad(set_to_none=False)


def _unrouted(episode: Episode) -> Episode:
    rest = [{name: values for name, values in own.columns.items() if name != EXPERTS} for own in episode.sequences]
    return replace(
        episode, sequences=tuple(replace(s, columns=c) for s, c in zip(episode.sequences, rest, strict=True))
    )
