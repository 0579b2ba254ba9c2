"""One optimiser step on one batch of groups."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from common.config import Config
from common.errors import RunError
from common.frozen import FrozenTokenizer
from common.messages import StepResult
from common.models import Model, load_adapter, load_model
from common.trajectory import Group
from learner import checkpoints, guard
from learner.advantages import advantages
from learner.losses import Tokens, Totals, policy_loss
from learner.optimizer import Optimizer
from learner.packing import Example, MicroBatch
from learner.policy import Policy
from learner.weights import add_lora, digest, save_weights


class Trainer:
    def __init__(
        self, config: Config, tokenizer: FrozenTokenizer, device: str, max_length: int, resume: Path | None = None
    ) -> None:
        tokenizer.verify()
        self.config, self.tokenizer = config, tokenizer
        precision = config.model.compute_dtype(device)
        self.dtype: torch.dtype = getattr(torch, precision)
        self.gap_limit = guard.limit_for(precision, config.guard.max_logprob_gap)
        lora = config.model.lora

        def load(name: str, dtype: torch.dtype) -> Model:
            return load_model(config.model.model_copy(update={"name": name}), dtype, device, max_length)

        def as_policy(model: Model) -> Policy:
            return Policy(model, tokenizer.id_count, config.rollout.temperature, self.dtype)

        # What trains is fp32, because bf16 rounds small updates away. What is frozen has the compute dtype.
        model = load(config.model.name, self.dtype if lora else torch.float32)
        self._base = digest(model)
        self.version = checkpoints.verify(resume, tokenizer, self._base) if resume else 0
        if lora:
            model = add_lora(model, lora, config.run.seed)
            if resume:
                load_adapter(model, resume)
        elif resume:
            del model
            model = load(str(resume), torch.float32)
        self.policy = as_policy(model)
        if config.train.gradient_checkpointing:
            self.policy.checkpoint_layers()
        # Under LoRA the starting policy is the model with its adapter off, and needs no copy.
        self._reference: Policy | None = None
        if config.train.kl_coef and not lora:  # in fp32 too, or it would round differently and KL would not start at 0
            self._reference = as_policy(load(config.model.name, torch.float32))
        self.optimizer = Optimizer(model, config.train)
        if resume:
            self.optimizer.load_state(load_file(resume / checkpoints.OPTIMIZER_FILE))

    def step(self, groups: Sequence[Group]) -> StepResult:
        step = self.version + 1
        episodes = [episode for group in groups for episode in group.episodes]
        tokens = sum(episode.sampled_tokens for episode in episodes if episode.trainable)
        skipped = None
        if not tokens:
            skipped = "every completion was truncated and masked; raise rollout.max_tokens"
        elif all(episode.reward is None for episode in episodes):
            skipped = "no completion got a reward"
        totals = Totals(tokens, len(episodes), self.config.rollout.max_tokens)
        metrics = self.backward([] if skipped else groups, totals)
        if not skipped:
            metrics |= self.optimizer.step(step)
        self.version = step
        return StepResult(metrics, skipped)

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

    def export(self, folder: Path) -> None:
        save_weights(self.policy.model, folder, self.dtype)

    def save(self, folder: Path) -> None:
        checkpoints.save(folder, self.version, self.policy.model, self.optimizer, self.tokenizer, self._base)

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
        if self._reference:
            return self._reference(batch)[0]
        with self.policy.model.disable_adapter():
            return self.policy(batch)[0]

    def _require_current(self, groups: Sequence[Group]) -> None:
        for group in groups:
            rows = [row for episode in group.episodes for row in episode.rows]
            versions = np.concatenate([row.policy_versions[row.loss_mask == 1] for row in rows])
            if len(others := versions[versions != self.version]):
                raise RunError(
                    f"group {group.id} was sampled with version {others[0]} of the weights, but the learner is at "
                    f"version {self.version}: a weight update did not reach its rollout actor"
                )


def _gaps(logprobs: torch.Tensor, batch: MicroBatch) -> np.ndarray:
    return logprobs.detach().cpu().numpy() - batch.sampler_logprobs
