"""Tries torch against the driver, each GPU, bf16, and NCCL between the GPUs."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from common.errors import RunError
from common.hardware import GB
from verbatim.commands.doctor.findings import Finding
from verbatim.commands.doctor.trials import Setup

LEAST_FREE = 0.9  # the share of a GPU that vLLM asks for
ELSEWHERE = "Run this again where you will train."


def try_devices(_: Setup, folder: Path) -> Iterator[Finding]:
    yield _build()
    if not (count := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield Finding("gpus", "not tried", "torch has no GPU, so the rest is tried on the CPU", ELSEWHERE)
        yield Finding("bf16", "not tried", "a run on a CPU computes in fp32", ELSEWHERE)
    else:
        yield _gpus(count)
        yield _bf16(count)
    if count < 2:
        yield Finding("nccl", "not tried", f"it needs two GPUs, and torch has {count}", ELSEWHERE)
    else:
        if set(sums := add_up("cuda", count, folder)) != {count * (count + 1) / 2}:
            raise RunError(f"the GPUs added up the numbers from 1 to {count}, and got {sums}")
        yield Finding("nccl", "pass", f"{count} processes, each on a GPU, added up their tensors")


def add_up(device: str, count: int, folder: Path) -> list[float]:
    """Each of so many processes gives its number, from 1, to an all-reduce. Returns what each got."""
    for variable in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    spawn(_add_as_rank, (device, count, folder), count)
    return [float((folder / f"sum-{rank}").read_text()) for rank in range(count)]


def _add_as_rank(rank: int, device: str, count: int, folder: Path) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", world_size=count, rank=rank)
    values = torch.full((2**20,), rank + 1.0, device=device)
    dist.all_reduce(values)
    (folder / f"sum-{rank}").write_text(str(values.double().mean().item()))
    dist.destroy_process_group()


def _build() -> Finding:
    target = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "CPUs"
    driver = _driver()
    message = f"{torch.__version__}, built for {target}; " + (f"driver {driver}" if driver else "no NVIDIA driver")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if driver and not is_hidden and not torch.cuda.is_available():
        try:
            torch.cuda.init()  # which says why
        except (RuntimeError, AssertionError) as error:
            raise RunError(f"{message}. It cannot use this machine's GPU: {error}") from None
    return Finding("torch", "pass", message)


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return None
    # Its complaint, such as a library that does not match the kernel's module, is on standard output too.
    first_line = (result.stdout or result.stderr).strip().partition("\n")[0]
    return first_line if not result.returncode or Path("/dev/nvidiactl").exists() else None


def _gpus(count: int) -> Finding:
    parts, is_busy = [], False
    for index in range(count):
        free, total = torch.cuda.mem_get_info(index)
        _multiply(index, torch.float32)
        parts.append(f"{index}: {torch.cuda.get_device_name(index)}, {free / GB:.0f} of {total / GB:.0f} GB free")
        is_busy |= free < LEAST_FREE * total
    if is_busy:
        remedy = "A run plans for all of a GPU's memory. End what else uses it, or hide it with CUDA_VISIBLE_DEVICES."
        return Finding("gpus", "warn", "; ".join(parts), remedy)
    return Finding("gpus", "pass", "; ".join(parts))


def _bf16(count: int) -> Finding:
    for index in range(count):
        with torch.cuda.device(index):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                message = f"GPU {index} has no bf16, so the rest is tried in fp32"
                return Finding("bf16", "warn", message, "Set model.dtype: float32.")
        _multiply(index, torch.bfloat16)
    return Finding("bf16", "pass", "each GPU's product of two matrices is right")


def _multiply(index: int, dtype: torch.dtype) -> None:
    matrix = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    expected = matrix @ matrix
    try:
        on_gpu = matrix.to(f"cuda:{index}", dtype)
        error = float(((on_gpu @ on_gpu).float().cpu() - expected).norm() / expected.norm())
    except RuntimeError as failure:
        raise RunError(f"GPU {index} cannot multiply in {dtype}: {failure}") from None
    if not error < 0.02:
        raise RunError(f"GPU {index}'s product of two matrices in {dtype} is off by {error:.0%}")
