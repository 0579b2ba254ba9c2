"""What samples tokens: IDs in, IDs and logprobs out. An engine has no tokenizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from common.config import ModelConfig, RolloutConfig
from common.errors import InputError
from common.hardware import Hardware
from common.tokenizer.frozen import FrozenTokenizer
from common.trajectory import EXPERTS, NO_ID, NO_LOGPROB, Turn

PREFILL_TOKENS = 8192  # bounds the activations of one forward pass
# The parts of a GPU of its own that vLLM is given. A teacher's logits are outside of what vLLM plans for.
ENGINE_PART, TEACHER_PART = 0.9, 0.8


@dataclass(frozen=True)
class EngineSettings:
    model: ModelConfig  # of the whole weights; an adapter comes with `load`
    rollout: RolloutConfig
    hardware: Hardware
    id_count: int  # rows of the head from here on are never sampled
    stop_ids: tuple[int, ...]
    max_length: int  # of a prompt with its completion
    rows: int = 0  # the model is grown if it has fewer
    top_k: int | None = None  # for an engine that scores: how many of each position's highest logprobs it gives
    lends_cache: bool = False  # whether `release_cache` will be called
    top_logprobs: int = 0  # how many of the likeliest tokens a sample records at each position
    records_experts: bool = False  # if the model has routers
    image_files: Mapping[str, bytes] = field(default_factory=dict)  # the frozen tokenizer's, if it takes images

    @classmethod
    def of(
        cls, model: ModelConfig, rollout: RolloutConfig, frozen: FrozenTokenizer, max_length: int, **more: Any
    ) -> Self:
        """The actor that gets them fills its own hardware in."""
        more |= {"image_files": frozen.files()} if frozen.takes_images else {}
        return cls(model, rollout, Hardware(), frozen.id_count, frozen.stop_ids, max_length, frozen.rows_needed, **more)

    @property
    def takes_images(self) -> bool:
        return bool(self.image_files)

    @property
    def section(self) -> str:
        """Of the config, for messages."""
        return "rollout" if self.top_k is None else "teacher"

    def records_kept(self, request: "Request") -> bool:
        """Whether the request is truncated as training is, so that the learner may need each token's kept set."""
        return bool(request.temperature and request.top_k and request.top_k == self.rollout.kept_tokens)


@dataclass(frozen=True)
class Request:
    prompt_ids: tuple[int, ...]
    seeds: tuple[int, ...]  # one sample for each
    max_tokens: int
    temperature: float  # 0 takes the likeliest token
    is_complete: Callable[[Sequence[int]], bool] | None = None  # sees the sample after each token, and can end it
    step: int = 0  # of the requests that wait for room, the earliest step's go first
    top_p: float = 1
    top_k: int | None = None
    episode: int | None = None  # the same in all turns of one, so that the engine can keep its context


@dataclass
class Sample:
    """It includes the token that ended it."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)  # of the weights that sampled each token
    finish_reason: str | None = None
    prefilled: int = 0  # positions of its context that the engine computed for it, and did not find in a cache
    kept: list[np.ndarray] = field(default_factory=list)  # the IDs that each token was drawn from, if they are recorded
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)  # minus infinity for an ID that was not kept
    experts: list[np.ndarray] = field(default_factory=list)  # at the position that gave each token, layer by layer

    def append(self, token: int, logprob: float, request: Request, stop_ids: Sequence[int]) -> None:
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in stop_ids or (request.is_complete and request.is_complete(self.token_ids)):
            self.finish_reason = "stop"
        elif len(self.token_ids) == request.max_tokens:
            self.finish_reason = "length"

    def as_turn(self, context: Sequence[int]) -> Turn:
        columns: dict[str, np.ndarray] = {"logprobs": np.array(self.logprobs, np.float32)}
        columns["policy_versions"] = np.array(self.versions, np.int32)
        if self.kept:
            columns["kept_counts"] = np.array(list(map(len, self.kept)), np.int32)
            columns["kept_ids"] = np.concatenate(self.kept, dtype=np.int32)
        if self.top_ids:
            columns["top_ids"] = np.where(np.isinf(self.top_logprobs), NO_ID, self.top_ids).astype(np.int32)
            columns["top_logprobs"] = np.array(self.top_logprobs, np.float32).clip(min=NO_LOGPROB)
        if self.experts and len(self.experts[0]):  # a router that picks in a way of its own leaves no record
            columns[EXPERTS] = np.array(self.experts, np.int16)
        return Turn(context, self.token_ids, columns)


@dataclass(frozen=True)
class Context:
    prompt: tuple[int, ...]
    sampled: Sequence[int] = ()
    episode: int | None = None


class Engine(Protocol):
    name: str

    async def generate(self, request: Request) -> list[Sample]:
        """Logprobs are those of the distribution that was sampled: after temperature, over the IDs that were kept."""

    async def score(self, rows: Sequence[Context]) -> list[np.ndarray]:
        """For each row, [sampled tokens, 1 + top_k] at temperature 1: the token's logprob, then the highest ones."""

    async def load(self, folder: Path, version: int) -> None:
        """Takes an adapter and its rows, or a whole model. An adapter's folder stays until the next load.

        Open requests go on, from a cache that is computed anew with these weights.
        """

    async def release_cache(self) -> None:
        """Gives the cache's memory back to the device. Requests wait until `restore_cache`, also after a `load`."""

    async def restore_cache(self) -> None: ...

    async def until_dead(self) -> None:
        """Returns if a process of the engine's dies."""

    def close(self) -> None: ...


def can_use_vllm(hardware: Hardware) -> bool:
    if not find_spec("vllm"):
        return False
    from actors.engines.vllm_engine import runs_on

    return runs_on(hardware.device)


def create_engine(settings: EngineSettings) -> Engine:
    choice, section = settings.rollout.engine, settings.section
    if choice != "torch" and can_use_vllm(settings.hardware):
        from actors.engines.vllm_engine import VllmEngine

        return VllmEngine(settings)
    if choice == "vllm" and not find_spec("vllm"):
        raise InputError(f"{section}.engine: vLLM is not installed; install the `vllm` extra, or use torch")
    if choice == "vllm":
        raise InputError(f"{section}.engine: this build of vLLM cannot run on {settings.hardware.device}")
    if settings.rollout.tensor_parallel > 1 or settings.rollout.weight_transfer == "nccl":
        key = "tensor_parallel" if settings.rollout.tensor_parallel > 1 else "weight_transfer"
        raise InputError(f"{section}.{key} needs vLLM, and this run has the torch engine")
    from actors.engines.torch_engine import TorchEngine

    return TorchEngine(settings)
