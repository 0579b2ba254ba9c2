"""Decides what the learner and each engine's actor reserve, and reserves all of it or none."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from common.config import Config, Request, RunKind
from common.errors import RunError
from common.hardware import Hardware
from verbatim.runtime import stopping

Bundle = dict[str, float]

SIDES = "learner rank(s)", "rollout actor(s)", "teacher(s)"


T = TypeVar("T")


class Sides(NamedTuple, Generic[T]):
    """A value for each kind of actor that has a model."""

    learner: T
    engine: T
    teacher: T


class Slot(NamedTuple):
    options: dict[str, object]  # for the actor's `.options()`
    hardware: Hardware


@dataclass(frozen=True)
class Slots:
    learners: list[Slot]  # by rank; an evaluation has none
    rollouts: list[Slot]  # and SFT has none of these
    teachers: list[Slot]
    wait_until_placed: Callable[[], None]  # Ray places a dead node's part again, once there is room

    @property
    def gpu_shares(self) -> Sides[float]:
        """The GPUs that one actor reserves."""
        return Sides(*(s[0].hardware.gpu_share if s else 0 for s in (self.learners, self.rollouts, self.teachers)))


def bundles(config: Config, kind: RunKind, cpus: float, gpus: float) -> tuple[list[Bundle], ...]:
    """Each learner rank's, rollout actor's and teacher's. With too few GPUs for one each, they share if they can."""
    ranks = 0 if kind == "eval" else config.train.ranks
    actors = 0 if kind == "sft" else config.rollout.actors
    workers = config.rollout.tensor_parallel
    teachers, their_workers = (config.teacher.actors, config.teacher.tensor_parallel) if config.teacher else (0, 1)
    default_cpus = min(1, max(0.01, _round_down(cpus / (ranks + actors + teachers))))
    apart = teachers if gpus > teachers else 0  # a teacher is the larger model, so it is the first to get a whole GPU
    default_gpus = _round_down(1 / math.ceil((ranks + actors + teachers - apart) / (gpus - apart))) if gpus else 0
    sends_by_nccl = ranks and actors and config.rollout.weight_transfer == "nccl"
    is_spread = ranks > 1 or (actors and workers > 1) or their_workers > 1
    if sends_by_nccl or (gpus and is_spread):  # NCCL refuses two members on one GPU
        default_gpus = 1

    def bundle(request: Request, devices: int, default: float = default_gpus) -> Bundle:
        each = default if request.gpus is None else request.gpus
        wanted = {"CPU": request.cpus or default_cpus, "GPU": each * devices}
        return {name: amount for name, amount in wanted.items() if amount}

    return (
        [bundle(config.resources.learner, 1)] * ranks,
        [bundle(config.resources.rollout, workers)] * actors,
        [bundle(config.resources.teacher, their_workers, 1 if apart else default_gpus)] * teachers,
    )


@contextmanager
def reserved(config: Config, kind: RunKind, can_grow: bool) -> Iterator[Slots]:
    total = ray.cluster_resources()
    sides = bundles(config, kind, total.get("CPU", 0), total.get("GPU", 0))
    group = placement_group([bundle for side in sides for bundle in side])
    timeout = config.resources.timeout_s if can_grow else min(config.resources.timeout_s, 10)

    def wait_until_placed() -> None:
        deadline = time.monotonic() + timeout
        while not group.wait(1):
            stopping.check()
            if time.monotonic() > deadline:
                raise RunError(_shortfall(sides, timeout))

    try:
        wait_until_placed()
        nodes = [node for _, node in sorted(placement_group_table(group)["bundles_to_node_id"].items())]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        slots: list[list[Slot]] = []
        for side in sides:
            first = sum(map(len, slots))
            slots.append([])
            for index, bundle in enumerate(side, first):
                gpus, node = bundle.get("GPU", 0), nodes[index]
                # In synchronous training the sides take turns, so each may use a node's every core.
                at_once = (nodes if config.train.max_staleness else nodes[first : first + len(side)]).count(node)
                threads = None if gpus else max(1, int(cores[node] // at_once))
                strategy = PlacementGroupSchedulingStrategy(group, index)
                options = {"num_cpus": bundle["CPU"], "num_gpus": gpus, "scheduling_strategy": strategy}
                slots[-1].append(Slot(options, Hardware("cuda" if gpus else "cpu", threads, gpus)))
        yield Slots(slots[0], slots[1], slots[2], wait_until_placed)
    finally:
        remove_placement_group(group)


def amounts(resources: Bundle) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def _shortfall(sides: Sequence[list[Bundle]], timeout: float) -> str:
    lines = [
        f"the run could not be placed within {timeout:g} s. Each actor must fit on one node.",
        *(f"  each of {len(s)} {name} needs {amounts(s[0])}" for name, s in zip(SIDES, sides, strict=True) if s),
        *(f"  node {n['NodeManagerAddress']} has {amounts(n['Resources'])}" for n in ray.nodes() if n["Alive"]),
        f"  {amounts(ray.available_resources())} are free in all",
        "Lower what `resources` asks for, train.ranks, or the number or tensor_parallel of the actors; or raise "
        "resources.timeout_s to wait longer",
    ]
    return "\n".join(lines)


def _round_down(amount: float) -> float:
    return math.floor(amount * 100) / 100
