"""One optimiser step on one batch of groups. Every rank makes the same calls, and only the first has groups."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from common.config import Config
from common.errors import SuspectGapError
from common.messages import Likelihood, StepResult
from common.model.lora import use_lean_lora
from common.model.source import OPTIMIZER_SUFFIX, Source
from common.model.weight_files import digest
from common.run_layout import start_path
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import Group
from learner import guard
from learner.io import checkpoints
from learner.io import weights as export
from learner.model.packing import WeightedEpisode
from learner.model.policy import Policy
from learner.model.sharding import ALONE, Ranks
from learner.model.trainable import Loader, trainable_copy
from learner.objectives import policy_gradient as reinforce
from learner.objectives.losses import Totals
from learner.objectives.supervised import likelihood
from learner.optimizer import Optimizer


class Trainer:
    def __init__(
        self,
        config: Config,
        tokenizer: FrozenTokenizer,
        device: str,
        max_length: int,
        resume: Path | None = None,
        supervised: bool = False,
        ranks: Ranks = ALONE,
    ) -> None:
        tokenizer.verify()
        self.config, self.tokenizer, self.ranks, self._supervised = config, tokenizer, ranks, supervised
        precision = config.model.compute_dtype(device)
        self.dtype: torch.dtype = getattr(torch, precision)
        self.gap_limit = guard.limit_for(precision, config.guard.max_logprob_gap)
        source = Source.of(config.model)
        self._base = digest(source.base)
        source.verify(self._base)
        loader = Loader(source, tokenizer, self.dtype, device, ranks.count > 1, max_length, config.run.seed)

        # The KL term's reference: what trains, as it was when the stage began.
        self._reference: dict[str, torch.Tensor] = {}
        has_reference = config.train.kl_coef and not supervised
        if has_reference and resume:
            checkpoints.verify(start_path(config.run.dir), tokenizer, self._base, ranks)
            self._reference = trainable_copy(loader.load(start_path(config.run.dir)), ranks, device)
        self.version = checkpoints.verify(resume, tokenizer, self._base, ranks) if resume else 0
        model = loader.load(resume)
        if has_reference and not resume:
            self._reference = trainable_copy(model, ranks, device)
        use_lean_lora(model)

        temperature = 1 if supervised else config.rollout.temperature
        ranked = config.distill.top_k_needed if config.teacher else None
        self.policy = Policy(model, tokenizer.id_count, temperature, self.dtype, ranks, device, ranked)
        self.warnings = []
        if reason := self.policy.why_unshared:
            self.warnings.append(f"this model cannot share a prompt between rows, so each repeats it: {reason}")
        if device == "cuda" and config.train.fused_kernels and (reason := self.policy.fuse_kernels()):
            self.warnings.append(f"the learner's fused kernels cannot be used, so it takes slower ones: {reason}")
        if config.train.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self.optimizer = Optimizer(model, config.train, tokenizer.row_ids, ranks)
        if resume:
            self.optimizer.load_state(sorted(resume.glob(f"*{OPTIMIZER_SUFFIX}")))

    def step(self, groups: Sequence[Group]) -> StepResult:
        """A result with a suspicion is not applied yet: `settle` ends that step."""
        started = time.perf_counter()
        result = self._imitate(groups) if self._supervised else self._reinforce(groups)
        result = replace(result, metrics=result.metrics | {"time/forward_backward": time.perf_counter() - started})
        return result if result.suspicion else self.settle(result)

    def settle(self, result: StepResult) -> StepResult:
        """Applies the step's gradient, or drops it if the result says that the step is skipped."""
        started = time.perf_counter()
        self.version += 1
        if result.skipped:
            self.policy.zero_grad(set_to_none=False)
        applied = {} if result.skipped else self.optimizer.step(self.version)
        if self.policy.device.type == "cuda":
            torch.cuda.synchronize()
        return StepResult(result.metrics | applied | {"time/optimizer": time.perf_counter() - started}, result.skipped)

    def _imitate(self, groups: Sequence[Group]) -> StepResult:
        found = likelihood(self.policy, groups, self.tokenizer.tags, self.config.train.micro_batch_tokens)
        tokens = sum(len(row.token_ids) for group in groups for episode in group.episodes for row in episode.rows)
        return StepResult(found.metrics() | {"trained_tokens": found.tokens, "num_tokens": tokens})

    def _reinforce(self, groups: Sequence[Group]) -> StepResult:
        lags = reinforce.lags(groups, self.version, self.config.train.max_staleness)
        totals, skipped = self.ranks.gather(reinforce.totals_of(groups, self.config))[0]
        staleness = {"staleness/mean": float(lags.mean()), "staleness/max": int(lags.max())} if len(lags) else {}
        metrics, gaps = self._accumulate([] if skipped else groups, totals)
        try:
            guard.judge(gaps, self.gap_limit, f"step {self.version + 1}")
        except SuspectGapError as error:
            return StepResult(metrics | staleness, suspicion=str(error))
        return StepResult(metrics | staleness, skipped)

    def backward(self, groups: Sequence[Group], totals: Totals) -> dict[str, float | None]:
        """Accumulates the gradient, and applies nothing."""
        metrics, gaps = self._accumulate(groups, totals)
        guard.judge(gaps, self.gap_limit, f"step {self.version + 1}")
        return metrics

    def _accumulate(self, groups: Sequence[Group], totals: Totals) -> tuple[dict[str, float | None], list[np.ndarray]]:
        """The metrics, and the logprob gaps of all ranks."""
        train = self.config.train
        batches = self.policy.micro_batches(reinforce.examples_of(groups, train), train.micro_batch_tokens)
        parts = self.ranks.gather(
            reinforce.accumulate(self.policy, batches, totals, self.config, self.version, self._reference)
        )
        gaps = [gaps for part in parts for gaps in part.gaps]
        tokens = sum(part.tokens for part in parts)
        return {
            "loss": sum(part.loss for part in parts),
            "trained_tokens": tokens,
            **{name: sum(part.sums[name] for part in parts) / tokens for name in parts[0].sums},
            **{f"sampling/sampling_logp_difference/{name}": value for name, value in guard.measure(gaps).items()},
            "sampling/logp_difference_limit": self.gap_limit.mean,
        }, gaps

    @torch.no_grad()
    def probe(self, groups: Sequence[Group], sampler: str) -> dict[str, float | None]:
        """Judges the logprob gap on tokens that were sampled for nothing else."""
        reinforce.lags(groups, self.version, 0)
        examples = [[WeightedEpisode(episode, 0) for episode in group.episodes] for group in groups]
        batches = self.policy.micro_batches(examples, self.config.train.micro_batch_tokens)
        own = [reinforce.gaps(logprobs, batch, self.version) for batch, (logprobs, *_) in self.policy.run(batches)]
        gaps = list(chain(*self.ranks.gather(own)))
        return guard.judge(gaps, self.gap_limit, f"the probe of {sampler} after step {self.version}")

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> Likelihood:
        return likelihood(self.policy, groups, self.tokenizer.tags, self.config.train.micro_batch_tokens)

    def export(self) -> export.Files:
        return export.for_engines(self.policy.model, self.dtype)

    def save(self, folder: Path) -> None:
        state = export.in_files(self.optimizer.state(), "optimizer", OPTIMIZER_SUFFIX)
        files = chain(export.for_checkpoint(self.policy.model), state)
        checkpoints.save(folder, self.version, files, self.tokenizer, self._base, self.ranks)

    def save_start(self) -> None:
        """An adapter's start is small and always kept. That of all weights is kept only as a KL reference."""
        if self.config.model.lora or self._reference:
            files = export.for_checkpoint(self.policy.model)
            checkpoints.save(start_path(self.config.run.dir), 0, files, self.tokenizer, self._base, self.ranks)
