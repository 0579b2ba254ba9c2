"""The settings of a run. scripts/settings-page writes docs/settings.md from these classes and their docstrings."""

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
RunKind = Literal["train", "sft", "distill", "eval"]
Role = Literal["student", "teacher"]
History = Literal["buffer", "template"]

ENVIRONMENT = "environment"  # the name of its reward
BUILT_IN_REWARDS = ("tag_format", "exact_match", "f1", "math_equivalence")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _true_is_no_number(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, bool) and not isinstance(result, bool):
            raise ValueError(f"expected a number, not {str(value).lower()}")
        return result


class LoraConfig(Section):
    rank: int = Field(16, ge=1, le=512)  # vLLM serves no higher rank
    """At most 512."""
    alpha: PositiveInt | None = None
    """Twice the rank if not set."""
    targets: list[Text] | None = Field(None, min_length=1)
    """Names such as `[q_proj, v_proj]`. The head, vision towers and fused experts take no adapter. If not set: the text
    decoder's linear layers."""

    @property
    def effective_alpha(self) -> int:
        return self.alpha or 2 * self.rank


class ModelFiles(Section):
    """What the trained model and a teacher both have."""

    name: Text
    """A Hugging Face name or a folder, with safetensors weights; or [an earlier run or an
    adapter](tags.md#starting-from-an-earlier-stage). Pickled weights are never loaded."""
    revision: Text | None = None
    """The hub's branch, tag or commit. If not set: `main`."""
    base: Text | None = None
    """Where an adapter's base model is. If not set: the one in the adapter's config."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is `bfloat16` on a GPU and `float32` on a CPU. What trains is always kept in fp32."""
    chat_template: Path | None = None
    """A Jinja file. If not set: the model's."""
    template_options: dict[str, Any] = {}
    """Variables for the template, such as `{enable_thinking: false}`."""
    trust_remote_code: bool = False
    """Runs the code that a model ships with."""


class ModelConfig(ModelFiles):
    tags: list[Text] = []
    """[Tokens to add](tags.md), such as `["<answer>", "</answer>"]`. Those of an earlier stage are inherited."""
    lora: LoraConfig | None = LoraConfig.model_validate({})
    """`null` trains all weights. An inherited adapter keeps its shape."""
    response_template: Path | None = None
    """A JSON file in transformers' format, by which tool calls are read. If not set: the tokenizer's, or
    [derived](episodes.md#tools)."""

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


class DataSource(Section):
    files: list[Text] = []
    """Files, folders and globs. One of them, or a list, may stand in place of this mapping."""
    dataset: Text | None = None
    """A data set on the Hugging Face hub. Its name may stand in place of this mapping."""
    subset: Text | None = None
    """Its configuration, if it has several."""
    split: Text | None = None
    """`train` for `data.train` and `test` for `data.eval` if not set."""
    revision: Text | None = None
    """The hub's branch, tag or commit."""

    def __str__(self) -> str:
        if self.dataset:
            return f"{self.dataset} ({', '.join(filter(None, [self.subset, self.split, self.revision]))})"
        return f"{self.files[0]} and {len(self.files) - 1} more" if self.files[1:] else self.files[0]

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        listed = [value] if isinstance(value, str | Path) else value
        return {"files": [str(v) if isinstance(v, Path) else v for v in listed]} if isinstance(listed, list) else value

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.files) == bool(self.dataset) or (self.files and (self.subset or self.split or self.revision)):
            raise ValueError("name files, or write {dataset: NAME} with any of subset, split and revision")
        return self


