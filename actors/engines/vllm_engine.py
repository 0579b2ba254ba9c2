"""vLLM's AsyncLLM as an engine. docs/architecture.md gives the reason for each setting that is fixed here."""

import asyncio
import dataclasses
import logging
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from vllm.config.lora import MaxLoRARanks
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs.engine import tokens_input
from vllm.logprobs import FlatLogprobs
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from actors.engines import (
    ENGINE_PART,
    PREFILL_TOKENS,
    TEACHER_PART,
    Context,
    EngineSettings,
    Request,
    Sample,
    vllm_images,
)
from common.errors import InputError, LostError, RunError
from common.hardware import GB
from common.model.adapters import ROWS_FILE
from common.model.downloads import copy_companions
from common.model.hub import read_model_config
from common.model.loading import grow, load_model
from common.model.routing import routers
from common.model.vocabulary_files import write_grown
from common.model.weight_files import fetched
from common.model.wrappers import auto_class

ADAPTER_ID = 1
TIES = 128  # room for the tokens that vLLM keeps beyond top-k, because they are as likely as the last
NO_RECORDING = re.compile(r"(AuxOutput Connector|--enable-return-routed-experts)[^.]*")  # how vLLM refuses it
ARGUMENTS = {field.name for field in dataclasses.fields(AsyncEngineArgs)}


def runs_on(device: str) -> bool:
    return current_platform.device_type == device


