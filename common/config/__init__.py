"""The settings of a run. scripts/settings-page writes docs/settings.md from these classes and their docstrings."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from common.errors import InputError
from common.urls import Location, Url, location


def _as_location(value: object) -> Location:
    if not isinstance(value, str | os.PathLike | Url):
        advice = "; put a number in quotes" if isinstance(value, int | float) else ""
        raise ValueError("this key has no value" if value is None else f"expected text, not {value!r:.80}{advice}")
    try:
        return location(value if isinstance(value, Url) else os.fspath(value))
    except InputError as error:
        raise ValueError(error) from None


PathOrUrl = Annotated[
    Location, PlainValidator(_as_location), PlainSerializer(lambda own: str(own) if isinstance(own, Url) else own)
]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Text = Annotated[str, Field(min_length=1)]
LossName = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo", "score_centering"]
AdvantageName = Literal["grpo", "rloo", "gdpo", "turns"]
RunKind = Literal["train", "sft", "distill", "eval"]
Role = Literal["student", "teacher"]
History = Literal["buffer", "template"]

ENVIRONMENT, AGENT = "environment", "agent"  # the names of their rewards
BUILT_IN_REWARDS = ("tag_format", "exact_match", "f1", "math_equivalence", "judge", "reward_model", "overlong")
PYTHON = "<python>:"  # begins the name of an object that a mapping held
SAMPLER_TOP_TOKENS = 8  # score centering reads this many of the sampler's likeliest tokens at each position


def _names_code(reference: str) -> bool:
    source, _, name = reference.rpartition(":")
    return bool(source) and name.isidentifier()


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
    """The rank of the LoRA adapter. It may be at most 512, which is the highest that vLLM serves."""
    alpha: PositiveInt | None = None
    """The adapter's output is scaled by alpha / rank. If not set, alpha is twice the rank."""
    targets: list[Text] | None = Field(None, min_length=1)
    """The layers that get an adapter, such as `[q_proj, v_proj]`. If not set, all linear layers of the text decoder do.
    The head and vision towers cannot have one."""
    experts: bool = False
    """In a [mixture of experts](models.md#mixtures-of-experts), each expert gets an adapter of this rank as well."""

    @property
    def effective_alpha(self) -> int:
        return self.alpha or 2 * self.rank


class ModelFiles(Section):
    """What the trained model and a teacher both have."""

    name: Text
    """The model to load: a name on the Hugging Face hub, a folder, or [an earlier run or an
    adapter](tags.md#starting-from-an-earlier-stage). Its weights must be safetensors, as pickles are never loaded."""
    revision: Text | None = None
    """The branch, tag or commit to load from the hub. If not set, it is `main`."""
    base: Text | None = None
    """Where to find the base model if `name` is an adapter. If not set, the adapter's own config says where."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The model computes in this type. `auto` is bf16 on a GPU and fp32 on a CPU. Trained weights stay in fp32."""
    chat_template: Path | None = None
    """A Jinja file that replaces the model's own chat template."""
    template_options: dict[str, Any] = {}
    """Variables that are passed to the chat template, such as `{enable_thinking: false}`."""
    trust_remote_code: bool = False
    """Allows transformers to run the Python code that comes with the model."""