class DataConfig(Section):
    train: DataSource
    """[The rows to train on](data.md)."""
    eval: DataSource | None = None
    """Held-out rows, named in the same way. They are evaluated before the first step and after the last."""
    encoding: Text | None = None
    """Of text files that are not UTF-8, UTF-16 or UTF-32, such as `cp1252`."""
    skip_lines: NonNegativeInt | None = None
    """How many lines stand above the header in each CSV file. If not set, the header is the first line that names a
    known column."""
    columns: dict[Text, Text] = {}
    """Each new name, then the data's: `{prompt: question, answer: reward_model.ground_truth}`."""
    chat: bool = False
    """Sends a string prompt as a user message."""
    system: Text | None = None
    """A system message for prompts that have none. It implies `data.chat`."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are skipped and counted, never cut. If not set: the context less `rollout.max_tokens`."""
    max_tokens: PositiveInt | None = None
    """The same for SFT, on a row with its answers. If not set: the context."""
    shuffle: bool = True
    """A new seeded order for each pass."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"{encoding!r} is no encoding that Python knows; try cp1252, gbk or shift_jis") from None
        return encoding


class RewardConfig(Section):
    function: Text
    """`file.py:function`, `package.module:function` or [a built-in](rewards.md#built-in-rewards). It may stand in place
    of this mapping."""
    name: Text
    """In metrics."""
    weight: float = 1.0
    """In the sum."""
    max: float | None = None
    """The best value that it gives, by which a solved task is told from a dead one. If not set: 1 for a built-in, else
    none."""
    options: dict[str, Any] = {}
    """More keyword arguments for each call."""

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
    """Reward processes for each rollout actor."""
    timeout_s: Positive = 60
    """For one call of one function."""


class EngineConfig(Section):
    """What the engines that sample and those of a teacher both have."""

    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` takes vLLM if it is installed and runs on the actor's device."""
    actors: PositiveInt = 1
    """Each has an engine. A group goes to the least loaded."""
    cache_gb: Positive | None = None
    """An engine's cache of keys and values, on each of its devices. If not set: [planned](memory.md) on a
    shared GPU, else the engine's own choice."""
    tensor_parallel: PositiveInt = 1
    """[GPUs for each vLLM engine](scaling.md#an-engine-on-several-gpus)."""
    vllm: dict[str, Any] = {}
    """More engine arguments, such as `{enforce_eager: true}`."""


class RolloutConfig(EngineConfig):
    group_size: PositiveInt = 8
    """Samples of each prompt."""
    max_tokens: PositiveInt = 256
    """New tokens in a turn."""
    temperature: float = Field(1.0, ge=0.01, le=2)  # vLLM refuses a higher one, and silently raises a lower one
    """From 0.01 to 2. The learner uses it too."""
    stop: list[Text] = []
    """Strings that end a sample. The token that completes one is kept whole, and rewards see it."""
    max_sequences: PositiveInt = 128
    """Samples that an engine decodes at once."""
    weight_transfer: Literal["auto", "object_store", "nccl"] = "auto"
    """[How weights travel](scaling.md#how-weights-travel). `auto` takes NCCL where it applies, and falls back to the
    object store if that fails. NCCL itself has never run."""


class TeacherConfig(EngineConfig, ModelFiles):
    max_tokens: PositiveInt | None = None
    """The longest sequence that it scores, in its own tokens. If not set: its longest prompt and twice the student's
    answer, within its context."""

    @property
    def model(self) -> ModelConfig:
        return ModelConfig.model_validate(self.model_dump(include=set(ModelConfig.model_fields)))

    @property
    def rollout(self) -> RolloutConfig:
        return RolloutConfig.model_validate(self.model_dump(include=RolloutConfig.model_fields.keys() - {"max_tokens"}))


class DistillConfig(Section):
    loss: Literal["reverse_kl", "uld"] = "reverse_kl"
    """See [the losses](distillation.md#losses)."""
    weight: Positive = 1.0
    """Beside the loss of any rewards."""
    top_k: PositiveInt = 64
    """The teacher's highest probabilities that `uld` reads."""

    @property
    def top_k_needed(self) -> int:
        """How many of each position's likeliest tokens the loss reads."""
        return self.top_k if self.loss == "uld" else 0


class EpisodeConfig(Section):
    history: History = "buffer"
    """[What a later turn sees](episodes.md#what-trains)."""
    max_turns: PositiveInt = 8
    """Of the assistant. The last turn's calls are run, but nothing is said back."""
    max_tokens: PositiveInt | None = None
    """The longest context, with its prompt and its answer. If not set: enough for every turn and reply, within the
    model's context."""
    max_reply_tokens: PositiveInt = 1024
    """A longer reply is cut, marked as cut, and counted."""
    timeout_s: Positive = 60
    """For one call of a tool or of an environment's method."""
    max_reward: float | None = None
    """The environment's `max`."""


class TrainConfig(Section):
    steps: PositiveInt
    """Each is one batch and one optimiser step."""
    lr: Positive
    """For AdamW. Large models usually start near 2e-5 with LoRA, and 1e-6 with all weights."""
    tag_lr: Positive | None = None
    """For the tags' rows, on the same schedule. If not set: 10 times `train.lr`."""
    groups_per_step: PositiveInt = 8
    """Rows of the data in a batch."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The last two fall towards 0 at `train.steps`."""
    warmup_steps: NonNegativeInt = 0
    """A linear rise."""
    weight_decay: NonNegative = 0
    """Not applied to norms, biases and tags."""
    max_grad_norm: Positive | None = 1.0
    """`null` turns clipping off."""
    loss: LossName = "dapo"
    """See [the losses](configuration.md#losses)."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio is clipped at 1 - this."""
    clip_high: NonNegative | None = None
    """The ratio is clipped at 1 + this. If not set: `clip_low`; 4 for `cispo`."""
    kl_coef: NonNegative = 0
    """Weight of the KL divergence from the stage's starting policy. It needs a second copy of what trains, in memory
    and in the run's folder."""
    scale_rewards: Literal["auto", "group", "batch", "none"] = "auto"
    """Divides advantages by the standard deviation of the `group`, the `batch`, or `none`. `auto` is `none` for
    `dr_grpo`, else `group`."""
    mask_truncated: bool = False
    """Samples that reach `rollout.max_tokens` count in the baseline but do not train."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in one forward pass. It changes memory and speed, not the gradient. A longer episode goes alone."""
    gradient_checkpointing: bool = True
    """Recomputes each layer in the backward pass, for less memory."""
    offload_optimizer: bool = False
    """Keeps AdamW's two moments in the node's memory between steps, which [frees 8 bytes of the GPU for each weight
    that trains](memory.md#optimiser-offload)."""
    fused_kernels: bool = True
    """Uses [compiled kernels](gpu.md) for attention and the head on a GPU."""
    max_staleness: NonNegativeInt = 0
    """Steps that [rollouts may run ahead](scaling.md#rollouts-ahead-of-the-learner). 0 is synchronous."""
    max_refills: NonNegativeInt = 0
    """[New prompts](scaling.md#refilling-flat-groups) to try in place of each flat group."""
    ranks: PositiveInt = 1
    """[Processes of the learner](scaling.md#a-learner-on-several-gpus), each with a GPU."""


class EvalConfig(Section):
    every: PositiveInt | None = None
    """Also evaluates after every so many steps."""
    samples: PositiveInt = 1
    """For each row."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    """0 takes the likeliest token. With a teacher it is 1 if not set."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Samples from the likeliest tokens that have this probability together."""
    top_k: PositiveInt | None = None
    """Samples from this many likeliest tokens."""
    max_tokens: PositiveInt | None = None
    """`rollout.max_tokens` if not set."""
    max_rows: PositiveInt | None = None
    """Uses the file's first rows. If not set: all."""
    show: NonNegativeInt = 3
    """Answers to print."""
    models: list[Text] = []
    """What [`verbatim eval`](evaluation.md) compares. If not set: `model.name`, and the run in `run.dir`."""
    pass_reward: float | None = None
    """The least reward that counts for pass@k. If not set: the weighted sum of each reward's `max`, or of 1 where it
    has none."""


class GuardConfig(Section):
    max_logprob_gap: Positive | None = None
    """Stops the run above this mean absolute gap between sampler and learner. In bf16 it must be confirmed on 1,000
    tokens or more. If not set: 1e-3 in fp32, 0.1 in bf16."""
    probe_every: PositiveInt = 10
    """Steps between checks of each engine by itself."""
    dead_signal: Literal["stop", "warn"] = "stop"
    """When [no group's rewards have ever differed](diagnosing.md#during-a-run-the-dead-signal-guard)."""
    dead_signal_steps: PositiveInt = 10
    """Steps in a row with no such group before the guard speaks."""


class Request(Section):
    cpus: Annotated[float, Field(ge=0.01)] | None = None
    """See [placement](running.md#placement) for what it is if not set."""
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """At most one, for each rank or device."""


class ResourcesConfig(Section):
    learner: Request = Request()
    """For each rank."""
    rollout: Request = Request()
    """The same for each rollout actor. Its `gpus` are multiplied by `rollout.tensor_parallel`."""
    teacher: Request = Request()
    """The same for each of the teacher's actors."""
    gpu_memory_gb: Positive | None = None
    """The GPU to [plan for](memory.md), in 10⁹ bytes. If not set: the smallest GPU's that the run has."""
    timeout_s: Positive = 300
    """How long to wait for a cluster to have room; at most 10 on the run's own Ray, which cannot grow."""


class WandbConfig(Section):
    project: Text
    """Where the run is logged."""
    entity: Text | None = None
    """The team, if not your default one."""
    name: Text | None = None
    """The run's name there."""


class MetricsConfig(Section):
    host: Text = "127.0.0.1"
    """`0.0.0.0` lets another machine scrape."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = 9464
    """If the default is taken, any free one serves. 0 takes any; `null` serves nothing."""
    linger_s: NonNegative = 0
    """How long the endpoint [outlasts the run](operating.md#monitoring)."""
    tensorboard: bool = False
    """Writes to `tensorboard/` in the run's folder. It needs the `tensorboard` extra."""
    wandb: WandbConfig | None = None
    """Logs to Weights & Biases. It needs the `wandb` extra."""


class RunConfig(Section):
    dir: Path
    """Empty, missing, or this run's own."""
    seed: NonNegativeInt = 0
    """Decides the order of prompts, the samples and the adapter's start."""
    checkpoint_every: PositiveInt = 50
    """And after the last step, and when it is [stopped](operating.md#stopping)."""
    keep_checkpoints: PositiveInt | None = 3
    """`null` keeps all."""
    max_restarts: NonNegativeInt = 3
    """[In a row, with no progress](operating.md#when-something-dies)."""
    timeout_s: Positive = 3600
    """For any one wait: loading, a step, a weight update, a save."""


class Config(Section):
    model: ModelConfig
    data: DataConfig
    rewards: list[RewardConfig] = []
    """[What scores the samples](rewards.md). SFT has none."""
    tools: list[Text] = []
    """A list of `file.py:function` or `package.module:function`; see [episodes](episodes.md)."""
    environment: Text | dict[Text, Text] | None = None
    """One class, named as a tool is, or a mapping of them by name."""
    teacher: TeacherConfig | None = None
    """For [`verbatim distill`](distillation.md)."""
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

    @property
    def takes_turns(self) -> bool:
        """Whether the engines are idle while the learner trains, and may lend it their caches on a shared GPU."""
        return not self.train.max_staleness and bool(self.rollout.vllm.get("enable_sleep_mode", True))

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
    def implied_kind(self) -> RunKind:
        """For `verbatim check` alone, which is not told the command that will train."""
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
