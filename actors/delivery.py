"""Hands a group to the learner, through the object store."""

import pyarrow as pa
import ray
from ray.actor import ActorHandle

from actors.workers import LOST
from common.errors import PeerLostError


async def push(learner: ActorHandle, table: pa.Table) -> None:
    reference = ray.put(table)  # held until the learner answers, as an object dies with its last reference
    try:
        await learner.push.remote(reference)
    except LOST:
        raise PeerLostError("the learner was lost") from None
