"""The settings of a run. docs/configuration.md describes each key."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
LossName = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"]
Command = Literal["train", "sft", "distill", "eval"]
Role = Literal["student", "teacher"]
History = Literal["buffer", "template"]

ENVIRONMENT = "environment"  # the name of its reward
BUILT_IN_REWARDS = ("tag_format", "exact_match", "f1", "math_equivalence")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, bool) and not isinstance(result, bool):
            raise ValueError(f"expected a number, not {str(value).lower()}")
        return result


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=512)  # vLLM serves no higher rank
    alpha: PositiveInt | None = None
    targets: list[Text] | None = Field(None, min_length=1)

    @property
    def effective_alpha(self) -> int:
        return self.alpha or 2 * self.rank


class ModelConfig(Section):
    name: Text
    revision: Text | None = None
    base: Text | None = None
    tags: list[Text] = []
    lora: LoraConfig | None = LoraConfig.model_validate({})
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Path | None = None
    response_template: Path | None = None
    template_options: dict[str, Any] = {}
    trust_remote_code: bool = False

    def compute_dtype(self, device: str) -> Literal["float32", "bfloat16"]:
        if self.dtype == "auto":
            return "float32" if device == "cpu" else "bfloat16"
        return self.dtype

    @field_validator("tags")
    @classmethod
    def _are_distinct_tokens(cls, tags: list[str]) -> list[str]:
        for tag in tags:
            if tags.count(tag) > 1:
                raise ValueError(f"{tag!r} is listed twice")
            if tag != tag.strip() or not tag.isprintable():
                raise ValueError(f"{tag!r} has white space at an end, or a character that cannot be printed")
        return tags


class DataConfig(Section):
    train: Path
    eval: Path | None = None
    columns: dict[Text, Text] = {}
    chat: bool = False
    system: Text | None = None
    max_prompt_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    shuffle: bool = True


class RewardConfig(Section):
    function: Text
    name: Text
    weight: float = 1.0
    max: float | None = None
    options: dict[str, Any] = {}

    @property
    def is_built_in(self) -> bool:
        return self.function in BUILT_IN_REWARDS

    @property
    def maximum(self) -> float | None:
        return 1.0 if self.max is None and self.is_built_in else self.max

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"function": value}
        if isinstance(value, dict):
            return {"name": str(value.get("function")).rpartition(":")[2] or "?", **value}
        return value

    @field_validator("function")
    @classmethod
    def _has_source_and_name(cls, value: str) -> str:
        source, _, name = value.rpartition(":")
        if not ((source and name.isidentifier()) or value in BUILT_IN_REWARDS):
            raise ValueError(
                f"{value!r} names no function; write file.py:function, package.module:function, "
                f"or one of {', '.join(BUILT_IN_REWARDS)}"
            )
        return value


class ScoringConfig(Section):
    workers: PositiveInt = 2
    timeout_s: Positive = 60


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    actors: PositiveInt = 1
    group_size: PositiveInt = 8
    max_tokens: PositiveInt = 256
    temperature: float = Field(1.0, ge=0.01, le=2)  # vLLM refuses a higher one, and silently raises a lower one
    stop: list[Text] = []
    max_sequences: PositiveInt = 128
    cache_gb: Positive | None = None
    tensor_parallel: PositiveInt = 1
    weight_transfer: Literal["object_store", "nccl"] = "object_store"
    vllm: dict[str, Any] = {}


class TeacherConfig(Section):
    name: Text
    revision: Text | None = None
    base: Text | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Path | None = None
    template_options: dict[str, Any] = {}
    trust_remote_code: bool = False
    engine: Literal["auto", "vllm", "torch"] = "auto"
    actors: PositiveInt = 1
    tensor_parallel: PositiveInt = 1
    max_tokens: PositiveInt | None = None
    cache_gb: Positive | None = None
    vllm: dict[str, Any] = {}

    @property
    def model(self) -> ModelConfig:
        return ModelConfig.model_validate(self.model_dump(include=set(ModelConfig.model_fields)))

    @property
    def rollout(self) -> RolloutConfig:
        return RolloutConfig.model_validate(self.model_dump(include=RolloutConfig.model_fields.keys() - {"max_tokens"}))


class DistillConfig(Section):
    loss: Literal["reverse_kl", "uld"] = "reverse_kl"
    weight: Positive = 1.0
    top_k: PositiveInt = 64

    @property
    def ranked(self) -> int:
        """How many of each position's likeliest tokens the loss reads."""
        return self.top_k if self.loss == "uld" else 0


