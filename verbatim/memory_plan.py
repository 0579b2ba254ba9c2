"""What the learner and each engine will take of their GPUs, and the cache that fits where they share one."""

import math
from dataclasses import dataclass, replace

from actors.engines import PREFILL_TOKENS
from common.config import Config, RolloutConfig
from common.errors import InputError
from common.hardware import GB
from common.hub import read_model_config
from common.models import attention_shape, cached_values_per_token
from common.source import Source
from learner.memory import Estimate, Size, estimate

CUDA_PROCESS = 0.6 * GB  # its context, kernels and libraries' workspaces
CUDA_GRAPHS = 0.5 * GB  # vLLM's
SCORED_AT_ONCE = 1024  # tokens, whose logits vLLM holds for a teacher
SLACK = 1.15  # on activations, for the allocator's rounding and fragments


@dataclass(frozen=True)
class Plan:
    """In bytes, for one device."""

    size: Size
    learner: Estimate
    engine: float  # without its cache
    overhead: float  # of each process
    max_length: int
    token: int  # in the cache
    full_cache: float  # for every sequence that can be in an engine at once, at its longest

    @classmethod
    def of(cls, config: Config, device: str, max_length: int) -> "Plan":
        source, rollout, train = Source.of(config.model), config.rollout, config.train
        size = Size.of(read_model_config(source.base), source.continued(), device)
        value, workers, text = size.value_bytes, rollout.tensor_parallel, size.config
        if (heads := attention_shape(text)[0]) % workers:
            raise InputError(f"rollout.tensor_parallel: {workers} does not divide the model's {heads} attention heads")
        episodes = train.groups_per_step * rollout.group_size * (train.max_staleness + 1)
        sequences = min(rollout.max_sequences, -(-episodes // rollout.actors))
        token = cached_values_per_token(text) * value // workers
        engine = (size.weights + size.trained * bool(config.model.lora)) * value / workers
        prefill = min(sequences * max_length, max(PREFILL_TOKENS, max_length)) * (
            3 * size.inner_width + 4 * text.hidden_size
        )
        engine += max(prefill * value / workers, 20 * sequences * text.vocab_size) + CUDA_GRAPHS * (device == "cuda")
        learner = estimate(size, train, max(train.micro_batch_tokens, max_length), device)
        overhead = CUDA_PROCESS * (device == "cuda")
        return cls(size, learner, engine, overhead, max_length, token, token * max_length * sequences)

    @classmethod
    def of_teacher(cls, config: Config, device: str, max_length: int) -> "Plan":
        """Only what it says of the engine holds. The cache is for one forward pass."""
        assert config.teacher
        model, rollout = Source.of(config.teacher.model).served(), config.teacher.rollout
        plan = cls.of(config.model_copy(update={"model": model, "rollout": rollout}), device, max_length)
        cache = rollout.cache_gb * GB if rollout.cache_gb else SLACK * plan.token * max(max_length, PREFILL_TOKENS)
        logits = 12 * SCORED_AT_ONCE * plan.size.config.vocab_size
        return replace(plan, engine=plan.engine + logits, full_cache=cache)

    @property
    def engine_total(self) -> float:
        return self.engine + self.overhead + self.full_cache

    @property
    def learner_total(self) -> float:
        return self.learner.state + SLACK * self.learner.activations + self.overhead

    def advice(self, who: str, gpu: float) -> str:
        """What would help `who`, which names the learner, an engine or both."""
        learners, engines = "learner" in who, "engine" in who
        weights = learners * (self.learner.state + self.overhead) + engines * (self.engine + self.overhead)
        if weights < gpu:
            keys = ["train.micro_batch_tokens"] * learners + ["rollout.cache_gb"] * engines
            return f"Lower {', '.join(keys)} or the longest sequence"
        ways = ["use LoRA"] * (learners and self.size.trained == self.size.weights)
        ways += (
            ["give each a GPU"]
            if learners and engines
            else [f"raise {'train.ranks' if learners else 'rollout.tensor_parallel'}"]
        )
        return f"The weights alone do not fit: {', or '.join(ways)}"

    def cache_beside(self, learners: int, engines: int, gpu: float, taken: float = 0) -> float:
        """For each of so many engines on a GPU of this size. It raises if there is no room for one sequence."""
        fixed = taken + learners * self.learner_total + engines * (self.engine + self.overhead)
        least = self.token * self.max_length
        if fixed + engines * least > gpu:
            raise InputError(
                f"{'the teacher, ' * bool(taken)}{'the learner and ' * learners}{engines} engine(s) share a GPU of "
                f"{gpu / GB:.1f} GB, and need about "
                f"{(fixed + engines * least) / GB:.1f} GB. {self.advice('the learner with an engine', gpu)}. "
                "To try regardless, set rollout.cache_gb"
            )
        return min(SLACK * self.full_cache, (gpu - fixed) / engines)

    def shared(
        self, rollout: RolloutConfig, learner_share: float, engine_share: float, gpu: float, taken: float = 0
    ) -> RolloutConfig:
        """With a cache that fits on whichever GPU Ray puts an engine. Teachers may have `taken` part of that."""
        if not rollout.cache_gb:
            beside, alone = (min(rollout.actors, int(room / engine_share + 1e-6)) for room in (1 - learner_share, 1))
            caches = [self.cache_beside(1, beside, gpu, taken)] if learner_share and beside else []
            caches += [self.cache_beside(0, alone, gpu, taken)] if not caches or beside < rollout.actors else []
            rollout = rollout.model_copy(update={"cache_gb": min(caches) / GB})
        assert rollout.cache_gb
        # With a cache of a given size, vLLM only checks that this part of the GPU is free.
        part = min(0.9, (self.engine + rollout.cache_gb * GB) / gpu)
        return rollout.model_copy(update={"vllm": {"gpu_memory_utilization": part} | rollout.vllm})


def taken_by_teachers(config: Config, plan: Plan, share: float) -> float:
    """At most, of a GPU that also has an engine on it."""
    assert config.teacher
    return plan.engine_total * min(config.teacher.actors, math.ceil(1 / share) - 1) if 0 < share < 1 else 0


def fitted(
    config: Config, learner: float, engine: float, teacher: float, gpu: float, max_length: int, teacher_length: int
) -> tuple[RolloutConfig, RolloutConfig | None]:
    """The settings of the two kinds of engine, given the GPUs that each kind of actor has reserved."""
    rollout, teaching, taken = config.rollout, config.teacher.rollout if config.teacher else None, 0.0
    if teaching and 0 < teacher < 1:
        plan = Plan.of_teacher(config, "cuda", teacher_length)
        teaching = plan.shared(teaching.model_copy(update={"cache_gb": plan.full_cache / GB}), 0, teacher, gpu)
        taken = taken_by_teachers(config, plan, teacher)
    if 0 < engine < 1:
        rollout = Plan.of(config, "cuda", max_length).shared(rollout, learner, engine, gpu, taken)
    return rollout, teaching
