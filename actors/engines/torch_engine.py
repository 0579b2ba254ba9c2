"""The embedded engine: plain torch, for machines and architectures without vLLM.

Between any two tokens, rows join and leave the batch, and the weights may change.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file

from actors.engines import Context, EngineSettings, Request, Sample, scoring
from actors.engines.cache import CachedDecoder
from actors.engines.decoders import Decoder, NativeDecoder
from actors.engines.sampling import draw, record_likeliest
from common.errors import InputError
from common.hardware import GB
from common.model.adapters import load_lora, rows_for_engine
from common.model.attention import NAME
from common.model.distribution import Distribution
from common.model.layouts import adopt_layouts, same_logprobs
from common.model.loading import Model, cached_values_per_token, grow, load_model, write_rows
from common.model.lora import pack_for_sampling, use_lean_lora
from common.model.routing import follow_routing
from common.model.source import ADAPTER_FILE
from common.model.vision import VisionTower

GATHER_S = 0.02


@dataclass(frozen=True)
class _Row:
    request: Request
    sample: Sample
    random: np.random.Generator  # its own, so that a sample does not depend on its neighbours in the batch
    done: asyncio.Future[Sample]


class TorchEngine:
    name = "torch"

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._dtype: torch.dtype = getattr(torch, settings.model.compute_dtype(settings.hardware.device))
        self._version = 0
        # By step and prompt, so that equal prompts share a prefill.
        self._waiting: dict[tuple[int, tuple[int, ...]], list[_Row]] = {}
        self._pump: asyncio.Task[None] | None = None
        self._live: list[_Row] = []
        self._to_score: list[Context] = []
        self._decoder: Decoder | None = None
        self._model: Model = None
        self._has_cache = asyncio.Event()
        self._has_cache.set()
        # All of torch's work is on one thread. Each thread that computes gets an OpenMP team, and once there are
        # more teams than fit the cores, their members sleep between operations and are slow to wake.
        self._thread = ThreadPoolExecutor(1, "torch-engine")
        self._thread.submit(settings.hardware.starting()(self._start)).result()

    async def generate(self, request: Request) -> list[Sample]:
        new_future = asyncio.get_running_loop().create_future
        rows = [_Row(request, Sample(), np.random.default_rng(seed), new_future()) for seed in request.seeds]
        self._waiting.setdefault((request.step, request.prompt_ids), []).extend(rows)
        if not self._pump or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        return await asyncio.gather(*(row.done for row in rows))

    async def score(self, rows: Sequence[Context]) -> list[np.ndarray]:
        if not self._to_score:
            self._scoring = asyncio.create_task(self._score_together())
        first = len(self._to_score)
        self._to_score += rows
        return [part.numpy() for part in (await asyncio.shield(self._scoring))[first : first + len(rows)]]

    async def load(self, folder: Path, version: int) -> None:
        await self._compute(self._load, folder, version)
        await self._compute(self._settings.hardware.release_memory)

    async def release_cache(self) -> None:
        self._has_cache.clear()
        await self._compute(self._drop_cache)

    async def restore_cache(self) -> None:
        self._has_cache.set()

    async def until_dead(self) -> None:
        await asyncio.Event().wait()  # it has no process of its own

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _compute(self, function: Callable[..., Any], *arguments: object) -> Any:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _start(self) -> None:
        settings = self._settings
        model = self._load_whole(settings.model.name)
        ids = torch.as_tensor(np.random.default_rng(0).integers(min(settings.id_count, 100), size=(2, 8)))
        ids[1, :2] = ids[0, :2]
        ids = ids.to(model.device)

        @torch.no_grad()
        def agrees() -> bool:
            decoder = CachedDecoder(model, 2, 8)
            for lengths in ((3, 3), (7, 4)):  # the rows fork, and then each goes on from what it kept
                decoder.keep([])
                decoder.add([Context(tuple(ids[n, :length].tolist()), (), n) for n, length in enumerate(lengths)], 8)
            found = decoder.step(ids[[0, 1], [7, 4]].tolist())
            return same_logprobs(found.float().log_softmax(-1), expected, self._dtype)

        with torch.no_grad():
            logits = model(ids, use_cache=False).logits.float()
        expected = logits[[0, 1], [7, 4]].log_softmax(-1)
        self.why_native = adopt_layouts(model, agrees)
        if settings.takes_images and self.why_native:
            raise InputError(f"model.name: the torch engine cannot give this model images, as {self.why_native}")
        self._model, self._most_rows = model, settings.rollout.max_sequences
        if cache_gb := settings.rollout.cache_gb:
            row_bytes = cached_values_per_token(model.config) * self._dtype.itemsize * settings.max_length
            self._most_rows = max(1, min(self._most_rows, int(cache_gb * GB // row_bytes)))
        if settings.top_k is not None:
            [found] = self._score([Context((int(ids[0, 0]),), ids[0, 1:].tolist())])
            own = logits[0, :-1, : settings.id_count].log_softmax(-1).gather(1, ids[0, 1:, None])
            if not same_logprobs(found[:, :1], own.cpu(), self._dtype):
                raise InputError(
                    f"teacher.name: {model.config.model_type} models change their logits in a way that the torch "
                    "engine does not know; use teacher.engine: vllm"
                )

    @torch.inference_mode()
    def _score(self, rows: Sequence[Context]) -> list[torch.Tensor]:
        distribution = Distribution.of(self._model, self._settings.id_count, 1, self._settings.top_k)
        with self._autocast():
            return scoring.score(self._model, distribution, rows, not self.why_native)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)

    def _load_whole(self, name: str) -> Model:
        settings = self._settings
        source = settings.model.model_copy(update={"name": name})
        device = settings.hardware.device  # on a CPU, to widen 4-bit weights for each token would be far too slow
        model = load_model(source, self._dtype, device, settings.max_length, keeps_4_bits=device != "cpu")
        self._records_experts = settings.records_experts and follow_routing(model)
        self._tower = VisionTower(model) if settings.takes_images else None
        grow(model, settings.rows)
        return model

    def _load(self, folder: Path, version: int) -> None:
        self._decoder = None  # its cache is the old weights'
        if not (folder / ADAPTER_FILE).exists():
            self._model = self._tower = None  # first, so that two copies never share the device
            self._model = self._load_whole(str(folder))
            if not self.why_native:
                self._model.set_attn_implementation(NAME)
        else:
            if not isinstance(self._model, PeftModel):
                config = PeftConfig.from_pretrained(str(folder))
                self._model = PeftModel(self._model, config, autocast_adapter_dtype=False).eval()
                use_lean_lora(self._model)
            load_lora(self._model, load_file(folder / ADAPTER_FILE))
            write_rows(self._model, rows_for_engine(folder))
            pack_for_sampling(self._model)
        self._version = version

    def _drop_cache(self) -> None:
        self._decoder = None
        self._settings.hardware.release_memory()

    async def _score_together(self) -> list[torch.Tensor]:
        """All that arrives together, or while the last pass runs, shares one."""
        await self._compute(lambda: None)
        seen = 0
        while seen != (seen := len(self._to_score)):
            await asyncio.sleep(GATHER_S)
        rows, self._to_score = self._to_score, []
        found = await self._compute(self._score, rows)
        self._thread.submit(self._settings.hardware.release_memory)
        return found

    async def _serve(self) -> None:
        while self._waiting or self._live:
            # Requests that were made together start together, so that a run's batches do not depend on timing.
            seen = 0
            while not self._live and seen != (seen := sum(map(len, self._waiting.values()))):
                await asyncio.sleep(GATHER_S)
            await self._has_cache.wait()
            joining = self._admit()
            rows = self._live + joining
            try:
                await self._compute(self._advance, joining)
            except Exception as error:
                self._live, self._decoder = [], None
                for row in (row for row in rows if not row.done.done()):
                    row.done.set_exception(error)
            for row in rows:
                if row.sample.finish_reason and not row.done.done():  # it may have been cancelled
                    row.done.set_result(row.sample)
        self._thread.submit(self._settings.hardware.release_memory)

    def _admit(self) -> list[_Row]:
        """The most urgent rows that fit. A prompt's rows are parted only if they could never fit together."""
        joining: list[_Row] = []
        while self._waiting and not (self.why_native and (self._live or joining)):
            key, rows = min(self._waiting.items(), key=lambda entry: entry[0][0])
            room = self._most_rows - len(self._live) - len(joining)
            if room < min(len(rows), self._most_rows):
                break
            joining += rows[:room]
            del rows[:room]
            if not rows:
                del self._waiting[key]
        return joining

    @torch.inference_mode()
    def _advance(self, joining: list[_Row]) -> None:
        """One more token for each row."""
        if not self._decoder:
            cached = CachedDecoder(self._model, self._most_rows, self._settings.max_length, self._tower)
            self._decoder = NativeDecoder(self._model) if self.why_native else cached
            self._live, joining = [], self._live + joining
        parts, experts = [], list[np.ndarray]()
        with self._autocast():
            if self._live:
                parts.append(self._decoder.step([row.sample.token_ids[-1] for row in self._live]))
                experts += list(self._decoder.experts)
            if joining:
                length = max(len(row.request.prompt_ids) + row.request.max_tokens for row in joining)
                contexts = [Context(r.request.prompt_ids, r.sample.token_ids, r.request.episode) for r in joining]
                first, computed = self._decoder.add(contexts, length)
                parts.append(first)
                experts += list(self._decoder.experts)
                for row, count in zip(joining, computed, strict=True):
                    row.sample.prefilled += count
        rows, logits = self._live + joining, torch.cat(parts)[:, : self._settings.id_count].float()
        requests = [row.request for row in rows]
        tokens, chosen, logprobs = draw(logits, requests, [row.random.random() for row in rows])
        record_likeliest(logprobs, requests, [row.sample for row in rows], self._settings)
        for row, token, logprob in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
            row.sample.append(token, logprob, row.request, self._settings.stop_ids)
            row.sample.versions.append(self._version)
        for row, own in zip(rows, experts, strict=True) if self._records_experts else ():
            row.sample.experts.append(own)
        if len(kept := [index for index, row in enumerate(rows) if not row.sample.finish_reason]) < len(rows):
            self._decoder.keep(kept)
        if self._decoder.is_empty:
            self._decoder = None
        self._live = [rows[index] for index in kept]
