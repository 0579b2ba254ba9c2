"""What vLLM asks of a platform. Its own CPU platform will not do, as that needs the kernels of another build."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class PlatformWithoutGpu(Platform):
    _enum = PlatformEnum.OOT  # for which vLLM's layers use plain torch in place of compiled kernels
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        vllm_config.parallel_config.worker_cls = "vllm_without_gpu.worker.WorkerWithoutGpu"

    @classmethod
    def get_attn_backend_cls(cls, *_: Any, **__: Any) -> str:
        return "vllm_without_gpu.attention.PlainAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"  # the Triton one has no fp32

    @classmethod
    def import_kernels(cls) -> None:
        """They would not load without a CUDA driver."""

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0.0

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 1
