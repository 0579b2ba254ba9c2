"""What a learner rank, an engine and a teacher each take of one device, in bytes, by a model's config."""

from dataclasses import dataclass, replace
from typing import Self

from actors.engines import PREFILL_TOKENS
from common.config import Config, RolloutConfig
from common.errors import InputError
from common.hardware import GB
from common.model.hub import read_model_config
from common.model.loading import attention_shape, cached_values_per_token
from common.model.source import Source
from learner.model.memory import Estimate, Size, estimate

CUDA_PROCESS = 0.6 * GB  # its context, kernels and libraries' workspaces
CUDA_GRAPHS = 0.5 * GB  # vLLM's
SCORED_AT_ONCE = 1024  # tokens, whose logits vLLM holds for a teacher
SPARE_TOKENS = 32  # vLLM rounds a sequence up to blocks of 16, and keeps one block empty
SLACK = 1.15  # on activations, for the allocator's rounding and fragments
# With any of these arguments, vLLM needs less than the model's config implies.
SHRINKING = {"quantization", "kv_cache_dtype", "cpu_offload_gb", "pipeline_parallel_size"}


def size_of(source: Source, device: str) -> Size:
    return Size.of(read_model_config(source.base), source.model, device)


@dataclass(frozen=True)
class LearnerNeeds:
    tensors: Estimate
    tokens: int  # in its largest micro-batch
    process: float
    avoidable: float  # what a quarter of those tokens, with gradient checkpointing, would save

    @classmethod
    def of(cls, config: Config, size: Size, gpu_share: float, max_length: int) -> Self:
        tokens, device = max(config.train.micro_batch_tokens, max_length), "cuda" if gpu_share else "cpu"
        tensors = estimate(size, config.train, tokens, device, 0 < gpu_share < 1)
        lean = estimate(size, config.train.model_copy(update={"gradient_checkpointing": True}), tokens // 4, device)
        return cls(tensors, tokens, CUDA_PROCESS if gpu_share else 0, SLACK * (tensors.activations - lean.activations))

    @property
    def computing(self) -> float:
        return self.tensors.state + SLACK * self.tensors.activations + self.process

    @property
    def waiting(self) -> float:
        return self.tensors.state + self.tensors.export + self.process


@dataclass(frozen=True)
class EngineNeeds:
    settings: RolloutConfig
    tensors: float  # all but the cache: weights, one forward pass, logits and graphs
    process: float
    max_length: int
    token: int  # in the cache
    full_cache: float  # more would not be used
    is_upper_bound: bool  # the engine may need far less, so it is never refused

    @classmethod
    def of(cls, settings: RolloutConfig, size: Size, device: str, max_length: int, episodes: int, section: str) -> Self:
        """For an engine that has at most so many episodes at a time."""
        value, workers, text = size.value_bytes, settings.tensor_parallel, size.config
        heads, groups, _ = attention_shape(text)
        if heads % workers:
            raise InputError(
                f"{section}.tensor_parallel: {workers} does not divide the model's {heads} attention heads"
            )
        # At its start vLLM runs the largest batch that its arguments allow, and it keeps that memory.
        sequences = settings.vllm.get("max_num_seqs") or settings.max_sequences
        batch = settings.vllm.get("max_num_batched_tokens") or max(PREFILL_TOKENS, max_length)
        width = 3 * size.inner_width / workers + 4 * text.hidden_size + 2 * size.routed_width
        forward = min(batch, sequences * max_length) * width * value
        weights = (size.weights + (0 if size.trains_all else size.trained)) * value / workers
        if size.in_nf4 and settings.engine == "torch" and device == "cuda":  # the others widen them
            weights += size.frozen_bytes - size.weights * value
        process, graphs = (CUDA_PROCESS, CUDA_GRAPHS) if device == "cuda" else (0, 0)
        tensors = weights + max(forward, 20 * sequences * text.vocab_size) + graphs  # the logits reuse its blocks
        token = cached_values_per_token(text) * value // min(workers, groups)  # a head of keys is never split
        full_cache = token * (max_length + SPARE_TOKENS) * min(sequences, episodes)
        is_upper_bound = size.is_quantised or not SHRINKING.isdisjoint(settings.vllm)
        return cls(settings, tensors, process, max_length, token, full_cache, is_upper_bound)

    @classmethod
    def of_sampler(cls, config: Config, size: Size, device: str, max_length: int) -> Self:
        rollout, train = config.rollout, config.train
        episodes = train.groups_per_step * rollout.group_size * (train.max_staleness + 1)
        return cls.of(rollout, size, device, max_length, -(-episodes // rollout.first_actors), "rollout")

    @classmethod
    def of_teacher(cls, settings: RolloutConfig, source: Source, device: str, max_length: int) -> Self:
        """Its cache is for one forward pass."""
        size = size_of(source.served(), device)
        needs = cls.of(settings, size, device, max_length, 1, "teacher")
        cache = SLACK * needs.token * max(max_length, PREFILL_TOKENS)
        return replace(needs, tensors=needs.tensors + 12 * SCORED_AT_ONCE * size.config.vocab_size, full_cache=cache)

    @property
    def fixed(self) -> float:
        return self.tensors + self.process

    @property
    def given_cache(self) -> float:
        return (self.settings.cache_gb or 0) * GB

    @property
    def least_cache(self) -> float:
        return self.given_cache or self.token * (self.max_length + SPARE_TOKENS)

    def with_cache(self, cache: float, gpu: float) -> RolloutConfig:
        # Given a cache's size, vLLM only checks that this part of the GPU is free once it has its CUDA context.
        vllm = {"gpu_memory_utilization": min(0.9, (self.tensors + cache) / gpu)} | self.settings.vllm
        return self.settings.model_copy(update={"cache_gb": self.settings.cache_gb or cache / GB, "vllm": vllm})