class EpisodeConfig(Section):
    history: History = "buffer"
    max_turns: PositiveInt = 8
    max_tokens: PositiveInt | None = None
    max_reply_tokens: PositiveInt = 1024
    timeout_s: Positive = 60
    max_reward: float | None = None


class TrainConfig(Section):
    steps: PositiveInt
    lr: Positive
    tag_lr: Positive | None = None
    groups_per_step: PositiveInt = 8
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    weight_decay: NonNegative = 0
    max_grad_norm: Positive | None = 1.0
    loss: LossName = "dapo"
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    clip_high: NonNegative | None = None
    kl_coef: NonNegative = 0
    scale_rewards: Literal["auto", "group", "batch", "none"] = "auto"
    mask_truncated: bool = False
    micro_batch_tokens: PositiveInt = 4096
    gradient_checkpointing: bool = True
    fused_kernels: bool = True
    max_staleness: NonNegativeInt = 0
    max_refills: NonNegativeInt = 0
    ranks: PositiveInt = 1


class EvalConfig(Section):
    every: PositiveInt | None = None
    samples: PositiveInt = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    show: NonNegativeInt = 3
    models: list[Text] = []
    pass_reward: float | None = None


class GuardConfig(Section):
    max_logprob_gap: Positive | None = None
    probe_every: PositiveInt = 10
    dead_signal: Literal["stop", "warn"] = "stop"
    dead_signal_steps: PositiveInt = 10


class Request(Section):
    cpus: Annotated[float, Field(ge=0.01)] | None = None
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None


class ResourcesConfig(Section):
    learner: Request = Request()
    rollout: Request = Request()
    teacher: Request = Request()
    gpu_memory_gb: Positive | None = None
    timeout_s: Positive = 300


class WandbConfig(Section):
    project: Text
    entity: Text | None = None
    name: Text | None = None


class MetricsConfig(Section):
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] | None = 9464
    linger_s: NonNegative = 0
    tensorboard: bool = False
    wandb: WandbConfig | None = None


class RunConfig(Section):
    dir: Path
    seed: NonNegativeInt = 0
    checkpoint_every: PositiveInt = 50
    keep_checkpoints: PositiveInt | None = 3
    max_restarts: NonNegativeInt = 3
    timeout_s: Positive = 3600