class ModelConfig(ModelFiles):
    tags: list[Text] = []
    """[Tags to add as tokens](tags.md), such as `["<answer>", "</answer>"]`. Later stages inherit them."""
    lora: LoraConfig | None = LoraConfig.model_validate({})
    """The LoRA adapter to train, or `null` to train all weights. An inherited adapter keeps its own shape."""
    quantization: Literal["nf4"] | None = None
    """Keeps the frozen weights [in 4 bits](models.md#qlora), which is QLoRA. An adapter passes it on."""
    image_processor: dict[str, Any] | None = None
    """Options for the model's [image processor](images.md#the-processor), such as `{max_pixels: 200704}`. A run takes
    images if this is set, even to `{}`, if its rows have any, or if an earlier stage took them."""
    response_template: Path | None = None
    """A JSON file, in transformers' format, that says how to parse tool calls. If not set, the tokenizer's is used, or
    one is [derived from the chat template](episodes.md#tools)."""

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
    """The files, folders and globs to read. `train: PATH` and `train: [PATH, ...]` are short for this key."""
    dataset: Text | None = None
    """A data set on the Hugging Face hub to read in place of files. `train: OWNER/NAME` is short for this key."""
    subset: Text | None = None
    """Which of the hub data set's configurations to load, if it has several."""
    split: Text | None = None
    """The hub data set's split. If not set, it is `train` for `data.train` and `test` for `data.eval`."""
    revision: Text | None = None
    """The branch, tag or commit of the hub data set. Set it so that a resumed run reads the same rows."""

    @property
    def is_in_memory(self) -> bool:
        return (self.dataset or "").startswith(PYTHON)

    def __str__(self) -> str:
        if self.is_in_memory:
            return f"the data given from Python (content {str(self.dataset).removeprefix(PYTHON)})"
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
    """[The rows to train on](data.md): a path, a list of paths, a name on the hub, or a mapping of the keys below."""
    eval: DataSource | None = None
    """Held-out rows, named as `data.train` is. They are evaluated before the first step and after the last."""
    encoding: Text | None = None
    """The encoding of the text files, such as `cp1252`. UTF-8, UTF-16 and UTF-32 are recognised without it."""
    skip_lines: NonNegativeInt | None = None
    """How many lines stand above the header, in a CSV file whose [header is ambiguous](data.md#csv-files)."""
    columns: dict[Text, Text] = {}
    """Maps the column names that Verbatim or a reward expects to your own, as in `{prompt: question}`."""
    chat: bool = False
    """Sends each string prompt through the chat template as a user message. Otherwise it is continued as text."""
    system: Text | None = None
    """A system message that is added to each prompt that has none. It implies `data.chat`."""
    max_prompt_tokens: PositiveInt | None = None
    """Prompts with more tokens than this are skipped with a warning, and never truncated. So are prompts that leave no
    room for `rollout.max_tokens` in the model's context."""
    max_tokens: PositiveInt | None = None
    """SFT skips rows whose prompt and answers have more tokens than this, or than the model's context holds."""
    fetch_images: bool = False
    """Allows [images that rows name by a URL](images.md#in-rows) to be fetched. Otherwise such a row is refused."""
    shuffle: bool = True
    """Shuffles the rows anew for each pass over the data, in an order that `run.seed` decides."""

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
    """The function to call: `file.py:name`, `package.module:name` or [a built-in](rewards.md#built-in-rewards)."""
    name: Text
    """What this reward is called in the metrics and in the stored trajectories."""
    weight: Annotated[float, Field(ge=-1e15, le=1e15)] = 1.0
    """The function's value is multiplied by this before the values of all reward functions are added up."""
    max: float | None = None
    """The highest value that the function can return, which lets a run tell a solved task from one that gives no
    signal. If not set, it is known for each built-in reward but `reward_model`, and unknown for any other."""
    options: dict[str, Any] = {}
    """Further keyword arguments that are passed to the function on each call."""
    max_concurrency: PositiveInt | None = None
    """The most calls of this function that [run at once](rewards.md#rate-limits-and-retries) in the whole run. If not
    set, it is 32 for `judge`, and there is no limit for any other."""
    retries: NonNegativeInt | None = None
    """How many times a failed call is tried again. If not set, it is 5 after a `ConnectionError` or an HTTP status of
    429 or 5xx, and 0 after any other failure."""
    backoff_s: Positive = 1
    """About how many seconds pass before the first retry. The wait doubles with each further one."""

    @property
    def is_built_in(self) -> bool:
        return self.function in BUILT_IN_REWARDS

    @property
    def maximum(self) -> float | None:
        if self.max is not None or not self.is_built_in:
            return self.max
        return {"reward_model": None, "overlong": 0.0}.get(self.function, 1.0)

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
        if not (_names_code(value) or value in BUILT_IN_REWARDS):
            raise ValueError(
                f"{value!r} names no function; write file.py:function, package.module:function, "
                f"or one of {', '.join(BUILT_IN_REWARDS)}"
            )
        return value


class ScoringConfig(Section):
    workers: PositiveInt = 2
    """How many processes each rollout actor starts to run the reward functions."""
    timeout_s: Positive = 60
    """How many seconds one call of a reward function may take before it counts as failed. The wait for its turn is
    not counted."""


class EngineConfig(Section):
    """What the engines that sample and those of a teacher both have."""

    engine: Literal["auto", "vllm", "torch"] = "auto"
    """The inference engine to use. `auto` takes vLLM if it is installed and runs on the device, and else torch."""
    actors: PositiveInt = 1
    """How many actors to start, each with its own engine and copy of the model. The least loaded gets new work."""
    cache_gb: Positive | None = None
    """The size of an engine's KV cache on each of its devices, in GB. If not set, [the memory plan](memory.md) chooses
    it on a shared GPU, and the engine does elsewhere."""
    tensor_parallel: PositiveInt = 1
    """How many GPUs [each vLLM engine is split across](scaling.md#an-engine-on-several-gpus)."""
    vllm: dict[str, Any] = {}
    """Further arguments that are passed to vLLM's engine, such as `{enforce_eager: true}`."""


