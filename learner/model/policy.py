"""The logprobs of sampled tokens under a model: the backbone on a micro-batch, then the head in chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from common.errors import InputError
from common.model.attention import current_layout, using
from common.model.distribution import Distribution, chunk_tokens
from common.model.layouts import PackedLayout, adopt_layouts, count_mixers, same_logprobs
from common.model.loading import Model, without_wrapper
from common.model.routing import Replay, current_routing, follow_routing, routed_by
from common.model.vision import VisionTower, decoder_modules
from common.trajectory import EXPERTS, KEPT_COLUMNS, Episode, TokenSequence
from learner.model import kernels
from learner.model.arithmetic import Arithmetic, Work
from learner.model.head import Scorer, as_sampled, padded_sets, score_chunk
from learner.model.packing import PackedBatch, WeightedEpisode, pack, pad
from learner.model.sharding import ALONE, Ranks

FUSED_TRIAL = 16, 120  # rows and their length: kernels are tuned for the size that they first see

T = TypeVar("T")
Objective = Callable[[PackedBatch, tuple[Tensor, ...]], tuple[Tensor, T]]  # from `forward` to a loss, and findings


class Policy(torch.nn.Module):
    """With several ranks it is FSDP2's root, so the head runs while its weights are gathered."""

    def __init__(
        self,
        model: Model,
        id_count: int,
        temperature: float,
        dtype: torch.dtype,
        ranks: Ranks = ALONE,
        device: str = "",
        top_k: int | None = None,
        takes_images: bool = False,
    ) -> None:
        super().__init__()
        self.model: Model = model
        self.dtype, self.ranks = dtype, ranks
        self._arithmetic, self.work = Arithmetic(model), Work()  # this rank's, since the trainer last took it
        follow_routing(model)
        self.rerouted: WeakKeyDictionary[PackedBatch, Tensor] = WeakKeyDictionary()  # `Replay.rerouted` of each
        # Ranks see different numbers of images, so a tower's layers must not each be gathered on their own.
        modules = decoder_modules(model) if takes_images else set(model.modules())
        layers = [m for m in model.modules() if m in modules and isinstance(m, GradientCheckpointingLayer)]
        self._tower = VisionTower(model) if takes_images else None
        if ranks.count > 1:
            ranks.shard(self, layers, device, dtype)
            register_fsdp_forward_method(self, "_compare_with_own_forward")
        self.device: torch.device = model.device
        self.distribution = Distribution.of(model, id_count, temperature, top_k)
        head = model.get_output_embeddings().weight
        self.chunk_tokens = chunk_tokens(self.device.type, len(head), head.requires_grad)
        self._layout: type[PackedLayout] = PackedLayout
        self._score: Scorer = self.distribution.score
        self._layers = {layer: layer.forward for layer in layers}
        self._compiles_layers = False
        self._lanes: ThreadPoolExecutor | None = None
        with torch.no_grad():
            self.why_unshared = self._compare_with_own_forward(6)  # FSDP2 in torch 2.11 needs an argument
        if takes_images and self.why_unshared:
            raise InputError(f"model.name: this model cannot be given images, as {self.why_unshared}")

    def checkpoint_layers(self) -> None:
        """Recomputes each layer in the backward pass. transformers' own switch needs train mode, and so dropout."""
        if not self._layers:
            raise InputError("this architecture has no layers to checkpoint; set train.gradient_checkpointing: false")
        self._run_layers(is_recomputed=True)

    def fuse_kernels(self) -> str | None:
        """Returns why they, or the layers' alone, cannot be used. It must precede `checkpoint_layers`."""
        config = self.model.config.get_text_config()
        # The ranks try the model together, so first they must all have got that far.
        reasons = self.ranks.gather(kernels.why_unusable(config, self.distribution, self.dtype, self.device))
        if reason := next(filter(None, reasons), None):
            return reason
        group = self._trial(*FUSED_TRIAL)[1]
        [batch] = self._lay_out([group], math.prod(FUSED_TRIAL))
        with torch.no_grad():
            expected = self(batch)[0]

        def why_wrong(compiles_layers: bool) -> str | None:
            """Every kind of pass is compiled now, so that a failure cannot wait for the first step or probe."""
            self._compiles_layers = compiles_layers
            self._run_layers(is_recomputed=True)
            try:
                logprobs = self(batch)[0]
                logprobs.sum().backward()
                with torch.no_grad():
                    agrees = all(self._agree(found, expected) for found in (logprobs, self(batch)[0]))
                return None if agrees else "the model's logprobs differ with them"
            except Exception as error:  # the model may ask for more: sinks, a window, narrower values
                if isinstance(self, FSDPModule):  # or the optimiser would be given the gathered copies of the weights
                    self.reset_iter_state()
                return kernels.described(error)
            finally:
                self.zero_grad()

        self._layout, self._score = kernels.FlexLayout, partial(kernels.compiled_score, self.distribution)
        # A recurrent layer loops over the sequence, which the compiler would unroll for each length.
        reason = why_wrong(compiles_layers=not (self.why_unshared or count_mixers(self.model)))
        if reason and not why_wrong(compiles_layers=False):
            reason = f"for its layers alone, {reason}"
        elif reason:
            self._layout, self._score = PackedLayout, self.distribution.score
        self._run_layers(is_recomputed=False)
        return reason

    @property
    def is_fused(self) -> bool:
        return self._layout is not PackedLayout

    @contextmanager
    def unfused(self) -> Iterator[None]:
        """For passes without gradients."""
        layout, score, forwards = self._layout, self._score, {layer: layer.forward for layer in self._layers}
        self._layout, self._score = PackedLayout, self.distribution.score
        for layer, own in self._layers.items():
            layer.forward = own
        yield
        self._layout, self._score = layout, score
        for layer, forward in forwards.items():
            layer.forward = forward

    def micro_batches(self, groups: Sequence[Sequence[WeightedEpisode]], budget: int) -> list[PackedBatch | None]:
        """This rank's share of the first rank's groups. All get equally many, so some may be None."""
        count = self.ranks.count
        batches = self._lay_out(groups, budget, count)
        # Ranks wait for each other in every layer, so those that run together should be equally long.
        ordered: list[PackedBatch | None] = [*sorted(batches, key=lambda batch: -batch.input_ids.size)]
        ordered += [None] * (-len(ordered) % count)
        return self.ranks.scatter([ordered[rank::count] for rank in range(count)])

    def run(self, batches: Sequence[PackedBatch | None]) -> Iterator[tuple[PackedBatch, tuple[Tensor, ...]]]:
        """Each batch with its `forward`. The caller runs any backward pass before it takes the next."""
        for batch in batches:
            if batch:
                yield batch, self(batch)
                continue
            # The other ranks need this one's shards, and it needs their gradients.
            [filler] = self._lay_out([_group(np.zeros((1, 3), np.int64), 2)], 2)
            if (logprobs := self(filler)[0]).requires_grad:
                (logprobs.sum() * 0).backward()

    def descend(self, batches: Sequence[PackedBatch | None], objective: Objective[T]) -> list[T]:
        """Adds the gradient of each batch's loss to the weights', and returns what else the objective gave."""
        self.work = sum(map(self._arithmetic.of, filter(None, batches)), self.work)
        weights = [weight for weight in self.parameters() if weight.requires_grad]

        def apart(batch: PackedBatch) -> tuple[T, Sequence[Tensor | None]]:
            loss, result = objective(batch, self(batch))
            return result, torch.autograd.grad(loss, weights, allow_unused=True)

        results, left = [], list(batches)
        while self._lanes and len(left) > 1 and left[0] and left[1] and _are_alike(left[0], left[1]):
            for result, gradients in list(self._lanes.map(apart, [left.pop(0), left.pop(0)])):
                results.append(result)
                for weight, gradient in zip(weights, gradients, strict=True):  # in order, so that the bits repeat
                    if gradient is not None:
                        weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        for batch, outputs in self.run(left):
            loss, result = objective(batch, outputs)
            loss.backward()
            results.append(result)
            del outputs, loss  # what is left of their graph would lie among the next one's activations
        return results

    def use_two_lanes(self) -> None:
        """On a CPU, two micro-batches with half of the threads each are done sooner than one after the other."""
        if (threads := torch.get_num_threads()) % 2 == 0:
            self._lanes = ThreadPoolExecutor(2, "lane", torch.set_num_threads, (threads // 2,))

    def forward(self, batch: PackedBatch) -> tuple[Tensor, ...]:
        """`Distribution.score` of the batch's n sampled tokens, as `as_sampled` changes it for the batch's columns."""
        on_device, columns = partial(torch.as_tensor, device=self.device), batch.columns
        input_ids, sources, targets = map(on_device, (batch.input_ids, batch.sources, batch.targets))
        kept = on_device(padded_sets(*(columns[name] for name in KEPT_COLUMNS))) if "kept_ids" in columns else None
        top = on_device(columns["top_ids"]).long() if "top_ids" in columns else None
        only_first = not self.distribution.top_k and top is None
        layout = self._layout(batch.segments, self.device) if batch.segments else None
        packing: dict[str, object] = {"position_ids": layout.positions} if layout else {}
        replay = None
        if EXPERTS in columns:
            replay = Replay(batch.sources[batch.replayed], columns[EXPERTS][batch.replayed], self.device)
        with self._autocast(), using(layout), routed_by(replay):
            if batch.images:
                assert self._tower and layout
                positions = self._tower.positions(layout.tree.positions, layout.tree.ends, batch.images)
                packing = self._tower.inputs(input_ids, [(at, own, slice(None)) for at, own in batch.images.items()])
                packing["position_ids"] = on_device(positions[:, None]).squeeze(0)
            output = without_wrapper(self.model).base_model(input_ids=input_ids, use_cache=False, **packing)
            hidden = output.last_hidden_state.flatten(0, 1).index_select(0, sources)  # [n, hidden]
            count = -(-len(hidden) // self.chunk_tokens)
            parts = hidden.chunk(count)
            sets = ([None] * len(parts) if ids is None else ids.chunk(count) for ids in (kept, top))
            chunks = [
                score_chunk(self.model, as_sampled(self.distribution, self._score, *ids), part, own, only_first)
                for part, own, *ids in zip(parts, targets.chunk(count), *sets, strict=True)
            ]
        if replay and replay.is_used:
            self.rerouted[batch] = replay.rerouted
        return tuple(map(torch.cat, zip(*chunks, strict=True)))

    def _autocast(self) -> torch.autocast:
        # Its cache would hold a second copy of every weight that trains.
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16, cache_enabled=False)

    def _run_layers(self, is_recomputed: bool) -> None:
        for layer, own in self._layers.items():
            forward = kernels.compiled_layer(layer) if self._compiles_layers else own
            layer.forward = partial(_recomputed, forward) if is_recomputed else forward

    def _lay_out(self, groups: Sequence[Sequence[WeightedEpisode]], budget: int, ranks: int = 1) -> list[PackedBatch]:
        return (pad if self.why_unshared else pack)(groups, budget, ranks)

    def _trial(self, rows: int, length: int) -> tuple[np.ndarray, list[WeightedEpisode]]:
        """Random rows whose first half is their prompt."""
        ids = np.random.default_rng(0).integers(self.distribution.id_count, size=(rows, length))
        ids[:, : length // 2], ids[:, length // 2] = ids[0, : length // 2], np.arange(rows)
        return ids, _group(ids, length // 2)

    def _agree(self, found: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> bool:
        weight = min(self.distribution.temperature, 1)  # a low one magnifies rounding, which is not being tested
        return all(self.ranks.gather(same_logprobs(found * weight, expected * weight, dtype or self.dtype)))

    def _compare_with_own_forward(self, prefix: int) -> str | None:
        """Checks the head, and adopts shared prefixes if they are right. Otherwise returns why they are not."""
        ids, group = self._trial(6, 2 * prefix)
        inputs = torch.as_tensor(ids, device=self.device)
        with self._autocast():
            logits = self.model(input_ids=inputs, use_cache=False).logits[:, prefix - 1 : -1].float()
        expected = self.distribution.normalise(logits).gather(2, inputs[:, prefix:, None]).flatten()

        def packed(ids: np.ndarray) -> Tensor:
            return self.forward(pack([_group(ids, prefix)], ids.size)[0])[0]

        def shares_rightly() -> bool:
            """Rounding in bf16 hides a small leak between rows, so another first answer must not change the others."""
            found, other = packed(ids), ids.copy()
            other[0, prefix + 1 :] = ids[0, 1:prefix]  # its first token keeps its place in the tree
            # Equal shapes round alike, but an expert's shapes depend on every token.
            has_experts = getattr(self.model.config.get_text_config(), "num_experts_per_tok", None)
            dtype = self.dtype if has_experts else torch.float32
            return self._agree(found, expected) and self._agree(packed(other)[prefix:], found[prefix:], dtype)

        if not self._agree(self.forward(pad([group], ids.size)[0])[0], expected):
            raise InputError(
                f"model.name: {self.model.config.model_type} models change their logits in a way that the learner "
                "does not know, so its logprobs would be wrong. This architecture is not supported"
            )
        with self._autocast():
            return adopt_layouts(without_wrapper(self.model), shares_rightly)


def _are_alike(longer: PackedBatch, shorter: PackedBatch) -> bool:
    return shorter.input_ids.size > 0.75 * longer.input_ids.size


def _group(ids: np.ndarray, prompt: int) -> list[WeightedEpisode]:
    return [WeightedEpisode(Episode((TokenSequence(row, np.arange(len(row)) >= prompt),)), 0) for row in ids]


def _recomputed(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Keeps only the inputs, and calls the function again, under the same layout and routing, in the backward pass."""
    layout, routing = current_layout.get(), current_routing.get()

    def call(*args: object) -> Any:
        with using(layout), routed_by(routing):
            return function(*args, **kwargs)

    return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)
