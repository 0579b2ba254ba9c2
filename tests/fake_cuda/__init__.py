"""Runs the learner at a real model's size, on "cuda" tensors that have shapes and no values."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from transformers import AutoConfig

HERE = Path(__file__).parent
SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings"
QWEN3 = {"4B": (36, 2560, 9728, 32, True), "32B": (64, 5120, 25600, 64, False)}


def write_config(size, folder, **changes):
    """A model's folder with no weights."""
    values = dict(zip(SIZES, QWEN3[size], strict=True)) | {"num_key_value_heads": 8, "head_dim": 128} | changes
    AutoConfig.for_model("qwen3", vocab_size=151936, **values).save_pretrained(folder)
    return folder


def measure(config, scratch):
    return run("step", config.model_dump_json(exclude_unset=True), scratch)


def run(module, argument, scratch):
    """What one of these modules finds. It needs a process of its own, to load the runtime's stand-in before torch."""
    library = scratch / "libcuda.so.1"  # torch opens the driver by this name
    [header] = Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda_runtime_api.h")
    build = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-I", header.parent, "-o", library]
    subprocess.run([*build, HERE / "runtime.c"], check=True)
    printed = subprocess.check_output(
        [sys.executable, "-m", f"{__name__}.{module}", argument],
        env=os.environ | {"LD_PRELOAD": str(library)},
        cwd=HERE.parents[1],
    )
    return json.loads(printed.splitlines()[-1])