class RolloutConfig(EngineConfig):
    min_actors: PositiveInt | None = None
    """The run starts once there is room for this many rollout actors, and [takes up the
    others](scaling.md#actors-that-come-and-go) as room appears. If not set, it waits for all."""
    group_size: PositiveInt = 8
    """How many completions are sampled for each prompt. GRPO compares the rewards within this group."""
    max_tokens: PositiveInt = 256
    """The most tokens that the model may generate in one completion, or in one turn of an episode."""
    temperature: float = Field(1.0, ge=0.01, le=2)  # vLLM refuses a higher one, and silently raises a lower one
    """The sampling temperature, from 0.01 to 2. The learner computes its logprobs at the same temperature."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Samples only from the likeliest tokens whose probabilities add up to this. The learner [normalises over the same
    tokens](algorithms.md#top-p-and-top-k)."""
    top_k: Annotated[int, Field(ge=2)] | None = None
    """Samples only from this many of the likeliest tokens. If not set, it is 512 where `top_p` is below 1."""
    stop: list[Text] = []
    """Sampling stops at any of these strings. The token that completes one is kept whole, and rewards see it."""
    max_sequences: PositiveInt = 128
    """The most sequences that one engine decodes at the same time."""
    weight_transfer: Literal["auto", "object_store", "nccl"] = "auto"
    """[How new weights reach the engines](scaling.md#how-weights-travel). `auto` takes NCCL where it applies, and falls
    back to Ray's object store if that fails. The transfer by NCCL has never run."""

    @field_validator("min_actors")
    @classmethod
    def _is_within_actors(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value and value > (actors := info.data.get("actors", value)):
            raise ValueError(f"it must be at most rollout.actors, which is {actors}")
        return value

    @model_validator(mode="after")
    def _has_all_for_nccl(self) -> Self:
        if self.weight_transfer == "nccl" and self.first_actors < self.actors:
            raise ValueError("no actor can join later with weight_transfer: nccl; remove that or min_actors")
        return self

    @property
    def first_actors(self) -> int:
        """How many must have room for the run to start."""
        return min(self.actors, self.min_actors or self.actors)

    @property
    def kept_tokens(self) -> int | None:
        """The top-k of training. None if it samples from the whole distribution."""
        return self.top_k or (512 if self.top_p < 1 else None)


class TeacherConfig(EngineConfig, ModelFiles):
    max_tokens: PositiveInt | None = None
    """The longest sequence that the teacher scores, in its own tokens. If not set, there is room for its longest prompt
    and twice the student's longest answer, as far as its context allows."""
    context: Text | None = None
    """[Text that only the teacher sees](distillation.md#self-distillation) before the prompt, with the row's columns in
    braces. With it, `teacher.name` may be left out, and is then the model that the run starts from."""

    @property
    def model(self) -> ModelConfig:
        return ModelConfig.model_validate(self.model_dump(include=set(ModelConfig.model_fields)))

    @property
    def rollout(self) -> RolloutConfig:
        return RolloutConfig.model_validate(self.model_dump(include=RolloutConfig.model_fields.keys() - {"max_tokens"}))


class DistillConfig(Section):
    loss: Literal["reverse_kl", "uld"] = "reverse_kl"
    """Chooses [the loss that moves the student towards the teacher](distillation.md#losses)."""
    weight: Positive = 1.0
    """The distillation loss is multiplied by this before it is added to the loss from any rewards."""
    top_k: PositiveInt = 64
    """How many of the highest probabilities at each position the `uld` loss compares."""

    @property
    def top_k_needed(self) -> int:
        """How many of each position's likeliest tokens the loss reads."""
        return self.top_k if self.loss == "uld" else 0


class EpisodeConfig(Section):
    history: History = "buffer"
    """Chooses whether a later turn [extends the sampled tokens or is rendered anew](episodes.md#what-trains)."""
    max_turns: PositiveInt = 8
    """The most turns that the model gets in an episode. The last turn's tool calls are run, but get no reply. An
    agent's further calls of the model are refused."""
    max_tokens: PositiveInt | None = None
    """The most tokens that an episode's context may hold, with the prompt, the turns and the replies. If not set, there
    is room for all of them, as far as the model's context allows."""
    max_reply_tokens: PositiveInt = 1024
    """A tool's or an environment's reply is truncated to this many tokens, and the model is told that it was."""
    timeout_s: Positive = 60
    """How many seconds one call of a tool or of an environment's method may take before it counts as failed. An
    agent may go this long without calling the model."""
    workers: PositiveInt = 1
    """How many processes each rollout actor starts for tools, environments and agents. Raise it if they [compute
    much](episodes.md#where-tools-run). An episode stays in one process."""
    max_reward: float | None = None
    """The highest reward that the environment or the agent can give an episode, as `rewards.max` is for a function."""


class McpServerConfig(Section):
    command: list[Text] | None = Field(None, min_length=1)
    """The program that serves MCP on its standard input and output, with its arguments."""
    cwd: Path | None = None
    """The folder that the command runs in. If not set, it is the config's."""
    env: list[Text] = []
    """Names the environment variables that are passed on to the command, besides a few such as `PATH` and `HOME`."""
    url: Text | None = None
    """The address of a server that speaks streamable HTTP, in place of a command."""
    api_key_env: Text | None = None
    """Names the environment variable that holds the bearer token for `url`. The token is never stored."""
    only: list[Text] | None = Field(None, min_length=1)
    """The server's tools that the model is offered. If not set, it is offered all of them."""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.url) == bool(self.command) or (self.cwd or self.env if self.url else self.api_key_env):
            raise ValueError("write {command: [PROGRAM, ...]} with any of cwd and env, or {url: URL} with api_key_env")
        if self.url and not re.match(r"https?://[^/@]+(/|$)", self.url):
            raise ValueError("url must be like http://HOST:PORT/mcp, with no password; for a token, set api_key_env")
        return self


