"""Hands a group to the learner, through the object store."""

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError

from common.errors import PeerLostError


async def push(learner: ActorHandle, table: pa.Table) -> None:
    reference = ray.put(table)  # held until the learner answers, as an object dies with its last reference
    try:
        await learner.push.remote(reference)
    except RayActorError:
        raise PeerLostError("the learner was lost") from None
