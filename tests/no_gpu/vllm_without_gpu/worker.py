"""vLLM's GPU worker, less the parts that set up, measure and warm up a device."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_without_gpu import experts, interpreter

DEFAULT_CACHE_BYTES = 64 * 2**20


def do_nothing(*_: Any, **__: Any) -> None:
    pass


class Synchronous:
    """Serves as a stream and as an event, since a CPU leaves nothing to wait for."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = do_nothing


class SpoilingSleep(SleepModeBackend):
    """Frees no memory, but leaves the cache as useless as a GPU would, so that reading it again shows."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def suspend(self, discardable: Collection[int] = ()) -> None:
        assert not discardable, "only a sleep that keeps the weights is imitated"
        self.discard(("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        assert tags == ("kv_cache",), tags
        for cache in self._worker.model_runner.kv_caches:
            cache.fill_(torch.nan)

    resume = do_nothing


class WorkerWithoutGpu(Worker):
    @property
    def sleep_mode_backend(self) -> SleepModeBackend:
        return SpoilingSleep(self)

    def init_device(self) -> None:
        interpreter.speed_up()
        experts.install()
        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this kernel, and vLLM has a torch form of it
        # The model runner calls these on every platform.
        torch.Stream = torch.Event = torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = Synchronous
        torch.accelerator.set_stream = torch.accelerator.synchronize = torch.accelerator.empty_cache = do_nothing
        torch.cuda.get_device_capability = lambda device=None: (9, 0)
        torch.accelerator.get_memory_info = lambda device=None: (0, 0)

        self.device = torch.device("cpu")
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, backend="gloo"
        )
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0, encoder=0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()