# A plain union would report each mistake once for each of its members.
Tool = Annotated[
    McpServerConfig | str, BeforeValidator(lambda v: v if isinstance(v, str) else McpServerConfig.model_validate(v))
]


class AgentConfig(Section):
    function: Text | None = None
    """The function to call for each episode, as `file.py:name`. `agent: NAME` is short for this key."""
    command: list[Text] | None = Field(None, min_length=1)
    """The program to run for each episode, in place of a function, with its arguments."""
    cwd: Path | None = None
    """The folder that the command runs in. If not set, it is the config's."""
    reward: bool | None = None
    """Whether a number that the agent returns, or that a command prints last, is a reward. If not set it is, except
    from a command in a run that has `rewards` or a teacher, where the number may be the model's answer."""
    max_concurrency: PositiveInt | None = None
    """The most episodes that one rollout actor runs at once. If not set, it is 64 for a command, and there is no limit
    for a function."""
    host: Text = "127.0.0.1"
    """The address that the endpoint listens on. Use `0.0.0.0` if the agent calls it from a container or elsewhere."""
    max_body_mb: Positive = 16
    """The endpoint refuses a request that is larger than this many megabytes."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.function) == bool(self.command) or (self.function and not _names_code(self.function)):
            raise ValueError("name a function as file.py:name, or a program as {command: [python, agent.py]}")
        return self


class TrainConfig(Section):
    steps: PositiveInt
    """How many steps to train for. Each step takes one batch, and makes an optimiser update for each minibatch."""
    lr: Positive
    """AdamW's learning rate. For a large model, start near 2e-5 with LoRA, and near 1e-6 with all weights."""
    tag_lr: Positive | None = None
    """The learning rate of the tags' embeddings, on the same schedule. If not set, it is 10 times `train.lr`; but it
    is a tenth of it in GRPO or distillation that [inherits its tags](tags.md#starting-from-an-earlier-stage)."""
    groups_per_step: PositiveInt = 8
    """How many rows of the data are in a step's batch. In GRPO each row gives one group of completions."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """After the warm-up, the learning rate stays constant, or falls along this curve towards 0 at `train.steps`."""
    warmup_steps: NonNegativeInt = 0
    """Over this many steps at the start, the learning rate rises linearly to `train.lr`."""
    weight_decay: NonNegative = 0
    """AdamW's weight decay. It is not applied to norms, biases or the tags' embeddings."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is scaled down to this norm if it is larger. `null` turns that off."""
    loss: Text = "dapo"
    """Chooses [the loss](algorithms.md#losses): `dapo`, `grpo`, `dr_grpo`, `gspo`, `cispo`, `score_centering`, or your
    own as `file.py:function`."""
    advantage: Text = "grpo"
    """Chooses [the advantages](algorithms.md#advantages): `grpo`, `rloo`, `gdpo`, `turns`, or your own as
    `file.py:function`."""
    discount: Annotated[float, Field(ge=0, le=1)] = 1
    """With `advantage: turns`, a reward counts this much less for each turn that it lies ahead."""
    minibatches: PositiveInt = 1
    """How many [optimiser updates](algorithms.md#minibatches) a step makes, each on a share of its groups."""
    ratio_mask: tuple[NonNegative, Positive] | None = None
    """A token has no loss if its ratio is [outside this range](algorithms.md#ratio-masks), such as `[0.5, 5]`."""
    remember_difficulty: bool = False
    """[Draws a prompt less often](mixtures.md#remembered-difficulty) if its last group's rewards were all equal."""
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The ratio of the learner's probability to the sampler's is clipped below at 1 - `clip_low`."""
    clip_high: NonNegative | None = None
    """The ratio is clipped above at 1 + `clip_high`. If not set, it equals `clip_low`, or is 4 for `cispo`."""
    kl_coef: NonNegative = 0
    """The weight of a KL penalty towards the policy that this run started from. Above 0, a second copy of the trained
    weights is kept in memory and in the run's folder."""
    scale_rewards: Literal["auto", "group", "batch", "none"] = "auto"
    """Advantages are divided by the standard deviation of the rewards in the `group` or in the `batch`, or by nothing.
    `auto` means `group` for the default advantages, unless the loss is `dr_grpo`, and otherwise `none`."""
    mask_truncated: bool = False
    """Leaves completions that hit a token limit out of the loss. Their rewards still count in the group's mean."""
    micro_batch_tokens: PositiveInt = 4096
    """How many tokens the learner puts through one forward pass. It changes memory and speed, but not the gradient. An
    episode that is longer gets a pass of its own."""
    gradient_checkpointing: bool = True
    """Recomputes each layer's activations in the backward pass, which saves memory and costs time."""
    offload_optimizer: bool = False
    """[Keeps AdamW's state in CPU memory](memory.md#optimiser-offload), to free 8 GPU bytes per trained weight."""
    fused_kernels: bool = True
    """On a GPU, the learner uses [compiled kernels](gpu.md) for the decoder layers, attention and the head."""
    routing_replay: bool = True
    """In a mixture of experts, the learner [uses the experts that the sampler used](models.md#mixtures-of-experts)."""
    max_staleness: NonNegativeInt = 0
    """How many steps [sampling may run ahead](scaling.md#rollouts-ahead-of-the-learner) of training. 0 is on-policy."""
    streaming: bool | Literal["auto"] = "auto"
    """Whether the learner [starts on each group as it arrives](scaling.md#a-learner-that-does-not-wait). `auto` does so
    if the learner has a GPU to itself."""
    max_refills: NonNegativeInt = 0
    """How many times a group with equal rewards may be [replaced by a new one](scaling.md#refilling-flat-groups)."""
    ranks: PositiveInt = 1
    """How many GPUs [the learner is sharded across](scaling.md#a-learner-on-several-gpus), with a process on each."""

    @property
    def divides_by_tokens(self) -> bool:
        return self.loss not in ("grpo", "dr_grpo", "gspo")

    @field_validator("loss", "advantage")
    @classmethod
    def _is_built_in_or_named(cls, value: str, info: ValidationInfo) -> str:
        known = get_args(LossName if info.field_name == "loss" else AdvantageName)
        if value not in known and not _names_code(value):
            raise ValueError(f"{value!r} is not known; use {', '.join(known)}, or file.py:function")
        return value

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.minibatches > self.groups_per_step:
            raise ValueError("minibatches cannot exceed groups_per_step, as each one has whole groups")
        if self.ratio_mask and not self.ratio_mask[0] < 1 < self.ratio_mask[1]:
            raise ValueError("ratio_mask must have 1 between its two ends, as in [0.5, 5]")
        if self.discount != 1 and self.advantage != "turns" and not _names_code(self.advantage):
            raise ValueError("discount has no effect without advantage: turns")
        return self


