"""The device and the threads that an actor was given, and how its process makes use of them."""

import ctypes
import os
import platform
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

GB = 1e9
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3  # from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    device: str = "cpu"
    threads: int | None = None  # set on a CPU
    gpu_share: float = 0  # the GPUs that this actor has reserved, or its part of one

    @property
    def shares_gpu(self) -> bool:
        return 0 < self.gpu_share < 1

    def prepare(self) -> None:
        """Called on the thread that will compute."""
        if not self.threads:
            return
        # oneDNN keeps a kernel for each length that it has seen, and by default 1,024 of them: 400 MB.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "128")
        import torch  # here, so that the run loop does not load it

        torch.set_flush_denormal(True)  # on Intel they make a product 20 times slower. Later threads inherit this
        torch.set_num_threads(self.threads)
        # By default glibc returns each freed activation to the kernel, and the next one faults its pages in again.
        if platform.libc_ver()[0] == "glibc":
            for option, size in {M_MMAP_THRESHOLD: 2**25, M_TOP_PAD: 2**26, M_TRIM_THRESHOLD: 2**31 - 1}.items():
                ctypes.CDLL(None).mallopt(option, size)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """The learner and an engine take turns on the same cores, but load at once. Threads that compete then spin."""
        self.prepare()
        if not self.threads:
            yield
            return
        import torch

        torch.set_num_threads(max(1, self.threads // 2))
        try:
            yield
        finally:
            torch.set_num_threads(self.threads)

    def gpu_bytes(self) -> int:
        import torch

        return torch.cuda.get_device_properties().total_memory

    def peak_bytes(self) -> int:
        """Since the process began: its tensors on a GPU, or all of its resident memory on a CPU."""
        if self.device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        import torch

        return torch.cuda.max_memory_allocated()

    def release_memory(self) -> None:
        """Hands torch's idle GPU memory back, if another process is about to need it."""
        if self.shares_gpu:
            import torch

            torch.cuda.empty_cache()
