"""Starts Ray as a run does, and has a worker import our code."""

from collections.abc import Iterator
from pathlib import Path

import ray

from common.groups import derive_seed
from verbatim.commands.doctor.findings import Finding
from verbatim.commands.doctor.trials import Setup
from verbatim.runtime import cluster
from verbatim.runtime.placement import amounts


def try_ray(setup: Setup, _: Path) -> Iterator[Finding]:
    with cluster.connected():
        ray.get(ray.remote(lambda: derive_seed()).remote())
        resources = ray.cluster_resources()
    message = f"it started with {amounts(resources)}, and a worker ran"
    if setup.device == "cuda" and not resources.get("GPU"):
        remedy = "Ray finds GPUs through the driver's libnvidia-ml. Install it, or mount it in the container."
        yield Finding("ray", "fail", f"{message}; but torch has a GPU, which a run would not use", remedy)
    else:
        yield Finding("ray", "pass", message)