class Config(Section):
    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = []
    tools: list[Text] = []
    environment: Text | dict[Text, Text] | None = None
    teacher: TeacherConfig | None = None
    distill: DistillConfig = DistillConfig()
    episode: EpisodeConfig = EpisodeConfig()
    scoring: ScoringConfig = ScoringConfig()
    rollout: RolloutConfig = RolloutConfig.model_validate({})
    train: TrainConfig
    eval: EvalConfig = EvalConfig()
    guard: GuardConfig = GuardConfig()
    resources: ResourcesConfig = ResourcesConfig()
    metrics: MetricsConfig = MetricsConfig()
    run: RunConfig

    def evaluates_after(self, step: int) -> bool:
        is_due = step in (0, self.train.steps) or bool(self.eval.every and step % self.eval.every == 0)
        return is_due and self.data.eval is not None

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.rollout.max_tokens

    @property
    def max_reward(self) -> float | None:
        """None unless each reward that adds has declared its own. A penalty is taken to be 0 at best."""
        terms = [None if r.maximum is None else r.weight * r.maximum for r in self.rewards if r.weight > 0]
        terms += [self.episode.max_reward] if self.environment else []
        return None if not terms or None in terms else sum(filter(None, terms))

    @property
    def environments(self) -> dict[str, str]:
        """By the name that rows choose them with. A run's only one has the empty name."""
        return {"": self.environment} if isinstance(self.environment, str) else self.environment or {}

    @property
    def command(self) -> Command:
        """The one that trains with these settings."""
        return "distill" if self.teacher else "train" if self.reward_weights else "sft"

    @property
    def has_turns(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def reward_weights(self) -> dict[str, float]:
        return {r.name: r.weight for r in self.rewards} | ({ENVIRONMENT: 1.0} if self.environment else {})

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy with these keys of these sections replaced."""
        return self.model_copy(update={name: getattr(self, name).model_copy(update=v) for name, v in sections.items()})

    @field_validator("rewards")
    @classmethod
    def _can_be_told_apart(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        names = [reward.name for reward in rewards]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two rewards are called {min(twice)!r}; write one as {{function: ..., name: ...}}")
        if rewards and not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so nothing could be learned")
        return rewards

    @field_validator("tools", "environment")
    @classmethod
    def _name_their_source(cls, value: Any) -> Any:
        listed = [value] if isinstance(value, str) else value.values() if isinstance(value, dict) else value or []
        for reference in listed:
            source, _, name = reference.rpartition(":")
            if not (source and name.isidentifier()):
                raise ValueError(f"{reference!r} names nothing; write file.py:name or package.module:name")
            if isinstance(value, list) and sum(other.endswith(f":{name}") for other in value) > 1:
                raise ValueError(f"two tools are called {name!r}")
        return value

    @model_validator(mode="after")
    def _leaves_the_environment_its_name(self) -> Self:
        if self.environment and any(reward.name == ENVIRONMENT for reward in self.rewards):
            raise ValueError(f"rewards: {ENVIRONMENT!r} is the name of the environment's own reward; choose another")
        return self

    @model_validator(mode="after")
    def _spreads_over_whole_gpus(self) -> Self:
        resources, rollout, teacher = self.resources, self.rollout, self.teacher
        for key, count, side, gpus in (
            ("train.ranks", self.train.ranks, "learner", resources.learner.gpus),
            ("rollout.tensor_parallel", rollout.tensor_parallel, "rollout", resources.rollout.gpus),
            ("teacher.tensor_parallel", teacher.tensor_parallel if teacher else 1, "teacher", resources.teacher.gpus),
        ):
            if count > 1 and gpus not in (None, 0, 1):
                raise ValueError(f"{key} is {count}, and each of those needs a whole GPU: set resources.{side}.gpus: 1")
        if rollout.engine == "torch" and (rollout.tensor_parallel > 1 or rollout.weight_transfer == "nccl"):
            raise ValueError(
                "rollout.tensor_parallel and rollout.weight_transfer need vLLM, but rollout.engine is torch"
            )
        if rollout.weight_transfer == "nccl" and self.model.lora:
            raise ValueError("rollout.weight_transfer: nccl sends all weights, so it needs model.lora: null")
        if rollout.weight_transfer == "nccl" and {resources.learner.gpus, resources.rollout.gpus} - {None, 1}:
            raise ValueError("rollout.weight_transfer: nccl needs whole GPUs for the learner and for the engines")
        return self

    @model_validator(mode="before")
    @classmethod
    def _samples_for_the_teacher(cls, values: Any) -> Any:
        """The held-out KL is an expectation over the student's own distribution."""
        if isinstance(values, dict) and values.get("teacher") and isinstance(values.get("eval", {}), dict):
            return values | {"eval": {"temperature": 1} | values.get("eval", {})}
        return values

    @model_validator(mode="after")
    def _has_something_to_evaluate(self) -> Self:
        if self.eval.every and not self.data.eval:
            raise ValueError("eval.every is set, but data.eval names no file")
        return self