class EvalConfig(Section):
    every: PositiveInt | None = None
    """Evaluates on `data.eval` after every so many steps, as well as before the first and after the last."""
    samples: PositiveInt = 1
    """How many completions are sampled for each held-out prompt."""
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    """The temperature for evaluation, where 0 always takes the likeliest token. With a teacher the default is 1."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Evaluation samples only from the likeliest tokens whose probabilities add up to this."""
    top_k: PositiveInt | None = None
    """Evaluation samples only from this many of the likeliest tokens. If not set, there is no such limit."""
    max_tokens: PositiveInt | None = None
    """The most tokens that the model may generate in evaluation. If not set, it is `rollout.max_tokens`."""
    max_rows: PositiveInt | None = None
    """Evaluates only this many rows, from the start of `data.eval`. If not set, it evaluates all of them."""
    show: NonNegativeInt = 3
    """How many held-out prompts are printed with an answer after each evaluation."""
    models: list[Text] = []
    """The models that [`verbatim eval`](evaluation.md) compares. If not set, they are `model.name` and `run.dir`."""
    pass_reward: float | None = None
    """A sample counts as passed in pass@k if its reward is at least this. If not set, it is the highest possible
    reward, with 1 for each function that declares no `max`."""
    best: Text | None = None
    """[Keeps the best checkpoint](experiments.md#the-best-checkpoint) by this held-out figure: `reward`, one reward's
    name, or a metric of `eval.jsonl`. Higher is better, except for a loss or a KL, or after a minus sign."""
    patience: PositiveInt | None = None
    """Stops the run after this many evaluations in a row that do not improve on `eval.best`."""


