"""One optimiser step on one batch of groups."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from common.adapters import Adapter
from common.config import Config
from common.errors import RunError
from common.frozen import FrozenTokenizer
from common.messages import Likelihood, StepResult
from common.models import Model, load_model
from common.run_layout import start_path
from common.source import OPTIMIZER_FILE, Source
from common.trajectory import Group
from common.weight_files import digest
from learner import checkpoints, guard
from learner.advantages import advantages
from learner.losses import Tokens, Totals, policy_loss
from learner.optimizer import Optimizer
from learner.packing import Example, MicroBatch
from learner.policy import Policy
from learner.supervised import likelihood
from learner.weights import load_adapter, make_trainable, save_for_engines, swapped, trainable_copy


class Trainer:
    def __init__(
        self,
        config: Config,
        tokenizer: FrozenTokenizer,
        device: str,
        max_length: int,
        resume: Path | None = None,
        supervised: bool = False,
    ) -> None:
        tokenizer.verify()
        self.config, self.tokenizer, self._supervised = config, tokenizer, supervised
        precision = config.model.compute_dtype(device)
        self.dtype: torch.dtype = getattr(torch, precision)
        self.gap_limit = guard.limit_for(precision, config.guard.max_logprob_gap)
        source = Source.of(config.model)

        # What trains is fp32, because bf16 rounds small updates away. What is frozen has the compute dtype.
        model = load_model(source.base, self.dtype if config.model.lora else torch.float32, device, max_length)
        self._base = digest(source.base)
        source.verify(self._base)
        model = make_trainable(model, source, tokenizer, config.run.seed)
        # The KL term's reference: what trains, as it was when the stage began.
        self._reference: dict[torch.nn.Parameter, torch.Tensor] = {}
        if config.train.kl_coef and not supervised:
            if resume:
                self._restore(model, start_path(config.run.dir), max_length)
            self._reference = trainable_copy(model)
        self.version = self._restore(model, resume, max_length) if resume else 0

        self.policy = Policy(model, tokenizer.id_count, 1 if supervised else config.rollout.temperature, self.dtype)
        if config.train.gradient_checkpointing:
            self.policy.checkpoint_layers()
        self.optimizer = Optimizer(model, config.train, tokenizer.row_ids)
        if resume:
            self.optimizer.load_state(load_file(resume / OPTIMIZER_FILE))

    def step(self, groups: Sequence[Group]) -> StepResult:
        result = self._imitate(groups) if self._supervised else self._reinforce(groups)
        self.version += 1
        if result.skipped:
            return result
        return StepResult(result.metrics | self.optimizer.step(self.version))

    def _imitate(self, groups: Sequence[Group]) -> StepResult:
        found = likelihood(self.policy, groups, self.tokenizer.tags, self.config.train.micro_batch_tokens)
        tokens = sum(len(row.token_ids) for group in groups for episode in group.episodes for row in episode.rows)
        return StepResult(found.metrics() | {"trained_tokens": found.tokens, "num_tokens": tokens})

    def _reinforce(self, groups: Sequence[Group]) -> StepResult:
        episodes = [episode for group in groups for episode in group.episodes]
        tokens = sum(episode.sampled_tokens for episode in episodes if episode.trainable)
        skipped = None
        if not tokens:
            skipped = "every completion was truncated and masked; raise rollout.max_tokens"
        elif all(episode.reward is None for episode in episodes):
            skipped = "no completion got a reward"
        turns = self.config.episode.max_turns if self.config.has_turns else 1
        totals = Totals(tokens, len(episodes), turns * self.config.rollout.max_tokens)
        return StepResult(self.backward([] if skipped else groups, totals), skipped)

    def backward(self, groups: Sequence[Group], totals: Totals) -> dict[str, float | None]:
        """Accumulates the step's gradient, and judges the logprob gap before anything is applied."""
        self._require_current(groups)
        loss, count, gaps = 0.0, 0, []
        sums: dict[str, float] = defaultdict(float)
        for batch in self.policy.micro_batches(self._examples(groups), self.config.train.micro_batch_tokens):
            reference = self._reference_logprobs(batch) if self.config.train.kl_coef else None
            logprobs, entropy = self.policy(batch)
            sampler, advantage, episodes = (
                torch.as_tensor(array, device=logprobs.device)
                for array in (batch.sampler_logprobs, batch.advantages[batch.episodes], batch.episodes)
            )
            share, statistics = policy_loss(
                Tokens(logprobs, sampler, advantage, episodes, reference), totals, self.config.train
            )
            share.backward()
            loss += share.item()
            count += len(logprobs)
            gaps.append(_gaps(logprobs, batch))
            for name, values in {"entropy": entropy, **statistics}.items():
                sums[name] += values.sum().item()
        gap = guard.judge(gaps, self.gap_limit, f"step {self.version + 1}")
        return {
            "loss": loss,
            "trained_tokens": count,
            **{name: total / count for name, total in sums.items()},
            **{f"sampling/sampling_logp_difference/{name}": value for name, value in gap.items()},
        }

    @torch.no_grad()
    def probe(self, group: Group, sampler: str) -> dict[str, float | None]:
        """Judges the logprob gap on tokens that were sampled for nothing else."""
        self._require_current([group])
        examples = [Example(episode, 0) for episode in group.episodes]
        batches = self.policy.micro_batches([examples], self.config.train.micro_batch_tokens)
        gaps = [_gaps(self.policy(batch)[0], batch) for batch in batches]
        return guard.judge(gaps, self.gap_limit, f"the probe of {sampler} after step {self.version}")

    @torch.no_grad()
    def measure(self, groups: Sequence[Group]) -> Likelihood:
        return likelihood(self.policy, groups, self.tokenizer.tags, self.config.train.micro_batch_tokens)

    def export(self, folder: Path) -> None:
        save_for_engines(self.policy.model, folder, self.dtype)

    def save(self, folder: Path) -> None:
        checkpoints.save(folder, self.version, self.policy.model, self.optimizer, self.tokenizer, self._base)

    def save_start(self) -> None:
        """An adapter's start is small and always kept. That of all weights is kept only as a KL reference."""
        if self.config.model.lora or self._reference:
            checkpoints.save(start_path(self.config.run.dir), 0, self.policy.model, None, self.tokenizer, self._base)

    def _restore(self, model: Model, folder: Path, max_length: int) -> int:
        """Loads a checkpoint's weights, and returns its step."""
        step = checkpoints.verify(folder, self.tokenizer, self._base)
        base = Source.of(self.config.model).base
        saved = base.model_copy(update={"name": str(folder), "base": base.name})
        if self.config.model.lora:
            load_adapter(model, Adapter.read(replace(Source.of(saved), base=base), self.tokenizer.row_ids))
        else:
            model.load_state_dict(load_model(saved, torch.float32, "cpu", max_length).state_dict())
        return step

    def _examples(self, groups: Sequence[Group]) -> list[list[Example]]:
        """The episodes that add to the gradient. Without a KL term, one whose advantage is 0 adds nothing."""
        train = self.config.train
        scale = train.scale_rewards
        if scale == "auto":
            scale = "none" if train.loss == "dr_grpo" else "group"
        values = advantages([[episode.reward for episode in group.episodes] for group in groups], scale)
        return [
            [
                Example(episode, advantage)
                for episode, advantage in zip(group.episodes, group_values, strict=True)
                if episode.trainable and (advantage or train.kl_coef)
            ]
            for group, group_values in zip(groups, values, strict=True)
        ]

    @torch.no_grad()
    def _reference_logprobs(self, batch: MicroBatch) -> torch.Tensor:
        with swapped(self._reference):
            return self.policy(batch)[0]

    def _require_current(self, groups: Sequence[Group]) -> None:
        for group in groups:
            rows = [row for episode in group.episodes for row in episode.rows]
            sampled = [row.policy_versions[row.loss_mask == 1] for row in rows if row.policy_versions is not None]
            if len(sampled) < len(rows):
                raise RunError(f"group {group.id} was written and not sampled, so GRPO cannot train on it")
            versions = np.concatenate(sampled)
            if len(others := versions[versions != self.version]):
                raise RunError(
                    f"group {group.id} was sampled with version {others[0]} of the weights, but the learner is at "
                    f"version {self.version}: a weight update did not reach its rollout actor"
                )


def _gaps(logprobs: torch.Tensor, batch: MicroBatch) -> np.ndarray:
    return logprobs.detach().cpu().numpy() - batch.sampler_logprobs
