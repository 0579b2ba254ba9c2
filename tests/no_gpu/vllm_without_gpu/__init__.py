"""Runs vLLM's GPU code on a CPU: its scheduler, worker, model runner, sampler and LoRA, with Triton interpreted.

It shows that our use of vLLM is right. It says nothing of speed, CUDA kernels' rounding, CUDA graphs or NCCL.
scripts/vllm-without-gpu installs it and turns it on.
"""

import os
import sys


def choose_platform() -> str | None:
    """vLLM asks this in each of its processes."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        return None
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # otherwise vLLM, finding no driver, turns Triton off
    sys.modules.setdefault("b12x", None)  # optional GPU kernels, which take seconds to import
    return "vllm_without_gpu.platform.PlatformWithoutGpu"
