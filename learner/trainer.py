"""One step on one batch of groups. Every rank makes the same calls, and only the first has groups."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from common.errors import GapError, RunError, SuspectGapError
from common.groups import GroupId
from common.messages import Gap, Likelihood, StepResult
from common.model.lora import use_lean_lora
from common.model.manifest import Manifest
from common.model.source import OPTIMIZER_SUFFIX
from common.model.weight_files import digest
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group
from common.urls import Location
from learner import guard
from learner.causes import Rescorer
from learner.io import checkpoints, weights
from learner.io.writer import Writer
from learner.model.arithmetic import Work, peak_flops
from learner.model.packing import WeightedEpisode
from learner.model.policy import Policy
from learner.model.sharding import ALONE, Ranks
from learner.model.trainable import Loader, trainable_copy
from learner.objectives import own, policy_gradient
from learner.objectives.advantages import with_advantages
from learner.objectives.policy_gradient import Findings
from learner.objectives.supervised import likelihood
from learner.objectives.tokens import Totals
from learner.optimizer import Optimizer
from learner.settings import LearnerSettings

Weighted = list[list[WeightedEpisode]]  # by group
MOVED = -1  # in place of the weights' version, once an update within the step has made them differ from any sampler's


@dataclass
class _Step:
    """What has been done of the step under way, and what is left."""

    advantages: dict[GroupId, list[float]] = field(default_factory=dict)  # of the groups that it has begun on
    parts: list[Findings] = field(default_factory=list)
    minibatches: list[tuple[Weighted, Totals]] = field(default_factory=list)  # after the first
    seconds: float = 0


class Trainer:
    def __init__(
        self,
        settings: LearnerSettings,
        tokenizer: FrozenTokenizer,
        device: str,
        resume: Location | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        tokenizer.verify()
        self.settings, self.tokenizer, self.ranks = settings, tokenizer, ranks
        source, self._store = settings.source, RunStore(settings.run.dir)
        precision = source.model.compute_dtype(device)
        self.dtype: torch.dtype = getattr(torch, precision)
        self.gap_limit = guard.limit_for(precision, settings.max_gap)
        self._suspect_gaps: list[np.ndarray] = []
        self._step, self._own = _Step(), own.load(settings.code)
        self.advantages: dict[GroupId, list[float]] = {}  # of the last step's episodes, for the archive
        self._base = ranks.gather("" if ranks.index else source.verify() or digest(source.base))[0]
        has_reference = bool(settings.train.kl_coef and not settings.is_supervised)
        with (
            checkpoints.on_this_node(resume, ranks) as saved,
            checkpoints.on_this_node(self._store.start if has_reference and resume else None, ranks) as start,
        ):
            self._load(saved, start, has_reference, device)

    def _load(self, resume: Path | None, start: Path | None, has_reference: bool, device: str) -> None:
        settings, tokenizer, ranks = self.settings, self.tokenizer, self.ranks
        source, train = settings.source, settings.train
        self.version = checkpoints.verify(resume, tokenizer, self._base, ranks) if resume else 0
        if start:
            checkpoints.verify(start, tokenizer, self._base, ranks)
        loader = Loader(settings, tokenizer, self.dtype, device, ranks)
        model = loader.load(start or resume)
        # The KL term's reference: what trains, as it was when the stage began.
        self._reference = trainable_copy(model, ranks, device) if has_reference else {}
        if start:
            model = model if source.model.lora else None  # so that two whole models never share the device
            model = loader.load(resume, model)
        use_lean_lora(model)

        top_k = settings.distill.top_k_needed if settings.distill else None
        self.policy = Policy(
            model, tokenizer.id_count, settings.temperature, self.dtype, ranks, device, top_k, tokenizer.takes_images
        )
        self.warnings = []
        if reason := self.policy.why_unshared:
            self.warnings.append(f"this model cannot share a prompt between rows, so each repeats it: {reason}")
        if device == "cuda" and train.fused_kernels and (reason := self.policy.fuse_kernels()):
            self.warnings.append(f"the learner's fused kernels cannot be used, so it takes slower ones: {reason}")
        if device == "cpu" and ranks.count == 1 and source.model.lora:  # each lane has a gradient of its own
            self.policy.use_two_lanes()
        if train.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self.optimizer = Optimizer(model, train, tokenizer.row_ids, ranks)
        if resume:
            self.optimizer.load_state(sorted(resume.glob(f"*{OPTIMIZER_SUFFIX}")))

    def accumulate(self, groups: Sequence[Group]) -> None:
        """Starts on some of the coming step's groups. Its tokens are not counted yet, so their limit stands in."""
        started, episodes, limit = time.perf_counter(), self.settings.episodes, self.settings.max_sampled
        guard.lags(groups, self.version, self.settings.train.max_staleness)
        self._step.parts += self._findings(self._weigh(groups), Totals(episodes * limit, episodes, limit), self.version)
        self._step.seconds += self._since(started)

    def step(self, groups: Sequence[Group]) -> StepResult:
        """A result with a suspicion is not applied yet: `settle` ends that step."""
        started = time.perf_counter()
        result = self._imitate(groups) if self.settings.is_supervised else self._reinforce(groups)
        self._step.seconds += self._since(started)
        return result if result.suspicion else self.settle(result)

    def settle(self, result: StepResult) -> StepResult:
        """Applies the gradient and trains any further minibatches, unless the result says that the step is skipped."""
        started, step, earlier = time.perf_counter(), self._step, self._step.seconds
        self._step, self.advantages = _Step(), step.advantages
        if result.skipped:
            self.policy.zero_grad(set_to_none=False)
        updates = [] if result.skipped else [self.optimizer.step(self.version + 1)]
        updates += [] if result.skipped else self._later_updates(step)
        if len(updates) > 1:
            loss, tokens = sum(part.loss for part in step.parts) / len(updates), sum(part.tokens for part in step.parts)
            result = replace(result, loss=loss, trained_tokens=tokens)
        self.version += 1

        work, self.policy.work = sum(self.ranks.gather(self.policy.work), Work()), Work()
        figures = {**result.figures, **policy_gradient.means_of(step.parts), "computed_tokens": work.tokens}
        figures |= {name: fmean(update[name] for update in updates) for name in (updates[0] if updates else ())}
        if self.policy.device.type == "cuda" and (peak := peak_flops(torch.cuda.get_device_name())):
            figures["learner/share_of_peak"] = work.flops / (step.seconds * peak * self.ranks.count)
        seconds = {"forward_backward": step.seconds, "optimizer": self._since(started) - (step.seconds - earlier)}
        return replace(result, figures=figures, seconds=seconds, suspicion=None)

    def _later_updates(self, step: _Step) -> Iterator[dict[str, float]]:
        for weighted, totals in step.minibatches:
            started = time.perf_counter()
            try:
                step.parts += self._findings(weighted, totals, MOVED)
                step.seconds += self._since(started)
                yield self.optimizer.step(self.version + 1)
            except (RunError, torch.OutOfMemoryError) as error:
                note = f"If step {self.version} is saved now, its weights include this step's earlier minibatches"
                raise type(error)(f"{error}\n{note}") from None

    def _since(self, started: float) -> float:
        if self.policy.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    def _imitate(self, groups: Sequence[Group]) -> StepResult:
        found = likelihood(self.policy, groups, self.tokenizer.tags, self.settings.train.micro_batch_tokens)
        tokens = sum(episode.tokens for group in groups for episode in group.episodes)
        return StepResult(found.loss / found.tokens, found.tokens, found.metrics(self.tokenizer.tags), tokens)

    def _reinforce(self, groups: Sequence[Group]) -> StepResult:
        lags = guard.lags(groups, self.version, self.settings.train.max_staleness)
        step, (totals, skipped), count = self._step, self._totals(groups), self.settings.train.minibatches
        if skipped:
            step.parts.clear()
        elif step.parts and self.settings.train.divides_by_tokens:
            self._scale_early(self.settings.episodes * self.settings.max_sampled / totals.tokens)
        weighted = self._weigh([] if skipped else [group for group in groups if group.id not in step.advantages])
        if count > 1:  # the advantages are fixed first, and the guard judges only what precedes any update
            cuts = [-(-len(groups) * index // count) for index in range(count + 1)]  # a mixture's tasks take turns
            parts = [slice(*ends) for ends in pairwise(cuts)]
            (weighted, totals), *step.minibatches = [(weighted[part], self._totals(groups[part])[0]) for part in parts]
        step.parts += self._findings(weighted, totals, self.version)
        with self._explaining(groups):
            result = self._judged(step.parts)
        staleness = {"staleness/mean": float(lags.mean()), "staleness/max": int(lags.max())} if len(lags) else {}
        return replace(result, figures={**result.figures, **staleness}, skipped=skipped)

    def _totals(self, groups: Sequence[Group]) -> tuple[Totals, str | None]:
        return self.ranks.gather(policy_gradient.totals_of(groups, self.settings))[0]

    def _scale_early(self, factor: float) -> None:
        for gradient in (weight.grad for weight in self.policy.parameters() if weight.grad is not None):
            gradient.mul_(factor)
        for part in self._step.parts:
            part.loss *= factor

    def _weigh(self, groups: Sequence[Group]) -> Weighted:
        """The episodes that add to the gradient."""
        weighted = with_advantages(groups, self.settings.train, self.settings.weights, self._own.get("advantage"))
        for group, episodes in zip(groups, weighted, strict=True):
            self._step.advantages[group.id] = [float(np.mean(episode.advantage)) for episode in episodes]
        return [[e for e in episodes if policy_gradient.adds_to_gradient(e, self.settings)] for episodes in weighted]

    def _findings(self, weighted: Weighted, totals: Totals, version: int) -> list[Findings]:
        batches, loss = (
            self.policy.micro_batches(weighted, self.settings.train.micro_batch_tokens),
            self._own.get("loss"),
        )
        found = policy_gradient.accumulate(self.policy, batches, totals, self.settings, version, self._reference, loss)
        return list(chain(*self.ranks.gather(found)))

    def backward(self, groups: Sequence[Group], totals: Totals) -> StepResult:
        """Accumulates the policy gradient of these groups, outside of any step."""
        result = self._judged(self._findings(self._weigh(groups), totals, self.version))
        self._step = _Step()
        return result

    def _judged(self, parts: Sequence[Findings]) -> StepResult:
        """Has the guard judge the logprobs that the gradient came from."""
        gaps, tokens = [part.gaps for part in parts], sum(part.tokens for part in parts)
        figures = policy_gradient.means_of(parts)
        figures["sampling/logp_difference_limit"] = self.gap_limit.mean
        result = StepResult(sum(part.loss for part in parts), tokens, figures, gap=guard.measure(gaps))
        try:
            guard.judge(gaps, self.gap_limit, f"step {self.version + 1}")
        except SuspectGapError as error:
            self._suspect_gaps += gaps  # of steps in a row, which together may have enough tokens to tell
            with suppress(SuspectGapError):
                guard.judge(self._suspect_gaps, self.gap_limit, f"the steps up to {self.version + 1}")
            return replace(result, suspicion=str(error))
        if any(map(len, gaps)):
            self._suspect_gaps = []
        return result

    @torch.no_grad()
    def probe(self, groups: Sequence[Group], sampler: str) -> Gap:
        """Judges the logprob gap on tokens that were sampled for nothing else."""
        guard.lags(groups, self.version, 0)
        with self._explaining(groups) as scorer:
            return guard.judge(scorer.gaps(), self.gap_limit, f"the probe of {sampler} after step {self.version}")

    @contextmanager
    def _explaining(self, groups: Sequence[Group]) -> Iterator[Rescorer]:
        scorer = Rescorer(self.policy, self.optimizer, groups, self.version, self.settings.train.micro_batch_tokens)
        try:
            yield scorer
        except SuspectGapError:
            raise
        except GapError as error:
            raise GapError(f"{error}\n{scorer.explain(self.gap_limit)}") from None

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> Likelihood:
        return likelihood(self.policy, groups, self.tokenizer.tags, self.settings.train.micro_batch_tokens)

    def export(self) -> weights.Files:
        return weights.for_engines(self.policy.model, self.dtype)

    def snapshot(self, folder: Location, writer: Writer, with_optimizer: bool = True) -> checkpoints.Share:
        """Training may go on once it returns. The checkpoint counts when all shares are written and it is committed."""
        state = weights.in_files(self.optimizer.state(), "optimizer", OPTIMIZER_SUFFIX) if with_optimizer else ()
        files = chain(weights.for_checkpoint(self.policy.model), state, self.tokenizer.files().items())
        manifest = Manifest(
            self.version, self.tokenizer.fingerprint, self._base, self.settings.source.base.quantization
        )
        return checkpoints.write(folder, manifest, files, self.ranks, writer)

    def save(self, folder: Location, with_optimizer: bool = True) -> None:
        share = self.snapshot(folder, Writer(), with_optimizer)
        hashes = self.ranks.gather(share.written())
        if not self.ranks.index:
            self._store.commit(folder, share.manifest.with_hashes(hashes))

    def save_start(self) -> None:
        """An adapter's start is small and always kept. That of all weights is kept only as a KL reference."""
        if self.settings.source.model.lora or self._reference:
            self.save(self._store.start, with_optimizer=False)
