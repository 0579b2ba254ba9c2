"""What the benchmarks share: a fresh process for each side, and one way of stating a spread."""

import importlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = len(os.sched_getaffinity(0))


def alone(function, *arguments):
    """Calls it in a fresh process, so that no side inherits another's threads or memory. All values are JSON."""
    module = sys.modules[function.__module__].__spec__.name
    with tempfile.NamedTemporaryFile("r") as result:
        call = json.dumps([module, function.__name__, arguments, result.name], default=str)
        subprocess.run([sys.executable, "-m", __spec__.name, call], check=True, stdout=sys.stderr)
        return json.load(result)


def spread(values, form=".1f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(slow, fast):
    """Of the medians, and from the least to the most favourable pair."""
    return f"{median(slow) / median(fast):.2f} ({min(slow) / max(fast):.2f} to {max(slow) / min(fast):.2f})"


def describe_machine(*packages):
    print(f"{platform.machine()}, {THREADS} threads;", ", ".join(f"{name} {version(name)}" for name in packages))


if __name__ == "__main__":
    module, name, arguments, path = json.loads(sys.argv[1])
    Path(path).write_text(json.dumps(getattr(importlib.import_module(module), name)(*arguments)))


def freeze(model):
    from common.model.source import Source
    from common.tokenizer import freezing

    return freezing.freeze(Source.of(model))


def new_trainer(config, frozen, device, max_length, shares_gpu=False):
    from common.model.source import Source
    from learner.settings import LearnerSettings
    from learner.trainer import Trainer

    settings = LearnerSettings.of(config, "train", Source.of(config.model), max_length)
    return Trainer(replace(settings, shares_gpu=shares_gpu), frozen, device)