class GuardConfig(Section):
    max_logprob_gap: Positive | None = None
    """The run stops if the sampler's and the learner's logprobs [differ by more than
    this](diagnosing.md#the-logprob-guard) on average. If not set, it is 0.001 in fp32 and 0.1 in bf16."""
    probe_every: PositiveInt = 10
    """After every so many steps, each engine samples a few tokens so that its logprob gap is checked on its own."""
    dead_signal: Literal["stop", "warn"] = "stop"
    """Says what to do if [no group's rewards have ever differed](diagnosing.md#the-dead-signal-guard)."""
    dead_signal_steps: PositiveInt = 10
    """The dead-signal guard acts after this many steps in a row in which no group's rewards differed."""


class Request(Section):
    cpus: Annotated[float, Field(ge=0.01)] | None = None
    """How many CPUs to reserve in Ray. If not set, it [depends on the cluster](running.md#placement)."""
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of a GPU to reserve, from 0 to 1. If not set, it [depends on the cluster](running.md#placement)."""


class ResourcesConfig(Section):
    learner: Request = Request()
    """What each of the learner's ranks reserves, as in `{cpus: 4, gpus: 1}`."""
    rollout: Request = Request()
    """What each rollout actor reserves, with the same keys. `gpus` is multiplied by `rollout.tensor_parallel`."""
    teacher: Request = Request()
    """What each teacher actor reserves, with the same keys. `gpus` is multiplied by `teacher.tensor_parallel`."""
    gpu_memory_gb: Positive | None = None
    """The size of GPU that [the memory plan](memory.md) assumes, in GB. If not set, the run's GPUs are asked."""
    timeout_s: Positive = 300
    """How many seconds to wait for the cluster to have room. A Ray that the command started gets at most 10."""


class WandbConfig(Section):
    project: Text
    """The Weights & Biases project that the run is logged to."""
    entity: Text | None = None
    """The team that owns the project. If not set, it is your default one."""
    name: Text | None = None
    """The run's name in Weights & Biases. If not set, it is the name of the run's folder."""


class MetricsConfig(Section):
    host: Text = "127.0.0.1"
    """The address that the Prometheus endpoint listens on. Use `0.0.0.0` to let other machines scrape it."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = 9464
    """The port of the Prometheus endpoint, where 0 takes any free one and `null` turns it off. If you do not set it and
    9464 is taken, a free one is used."""
    linger_s: NonNegative = 0
    """How many seconds the endpoint [stays up after the run](kubernetes.md#monitoring), to be scraped once more."""
    tensorboard: bool = False
    """Also writes the metrics to `tensorboard/` in the run's folder. It needs the `tensorboard` extra."""
    wandb: WandbConfig | None = None
    """Also logs the metrics to Weights & Biases, with the keys below. It needs the `wandb` extra."""


class RunConfig(Section):
    dir: PathOrUrl
    """The folder, or [the `s3://` URL](storage.md), for the run's metrics, trajectories and checkpoints. If it already
    holds this run, that resumes."""
    fork: PathOrUrl | None = None
    """A checkpoint of another run, or that run for its last one. This run [goes on from there](experiments.md#forks)
    with its own settings."""
    seed: NonNegativeInt = 0
    """The seed that decides the order of the prompts, the samples and the adapter's initial weights."""
    checkpoint_every: PositiveInt = 50
    """Saves a checkpoint after every so many steps, and also [when the run ends or is stopped](operating.md)."""
    checkpoint_every_s: Positive | None = None
    """Also saves after the first step that ends this many seconds or more after the last save."""
    save_buffer_gb: NonNegative | None = None
    """How much host memory, in GB, each learner rank may fill with files that are [still to be
    written](operating.md#checkpoints). The next step waits for any more than that. By default the ranks on a node share
    a quarter of its memory."""
    keep_checkpoints: PositiveInt | None = 3
    """How many of the newest checkpoints to keep. `null` keeps them all."""
    max_restarts: NonNegativeInt = 3
    """The run fails once a process has been [restarted](operating.md#when-something-dies) this many times with no
    progress in between, and dies again."""
    timeout_s: Positive = 3600
    """The run fails if one wait takes more seconds than this: for loading, a step, a weight update or a save."""
    lock_timeout_s: NonNegative = 0
    """How many seconds to wait for another process that is training in `run.dir` to end, before refusing to start."""


class Judging(Section):
    """What a whole run and each task of a mixture both have."""

    rewards: list[RewardConfig] = []
    """Lists [the functions that score the completions](rewards.md), each as a string or a mapping. SFT has none."""
    tools: list[Tool] = []
    """Lists [the functions that the model may call](episodes.md#tools), as `file.py:name` or `package.module:name`, and
    [MCP servers](episodes.md#mcp-servers), as mappings of the keys below."""
    environment: Text | dict[Text, Text] | None = None
    """Names [a class that answers the model's turns](episodes.md#environments) as `file.py:Name`, or maps several."""
    agent: AgentConfig | None = None
    """Names [a function or a command that plays each episode](agents.md) by calling the model over HTTP."""

    @property
    def environments(self) -> dict[str, str]:
        """By the name that rows choose them with. A run's only one has the empty name."""
        return {"": self.environment} if isinstance(self.environment, str) else self.environment or {}

    @property
    def own_reward(self) -> str | None:
        """The name of the reward that comes of playing an episode, and not from a reward function."""
        return ENVIRONMENT if self.environment else AGENT if self.agent else None

    @field_validator("rewards")
    @classmethod
    def _can_be_told_apart(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        names = [reward.name for reward in rewards]
        if twice := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two rewards are called {min(twice)!r}; write one as {{function: ..., name: ...}}")
        if rewards and not any(reward.weight for reward in rewards):
            raise ValueError("every weight is 0, so nothing could be learned")
        return rewards

    @field_validator("tools", "environment", "callbacks", check_fields=False)
    @classmethod
    def _name_their_source(cls, value: Any, info: ValidationInfo) -> Any:
        listed = [value] if isinstance(value, str) else value.values() if isinstance(value, dict) else value or []
        references = [entry for entry in listed if isinstance(entry, str)]
        for reference in references:
            name = reference.rpartition(":")[2]
            if not _names_code(reference):
                raise ValueError(f"{reference!r} names nothing; write file.py:name or package.module:name")
            if info.field_name == "tools" and sum(other.endswith(f":{name}") for other in references) > 1:
                raise ValueError(f"two tools are called {name!r}")
        return value

    @model_validator(mode="after")
    def _has_one_player(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("agent: it runs its own tools, so it cannot be combined with `tools` or `environment`")
        if any(reward.name == self.own_reward for reward in self.rewards):
            name = self.own_reward
            raise ValueError(f"rewards: {name!r} is the name of the {name}'s own reward; choose another")
        return self


class TaskConfig(Judging):
    data: DataConfig
    """The task's own rows, with the keys of `data`."""
    weight: Positive = 1
    """The task's share of the groups is its weight over the sum of all tasks' weights."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one of its completions. If not set, it is `rollout.max_tokens`."""
    max_turns: PositiveInt | None = None
    """The most turns in one of its episodes. If not set, it is `episode.max_turns`."""


class Task(TaskConfig):
    """With all that it takes from the rest of the config. A run that is no mixture has one."""

    max_tokens: int
    max_turns: int
    max_environment_reward: float | None

    @property
    def has_turns(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def max_sampled(self) -> int:
        """Tokens in an episode."""
        return self.max_tokens * (self.max_turns if self.has_turns else 1)

    @property
    def reward_weights(self) -> dict[str, float]:
        return {r.name: r.weight for r in self.rewards} | ({self.own_reward: 1.0} if self.own_reward else {})

    @property
    def max_reward(self) -> float | None:
        """None unless each reward that adds has declared its own. A penalty is taken to be 0 at best."""
        terms = [None if r.maximum is None else r.weight * r.maximum for r in self.rewards if r.weight > 0]
        terms += [self.max_environment_reward] if self.own_reward else []
        return None if not terms or None in terms else sum(filter(None, terms))


class Config(Judging):
    model: ModelConfig
    data: DataConfig | None = None
    tasks: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], TaskConfig] = {}
    """Maps the names of [a mixture's tasks](mixtures.md) to the keys below, in place of `data`. The run's own rewards,
    tools, environment and agent apply to every task as well."""
    callbacks: list[Text] = []
    """Lists [the functions that are called after each step](experiments.md#callbacks), as `file.py:name`."""
    teacher: TeacherConfig | None = None
    """Describes the model that scores the student's samples in [`verbatim distill`](distillation.md)."""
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
    _objects: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def objects(self) -> dict[str, Any]:
        """The Python objects that a mapping held, by the names that stand for them in the settings."""
        return self._objects

    @property
    def takes_turns(self) -> bool:
        """Whether the engines are idle while the learner trains, and may lend it their caches on a shared GPU."""
        overlaps = self.train.max_staleness or self.train.streaming is True
        return not overlaps and bool(self.rollout.vllm.get("enable_sleep_mode", True))

    @property
    def why_unstreamed(self) -> str | None:
        """A gradient can be taken before its step is whole only if one late division makes it right."""
        if self.train.scale_rewards == "batch":
            return "train.scale_rewards: batch needs every reward of the step first"
        if self.train.advantage == "gdpo":
            return "train.advantage: gdpo needs every reward of the step first"
        if self.train.minibatches > 1:
            return "train.minibatches updates the weights within a step"
        if _names_code(self.train.loss):
            return "a loss of your own may read the step's totals"
        if self.teacher and (self.distill.loss == "reverse_kl") != self.train.divides_by_tokens:
            return (
                f"train.loss: {self.train.loss} and distill.loss: {self.distill.loss} are divided by different totals"
            )
        return None

    def evaluates_after(self, step: int) -> bool:
        is_due = step in (0, self.train.steps) or bool(self.eval.every and step % self.eval.every == 0)
        return is_due and self.has_held_out

    @property
    def eval_max_tokens(self) -> int:
        return self.eval.max_tokens or self.rollout.max_tokens

    @property
    def all_tasks(self) -> dict[str, Task]:
        """By name. That of a run which is no mixture is empty."""
        return {
            name: Task.model_construct(
                data=own.data,
                weight=own.weight,
                rewards=self.rewards + own.rewards,
                tools=self.tools + own.tools,
                environment=own.environment or self.environment,
                agent=own.agent or self.agent,
                max_tokens=own.max_tokens or self.rollout.max_tokens,
                max_turns=own.max_turns or self.episode.max_turns,
                max_environment_reward=self.episode.max_reward,
            )
            for name, own in ({"": TaskConfig(data=self.data)} if self.data else self.tasks).items()
        }

    @property
    def has_held_out(self) -> bool:
        return any(task.data.eval for task in self.all_tasks.values())

    @property
    def max_reward(self) -> float | None:
        """None unless it is known, and the same for every task."""
        first, *others = {task.max_reward for task in self.all_tasks.values()}
        return None if others else first

    @property
    def implied_kind(self) -> RunKind:
        """For `verbatim check` alone, which is not told the command that will train."""
        return "distill" if self.teacher else "train" if self.reward_weights else "sft"

    @property
    def has_turns(self) -> bool:
        return any(task.has_turns for task in self.all_tasks.values())

    @property
    def reward_weights(self) -> dict[str, float]:
        return {name: weight for task in self.all_tasks.values() for name, weight in task.reward_weights.items()}

    @property
    def expects_rewards(self) -> bool:
        """Beside a teacher, an agent need not return one."""
        return bool(self.reward_weights.keys() - ({AGENT} if self.teacher else set()))

    def changed(self, **sections: dict[str, Any]) -> Self:
        """A copy with these keys of these sections replaced."""
        return self.model_copy(update={name: getattr(self, name).model_copy(update=v) for name, v in sections.items()})

    @model_validator(mode="after")
    def _has_data_or_tasks(self) -> Self:
        if bool(self.data) == bool(self.tasks):
            raise ValueError("data: in a mixture each task has its own" if self.data else "data: this key is required")
        for name, task in self.all_tasks.items() if self.tasks else ():
            try:
                Judging(rewards=task.rewards, tools=task.tools, environment=task.environment, agent=task.agent)
            except ValidationError as error:
                raise ValueError(f"tasks.{name}: {error.errors()[0]['ctx']['error']}") from None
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

    @model_validator(mode="before")
    @classmethod
    def _teaches_itself(cls, values: Any) -> Any:
        teacher, model = (values.get(name) if isinstance(values, dict) else None for name in ("teacher", "model"))
        if isinstance(teacher, dict) and isinstance(model, dict) and teacher.get("context") and "name" not in teacher:
            return values | {"teacher": {key: model[key] for key in ModelFiles.model_fields if key in model} | teacher}
        return values

    @model_validator(mode="after")
    def _can_stream(self) -> Self:
        if self.train.streaming is True and self.why_unstreamed:
            raise ValueError(f"train.streaming cannot be true, as {self.why_unstreamed}")
        return self

    @model_validator(mode="after")
    def _has_something_to_evaluate(self) -> Self:
        if self.eval.every and not self.has_held_out:
            raise ValueError("eval.every is set, but data.eval names no file")
        if self.eval.best and not self.has_held_out:
            raise ValueError("eval.best is set, but data.eval names no file")
        if self.eval.patience and not (self.eval.best and self.eval.every):
            raise ValueError("eval.patience needs eval.best and eval.every")
        return self
