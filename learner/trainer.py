"""One optimiser step on one batch of groups. Every rank makes the same calls, and only the first has groups."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from common.errors import SuspectGapError
from common.groups import GroupId
from common.messages import Gap, Likelihood, StepResult
from common.model.lora import use_lean_lora
from common.model.source import OPTIMIZER_SUFFIX
from common.model.weight_files import digest
from common.store import RunStore
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group
from learner import guard
from learner.io import checkpoints, weights
from learner.model.arithmetic import Work, peak_flops
from learner.model.packing import WeightedEpisode
from learner.model.policy import Policy
from learner.model.sharding import ALONE, Ranks
from learner.model.trainable import Loader, trainable_copy
from learner.objectives import policy_gradient
from learner.objectives.advantages import with_advantages
from learner.objectives.losses import Totals
from learner.objectives.policy_gradient import Findings
from learner.objectives.supervised import likelihood
from learner.optimizer import Optimizer
from learner.settings import LearnerSettings


@dataclass
class _Early:
    """What has been done of a step that is not whole yet."""

    groups: set[GroupId] = field(default_factory=set)
    parts: list[Findings] = field(default_factory=list)
    seconds: float = 0


class Trainer:
    def __init__(
        self,
        settings: LearnerSettings,
        tokenizer: FrozenTokenizer,
        device: str,
        resume: Path | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        tokenizer.verify()
        self.settings, self.tokenizer, self.ranks = settings, tokenizer, ranks
        source, train, self._start = settings.source, settings.train, RunStore(settings.run.dir).start
        precision = source.model.compute_dtype(device)
        self.dtype: torch.dtype = getattr(torch, precision)
        self.gap_limit = guard.limit_for(precision, settings.max_gap)
        self._suspect_gaps: list[np.ndarray] = []
        self._early = _Early()
        self._base = ranks.gather("" if ranks.index else source.verify() or digest(source.base))[0]
        self.version = checkpoints.verify(resume, tokenizer, self._base, ranks) if resume else 0

        loader = Loader(settings, tokenizer, self.dtype, device, ranks.count > 1)
        has_reference = train.kl_coef and not settings.is_supervised
        if has_reference and resume:
            checkpoints.verify(self._start, tokenizer, self._base, ranks)
        model = loader.load(self._start if has_reference and resume else resume)
        # The KL term's reference: what trains, as it was when the stage began.
        self._reference = trainable_copy(model, ranks, device) if has_reference else {}
        if has_reference and resume:
            model = model if source.model.lora else None  # so that two whole models never share the device
            model = loader.load(resume, model)
        use_lean_lora(model)

        top_k = settings.distill.top_k_needed if settings.distill else None
        self.policy = Policy(model, tokenizer.id_count, settings.temperature, self.dtype, ranks, device, top_k)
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
        self._early.parts += self._findings(groups, Totals(episodes * limit, episodes, limit))
        self._early.groups.update(group.id for group in groups)
        self._early.seconds += self._since(started)

    def step(self, groups: Sequence[Group]) -> StepResult:
        """A result with a suspicion is not applied yet: `settle` ends that step."""
        started = time.perf_counter()
        result = self._imitate(groups) if self.settings.is_supervised else self._reinforce(groups)
        seconds, work = self._since(started) + self._early.seconds, sum(self.ranks.gather(self.policy.work), Work())
        self._early, self.policy.work = _Early(), Work()
        figures = {**result.figures, "computed_tokens": work.tokens}
        if self.policy.device.type == "cuda" and (peak := peak_flops(torch.cuda.get_device_name())):
            figures["learner/share_of_peak"] = work.flops / (seconds * peak * self.ranks.count)
        result = replace(result, figures=figures, seconds={"forward_backward": seconds})
        return result if result.suspicion else self.settle(result)

    def settle(self, result: StepResult) -> StepResult:
        """Applies the step's gradient, or drops it if the result says that the step is skipped."""
        started = time.perf_counter()
        if result.skipped:
            self.policy.zero_grad(set_to_none=False)
        applied = {} if result.skipped else self.optimizer.step(self.version + 1)
        self.version += 1
        seconds = {**result.seconds, "optimizer": self._since(started)}
        return replace(result, figures={**result.figures, **applied}, seconds=seconds, suspicion=None)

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
        totals, skipped = self.ranks.gather(policy_gradient.totals_of(groups, self.settings))[0]
        if skipped:
            self._early.parts.clear()
        elif self._early.parts and self.settings.train.divides_by_tokens:
            self._scale_early(self.settings.episodes * self.settings.max_sampled / totals.tokens)
        result = self.backward([] if skipped else [g for g in groups if g.id not in self._early.groups], totals)
        staleness = {"staleness/mean": float(lags.mean()), "staleness/max": int(lags.max())} if len(lags) else {}
        return replace(result, figures={**result.figures, **staleness}, skipped=skipped)

    def _scale_early(self, factor: float) -> None:
        for gradient in (weight.grad for weight in self.policy.parameters() if weight.grad is not None):
            gradient.mul_(factor)
        for part in self._early.parts:
            part.loss *= factor

    def _findings(self, groups: Sequence[Group], totals: Totals) -> list[Findings]:
        train = self.settings.train
        batches = self.policy.micro_batches(with_advantages(groups, train), train.micro_batch_tokens)
        own = policy_gradient.accumulate(self.policy, batches, totals, self.settings, self.version, self._reference)
        return list(chain(*self.ranks.gather(own)))

    def backward(self, groups: Sequence[Group], totals: Totals) -> StepResult:
        """Accumulates the policy gradient, and has the guard judge the logprobs that it came from."""
        parts = self._early.parts + self._findings(groups, totals)
        gaps, tokens = [part.gaps for part in parts], sum(part.tokens for part in parts)
        names = parts[0].sums if parts else ()
        figures = {name: sum(part.sums[name] for part in parts) / tokens for name in names}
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
        episodes = [[WeightedEpisode(episode, 0) for episode in group.episodes] for group in groups]
        batches = self.policy.micro_batches(episodes, self.settings.train.micro_batch_tokens)
        own = [guard.gaps(logprobs, batch.columns, self.version) for batch, (logprobs, *_) in self.policy.run(batches)]
        gaps = list(chain(*self.ranks.gather(own)))
        return guard.judge(gaps, self.gap_limit, f"the probe of {sampler} after step {self.version}")

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> Likelihood:
        return likelihood(self.policy, groups, self.tokenizer.tags, self.settings.train.micro_batch_tokens)

    def export(self) -> weights.Files:
        return weights.for_engines(self.policy.model, self.dtype)

    def save(self, folder: Path) -> None:
        state = weights.in_files(self.optimizer.state(), "optimizer", OPTIMIZER_SUFFIX)
        files = chain(weights.for_checkpoint(self.policy.model), state)
        checkpoints.save(folder, self.version, files, self.tokenizer, self._base, self.ranks)

    def save_start(self) -> None:
        """An adapter's start is small and always kept. That of all weights is kept only as a KL reference."""
        if self.settings.source.model.lora or self._reference:
            files = weights.for_checkpoint(self.policy.model)
            checkpoints.save(self._start, 0, files, self.tokenizer, self._base, self.ranks)