class VllmEngine:
    name = "vllm"

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._adapter: LoRARequest | None = None
        self._has_cache = True
        rows = (config := read_model_config(settings.model)).get_text_config().vocab_size
        self._records_experts = settings.records_experts and _has_routers(config, settings.model.trust_remote_code)
        self._image_token = config.image_token_id if settings.takes_images else None
        self._grown = tempfile.TemporaryDirectory(prefix="verbatim-grown-")
        model = settings.model.model_copy(update={"name": _folder(settings, rows, self._grown.name), "revision": None})
        settings = dataclasses.replace(settings, model=model, records_experts=self._records_experts)
        try:
            self._llm = self._start(settings, list(range(settings.id_count, rows)))
        except (ValueError, RuntimeError) as error:
            hint = "\nIf it cannot record the experts, set train.routing_replay: false" if self._records_experts else ""
            raise RunError(f"vLLM did not start (its log is above): {error}{hint}") from None
        # With this flag, vLLM's front end refuses greedy and untruncated requests, for the size of their sets. Its
        # core has its own copy by now, and is told to omit those sets.
        self._llm.model_config.return_sampling_mask = False
        self._bounds_sets = False

    def _start(self, settings: EngineSettings, masked: list[int]) -> AsyncLLM:
        try:
            return AsyncLLM.from_engine_args(_arguments(settings, masked))
        except ValueError as error:
            if not (self._records_experts and (refusal := NO_RECORDING.search(str(error)))):
                raise
        logging.getLogger(__name__).warning(f"warning: there is no routing replay with these arguments: {refusal[0]}")
        self._records_experts = False
        return AsyncLLM.from_engine_args(_arguments(dataclasses.replace(settings, records_experts=False), masked))

    async def generate(self, request: Request) -> list[Sample]:
        with self._alive():
            if (top_k := self._settings.rollout.kept_tokens) and not self._bounds_sets:
                self._bounds_sets = True
                await self._llm.collective_rpc("omit_sets_above", args=(2 * top_k + TIES,))
            # A request for each sample, as `n` would give them consecutive seeds. The prefix cache shares the prompt.
            return await asyncio.gather(*(self._sample(request, seed) for seed in request.seeds))

    async def score(self, rows: Sequence[Context]) -> list[np.ndarray]:
        with self._alive():
            return await asyncio.gather(*map(self._score, rows))

    async def load(self, folder: Path, version: int) -> None:
        with self._alive():
            await self._load(folder, version)

    async def _load(self, folder: Path, version: int) -> None:
        await self.pause()
        if lora := self._settings.model.lora:
            name, path = f"policy-{version}", str(folder)
            request = partial(LoRARequest, name, ADAPTER_ID, path, is_3d_lora_weight=lora.experts)
            if not await self._llm.add_lora(request(load_inplace=True)):
                raise RunError(f"vLLM did not take version {version} of the adapter")
            unused, *_ = await self._llm.collective_rpc("unused_adapter_layers", args=(ADAPTER_ID,))
            if unused:
                raise RunError(
                    f"vLLM's model has no place for {len(unused)} of the adapter's layers, such as {unused[0]}, and "
                    "would sample without them. Leave them out of model.lora.targets, `verbatim merge` an adapter that "
                    f"came with them, or use {self._settings.section}.engine: torch"
                )
            self._adapter = request()  # with the flag, every request would read it again
            if (folder / ROWS_FILE).exists():
                await self._llm.collective_rpc("write_rows", args=(path,))
        else:
            await self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        await self.resume(version)

    async def pause(self) -> None:
        with self._alive():
            await self._llm.pause_generation(mode="keep", clear_cache=True)  # the cache is the old weights'

    async def resume(self, version: int) -> None:
        with self._alive():
            await self._llm.update_weight_version(str(version))
            if self._has_cache:  # vLLM itself would schedule requests onto memory that is not there
                await self._llm.resume_generation()

    async def release_cache(self) -> None:
        await self.pause()
        with self._alive():
            self._has_cache = False
            await self._llm.release_kv_cache_memory()

    async def restore_cache(self) -> None:
        with self._alive():
            await self._llm.wake_up(["kv_cache"])  # which also resumes
            self._has_cache = True

    async def forget_weights(self) -> None:
        """Only while it is paused. It samples nonsense until all weights have come again."""
        with self._alive():
            await self._llm.collective_rpc("zero_matrices")

    async def transfer(self, method: str, *arguments: object) -> None:
        """A step of vLLM's own weight transfer, which the learner leads."""
        with self._alive():
            await getattr(self._llm, method)(*arguments)

    async def until_dead(self) -> None:
        with suppress(LostError), self._alive():
            await self._llm.collective_rpc("end_with", args=(os.getpid(),))
        while not self._llm.errored:
            await asyncio.sleep(1)

    def close(self) -> None:
        self._llm.shutdown()
        self._grown.cleanup()

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            if self._llm.errored:
                raise LostError("vLLM's engine died; if it said why, that is above") from None
            raise

    async def _score(self, row: Context) -> np.ndarray:
        """vLLM scores a prompt over the whole head, spare rows included, and without its prefix cache."""
        top_k = min(self._settings.top_k or 0, self._settings.id_count)
        parameters = SamplingParams(max_tokens=1, prompt_logprobs=top_k, flat_logprobs=True, detokenize=False)
        prompt = tokens_input([*row.prompt, *row.sampled])
        async for output in self._llm.generate(prompt, parameters, uuid.uuid4().hex, lora_request=self._adapter):
            found = output.prompt_logprobs
        assert isinstance(found, FlatLogprobs)
        first = found.start_indices[len(row.prompt)]
        return np.array(found.logprobs[first:], np.float32).reshape(len(row.sampled), 1 + top_k)

    async def _sample(self, request: Request, seed: int) -> Sample:
        parameters = SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k or 0,
            max_tokens=request.max_tokens,
            seed=seed,
            stop_token_ids=list(self._settings.stop_ids),
            ignore_eos=True,  # the frozen tokenizer's stop IDs are the only ones
            logprobs=self._settings.top_logprobs,
            flat_logprobs=True,
            detokenize=False,
            routed_experts_prompt_start=len(request.prompt_ids) - 1 if self._records_experts else 0,
            output_kind=RequestOutputKind.DELTA if request.is_complete else RequestOutputKind.FINAL_ONLY,
        )
        sample, name = Sample(), uuid.uuid4().hex
        prompt = vllm_images.prompt_of(request.prompt_ids, self._image_token, self._llm.model_config.dtype)
        stream = self._llm.generate(prompt, parameters, name, lora_request=self._adapter, priority=request.step)
        async with aclosing(stream):  # leaving early aborts the request
            async for output in stream:
                [part], sample.prefilled = output.outputs, len(request.prompt_ids) - (output.num_cached_tokens or 0)
                if part.token_ids:
                    self._extend(sample, part, request)
                if sample.finish_reason and not output.finished:  # the versions come with the last output alone
                    await self._llm.abort(name)
        if not sample.finish_reason:
            raise RunError(f"vLLM ended a sample after {len(sample.token_ids)} tokens, before any stop or limit")
        for span in part.weight_versions or []:
            version = 0 if span.version == "default" else int(span.version)
            sample.versions += [version] * (min(span.end, len(sample.token_ids)) - span.start)
        if len(sample.versions) != len(sample.token_ids):
            raise RunError("vLLM did not say which weights sampled each token")
        if self._records_experts:
            if part.routed_experts is None or len(part.routed_experts) < len(sample.token_ids):
                raise RunError("vLLM did not say which experts gave each token; set train.routing_replay: false")
            sample.experts = [own.flatten() for own in part.routed_experts[: len(sample.token_ids)]]
        return sample

    def _extend(self, sample: Sample, part: CompletionOutput, request: Request) -> None:
        assert isinstance(part.logprobs, FlatLogprobs)
        # For each position, the sampled token and then the likeliest ones.
        ids, logprobs = (
            np.reshape(column[:], (len(part.token_ids), -1)).tolist()
            for column in (part.logprobs.token_ids, part.logprobs.logprobs)
        )
        for index, token in enumerate(part.token_ids):
            if sample.finish_reason:
                break
            sample.append(token, logprobs[index][0], request, self._settings.stop_ids)
            if self._settings.records_kept(request):
                assert part.sampling_mask, "the engine was started to return kept sets"
                sample.kept.append(np.array(part.sampling_mask.token_ids[index], np.int32))
            if self._settings.top_logprobs:
                sample.top_ids.append(ids[index][1:])
                sample.top_logprobs.append(logprobs[index][1:])


