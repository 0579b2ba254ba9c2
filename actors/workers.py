"""Starts a process for users' code, on its rollout actor's node."""

from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from common.errors import InputError
from common.user_code import Host

TRIES = 3  # one death may be chance
LOST = RayActorError, OutOfMemoryError  # the second is for an actor that Ray's memory monitor killed


async def start_worker(kind: type[Host], what: str, *setup: object, **options: object) -> tuple[ActorHandle, Any]:
    """The worker, and what its `load` returned."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    remote: Any = ray.remote(kind).options(num_cpus=0, scheduling_strategy=here, enable_task_events=False, **options)
    for _ in range(TRIES):
        worker = remote.remote(",".join(map(str, ray.get_gpu_ids())))
        try:
            return worker, await worker.load.remote(*setup)
        except RayTaskError as error:
            raise error.cause from None
        except LOST:
            ray.kill(worker)
    raise InputError(f"a process died {TRIES} times while it imported the {what}")
