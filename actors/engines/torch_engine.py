"""The embedded engine: plain torch, for machines and architectures without vLLM."""

import asyncio
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from peft import PeftConfig, PeftModel
from safetensors.torch import load_file
from torch import Tensor

from actors.engines import EngineSettings, Request, Sample
from actors.engines.decoders import CachedDecoder, Decoder, NativeDecoder
from common.adapters import load_lora, rows_for_engine
from common.attention import adopt_layouts, same_logprobs
from common.models import Model, grow, load_model, write_rows
from common.source import ADAPTER_FILE

Waiting = tuple[Request, asyncio.Future[list[Sample]]]

GATHER_S = 0.02


@dataclass(frozen=True)
class _Live:
    request: Request
    sample: Sample
    random: np.random.Generator  # its own, so that a sample does not depend on its neighbours in the batch


class TorchEngine:
    name = "torch"

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._dtype: torch.dtype = getattr(torch, settings.model.compute_dtype(settings.hardware.device))
        self._version = 0
        self._waiting: deque[Waiting] = deque()
        self._pump: asyncio.Task[None] | None = None
        self._model: Model = None
        # All of torch's work is on one thread. Each thread that computes gets an OpenMP team, and once there are
        # more teams than fit the cores, their members sleep between operations and are slow to wake.
        self._thread = ThreadPoolExecutor(1, "torch-engine")
        self._thread.submit(settings.hardware.prepare).result()
        self._thread.submit(self._load_whole, settings.model.name).result()

    async def generate(self, request: Request) -> list[Sample]:
        future: asyncio.Future[list[Sample]] = asyncio.get_running_loop().create_future()
        self._waiting.append((request, future))
        # The pump starts after the tasks that are ready now, so requests made together are batched together.
        if not self._pump or self._pump.done():
            self._pump = asyncio.create_task(self._serve())
        return await future

    async def load(self, folder: Path, version: int) -> None:
        await asyncio.wrap_future(self._thread.submit(self._load, folder, version))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _load(self, folder: Path, version: int) -> None:
        if not (folder / ADAPTER_FILE).exists():
            self._load_whole(str(folder))
        else:
            if not isinstance(self._model, PeftModel):
                self._model = PeftModel(self._model, PeftConfig.from_pretrained(str(folder))).eval()
            load_lora(self._model, load_file(folder / ADAPTER_FILE))
            write_rows(self._model, rows_for_engine(folder))
        self._version = version

    def _load_whole(self, name: str) -> None:
        settings = self._settings
        self._model = None  # first, so that two copies never share the device
        source = settings.model.model_copy(update={"name": name})
        model = load_model(source, self._dtype, settings.hardware.device, settings.max_length)
        grow(model, settings.rows)
        ids = torch.as_tensor(np.random.default_rng(0).integers(min(settings.id_count, 100), size=(2, 8)))
        ids = ids.to(model.device)

        @torch.no_grad()
        def agrees() -> bool:
            decoder = CachedDecoder(model, 8)
            decoder.prefill([ids[0, :7].tolist(), ids[1, :4].tolist()], [1, 1])
            logits = decoder.step(torch.stack([ids[0, 7], ids[1, 4]]))
            return same_logprobs(logits.float().log_softmax(-1), expected, self._dtype)

        with torch.no_grad():
            expected = model(ids, use_cache=False).logits[[0, 1], [7, 4]].float().log_softmax(-1)
        self.why_native = adopt_layouts(model, agrees)
        self._model = model

    async def _serve(self) -> None:
        while self._waiting:
            # Episodes come back from their tools one by one, and a batch of few costs nearly as much as one of all.
            seen = 0
            while seen != len(self._waiting):
                seen = len(self._waiting)
                await asyncio.sleep(GATHER_S)
            batch = self._take()
            try:
                await asyncio.wrap_future(self._thread.submit(self._decode, batch, asyncio.get_running_loop()))
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            if not self._waiting:
                self._thread.submit(self._settings.hardware.release_memory)

    def _take(self) -> list[Waiting]:
        """The oldest requests that fit, with equal prompts side by side so that they share a prefill."""
        by_prompt: dict[tuple[int, ...], list[Waiting]] = {}
        for waiting in self._waiting:
            by_prompt.setdefault(waiting[0].prompt_ids, []).append(waiting)
        batch: list[Waiting] = []
        room = self._settings.rollout.max_sequences
        for waiting in chain(*list(by_prompt.values())[: 1 if self.why_native else None]):
            if (room := room - len(waiting[0].seeds)) < 0 and batch:
                break
            batch.append(waiting)
        taken = {future for _, future in batch}
        self._waiting = deque(waiting for waiting in self._waiting if waiting[1] not in taken)
        return batch

    @torch.inference_mode()
    def _decode(self, batch: Sequence[Waiting], loop: asyncio.AbstractEventLoop) -> None:
        requests = [request for request, _ in batch]
        open_requests = {future: [Sample(self._version) for _ in request.seeds] for request, future in batch}
        live = [
            _Live(request, sample, np.random.default_rng(seed))
            for request, future in batch
            for sample, seed in zip(open_requests[future], request.seeds, strict=True)
        ]
        length = max(len(request.prompt_ids) + request.max_tokens for request in requests)
        decoder: Decoder = NativeDecoder(self._model) if self.why_native else CachedDecoder(self._model, length)
        with torch.autocast(self._model.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            counts = Counter(row.request.prompt_ids for row in live)
            logits = decoder.prefill(list(counts), list(counts.values()))
            while True:
                tokens, logprobs = _draw(logits[:, : self._settings.id_count].float(), live)
                for row, token, logprob in zip(live, tokens.tolist(), logprobs.tolist(), strict=True):
                    row.sample.append(token, logprob, row.request, self._settings.stop_ids)
                for future, samples in list(open_requests.items()):
                    if all(sample.finish_reason for sample in samples):  # its rewards need not wait for the rest
                        loop.call_soon_threadsafe(_resolve, future, open_requests.pop(future))
                if not (kept := _compact([not row.sample.finish_reason for row in live])):
                    return
                if len(kept) < len(live):
                    decoder.keep(kept)
                    live, tokens = [live[index] for index in kept], tokens[kept]
                logits = decoder.step(tokens)


def _draw(logits: Tensor, rows: Sequence[_Live]) -> tuple[Tensor, Tensor]:
    temperatures = logits.new_tensor([row.request.temperature for row in rows])[:, None]
    logprobs = (logits / temperatures.where(temperatures > 0, 1)).log_softmax(-1)
    if any(row.request.top_k or row.request.top_p < 1 for row in rows):
        logprobs = _truncated(logprobs, rows)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # fp32 would round rare tokens away
    points = cumulative.new_tensor([row.random.random() for row in rows])[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points, right=True).clamp(max=logits.shape[1] - 1)
    if not temperatures.all():
        tokens = tokens.where(temperatures > 0, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _truncated(logprobs: Tensor, rows: Sequence[_Live]) -> Tensor:
    """Top-k, and then top-p of what is left, as in vLLM."""
    ranked, order = logprobs.sort(descending=True)
    top_k = order.new_tensor([row.request.top_k or ranked.shape[1] for row in rows])[:, None]
    ranked = ranked.masked_fill(torch.arange(ranked.shape[1], device=order.device) >= top_k, -torch.inf)
    top_p = ranked.new_tensor([row.request.top_p for row in rows])[:, None]
    shares = ranked.softmax(-1)
    ranked = ranked.masked_fill((shares.cumsum(-1) - shares >= top_p) & (top_p < 1), -torch.inf)
    return logprobs.scatter(1, order, ranked.log_softmax(-1))


def _compact(alive: Sequence[bool]) -> list[int]:
    """The live rows, with the last ones moved into the holes, so that little of the cache is copied."""
    count = sum(alive)
    tail = (index for index in range(count, len(alive)) if alive[index])
    return [index if alive[index] else next(tail) for index in range(count)]


def _resolve(future: asyncio.Future[list[Sample]], samples: list[Sample]) -> None:
    if not future.done():  # it may have been cancelled
        future.set_result(samples)