def _folder(settings: EngineSettings, rows: int, scratch: str) -> str:
    """The model on this node, so that vLLM needs no hub. Its loader can neither grow a model nor round it to NF4."""
    if settings.model.quantization:
        dtype = getattr(torch, settings.model.compute_dtype(settings.hardware.device))
        grow(rounded := load_model(settings.model, dtype, "cpu", 0, keep_wrapper=True), settings.rows)
        rounded.save_pretrained(scratch, max_shard_size="5GB")
    elif rows < settings.rows or settings.takes_images:
        write_grown(settings.model, max(rows, settings.rows), Path(scratch))
    else:
        return fetched(settings.model)
    if settings.takes_images:
        copy_companions(settings.model, Path(scratch))
        for name, content in settings.image_files.items():
            Path(scratch, name).write_bytes(content)
    return scratch


def _arguments(settings: EngineSettings, masked: list[int]) -> AsyncEngineArgs:
    model, rollout, hardware = settings.model, settings.rollout, settings.hardware
    arguments = AsyncEngineArgs(
        model=model.name,
        revision=model.revision,
        trust_remote_code=model.trust_remote_code,
        load_format="safetensors",
        dtype=model.compute_dtype(hardware.device),
        max_model_len=settings.max_length,
        max_num_seqs=rollout.max_sequences,
        max_num_batched_tokens=_batched_tokens(settings),
        scheduling_policy="priority",
        skip_tokenizer_init=True,
        language_model_only=True,
        generation_config="vllm",
        logprobs_mode="processed_logprobs",
        return_sampling_mask=bool(rollout.kept_tokens),
        enable_return_routed_experts=settings.records_experts,
        enable_lora=bool(model.lora),
        enforce_eager=hardware.device == "cpu",
        tensor_parallel_size=rollout.tensor_parallel,
        # Inside a placement group the default is Ray, which would ask for the actor's GPUs a second time.
        distributed_executor_backend="mp" if rollout.tensor_parallel > 1 else "uni",
        worker_extension_cls="actors.engines.vllm_worker.WorkerExtension",
        enable_sleep_mode=settings.lends_cache,
        disable_log_stats=True,
    )
    if settings.takes_images:
        arguments = dataclasses.replace(arguments, **vllm_images.ARGUMENTS)
    if settings.top_k is not None:
        arguments.max_logprobs = max(1, settings.top_k)
    if masked:
        arguments.masked_token_ids = masked
    if model.lora:
        arguments.max_lora_rank = min(rank for rank in get_args(MaxLoRARanks) if rank >= model.lora.rank)
        arguments.enable_mixed_moe_lora_format = model.lora.experts  # or most architectures refuse PEFT's files
    if hardware.gpu_share:
        part = ENGINE_PART if settings.top_k is None else TEACHER_PART
        arguments.gpu_memory_utilization = part * min(1, hardware.gpu_share)
    if rollout.cache_gb:
        arguments.kv_cache_memory_bytes = int(rollout.cache_gb * GB)
    if rollout.weight_transfer == "nccl":
        arguments.weight_transfer_config = WeightTransferConfig(backend="nccl")
    return dataclasses.replace(arguments, **_user_arguments(rollout.vllm, settings.section))


def _has_routers(config: Any, trust_remote_code: bool) -> bool:
    """That the learner can make follow a recording."""
    if not getattr(config.get_text_config(), "num_experts_per_tok", None):
        return False
    with torch.device("meta"):
        return bool(routers(auto_class(config).from_config(config, trust_remote_code=trust_remote_code)))


def _batched_tokens(settings: EngineSettings) -> int:
    """What the memory plan allows one forward pass. Started as we start it, vLLM would take 2,048 on any GPU."""
    given = settings.rollout.vllm
    sequences = given.get("max_num_seqs") or settings.rollout.max_sequences
    whole_prompt = settings.max_length if given.get("enable_chunked_prefill") is False else 0
    return min(max(PREFILL_TOKENS, sequences, whole_prompt), sequences * settings.max_length)


def _user_arguments(given: dict[str, Any], section: str) -> dict[str, Any]:
    ours = {"model", "revision", "trust_remote_code", "load_format", "dtype", "max_model_len", "skip_tokenizer_init"}
    ours |= {"logprobs_mode", "enable_lora", "worker_extension_cls", "masked_token_ids", "scheduling_policy"}
    ours |= {"return_sampling_mask"}
    moved = {"tensor_parallel_size": "tensor_parallel", "kv_cache_memory_bytes": "cache_gb"}
    for name in given:
        if name not in ARGUMENTS:
            raise InputError(f"{section}.vllm.{name}: vLLM has no such engine argument")
        if name in moved:
            raise InputError(f"{section}.vllm.{name}: set {section}.{moved[name]} instead")
        if name in ours:
            raise InputError(f"{section}.vllm.{name}: Verbatim sets this argument itself; remove it")
    if not isinstance(speculation := given.get("speculative_config") or {}, dict):
        raise InputError(f"{section}.vllm.speculative_config must be a mapping, such as {{method: suffix}}")
    if (method := speculation.get("rejection_sample_method")) in ("synthetic", "fly"):
        raise InputError(
            f"{section}.vllm.speculative_config: with rejection_sample_method {method}, tokens are not drawn from the "
            "distribution whose logprobs they get, so the gradient would be biased; remove it"
        )
    return given
