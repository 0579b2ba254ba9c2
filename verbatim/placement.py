"""Decides what the learner and each rollout actor reserve, and reserves all of it or none."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from common.config import Command, Config, Request
from common.errors import RunError
from common.hardware import Hardware
from verbatim import stopping

Bundle = dict[str, float]


@dataclass(frozen=True)
class Slot:
    options: dict[str, object]  # for the actor's `.options()`
    hardware: Hardware


@dataclass(frozen=True)
class Slots:
    learners: list[Slot]  # by rank; an evaluation has none
    rollouts: list[Slot]  # and SFT has none of these
    wait_until_placed: Callable[[], None]  # Ray places a dead node's part again, once there is room


def bundles(config: Config, command: Command, cpus: float, gpus: float) -> tuple[list[Bundle], list[Bundle]]:
    """Each learner rank's, and each rollout actor's. With too few GPUs to have one each, they share if they can."""
    ranks = 0 if command == "eval" else config.train.ranks
    actors = 0 if command == "sft" else config.rollout.actors
    workers = config.rollout.tensor_parallel
    default_cpus = min(1, max(0.01, _round_down(cpus / (ranks + actors))))
    default_gpus = _round_down(1 / math.ceil((ranks + actors) / gpus)) if gpus else 0
    sends_by_nccl = ranks and actors and config.rollout.weight_transfer == "nccl"
    if sends_by_nccl or (gpus and (ranks > 1 or (actors and workers > 1))):  # NCCL refuses two members on one GPU
        default_gpus = 1

    def bundle(request: Request, devices: int) -> Bundle:
        each = default_gpus if request.gpus is None else request.gpus
        wanted = {"CPU": request.cpus or default_cpus, "GPU": each * devices}
        return {name: amount for name, amount in wanted.items() if amount}

    return [bundle(config.resources.learner, 1)] * ranks, [bundle(config.resources.rollout, workers)] * actors


@contextmanager
def reserved(config: Config, command: Command, can_grow: bool) -> Iterator[Slots]:
    total = ray.cluster_resources()
    learners, rollouts = bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))
    group = placement_group(learners + rollouts)
    timeout = config.resources.timeout_s if can_grow else min(config.resources.timeout_s, 10)

    def wait_until_placed() -> None:
        deadline = time.monotonic() + timeout
        while not group.wait(1):
            stopping.check()
            if time.monotonic() > deadline:
                raise RunError(_shortfall(learners, rollouts, timeout))

    try:
        wait_until_placed()
        nodes = [node for _, node in sorted(placement_group_table(group)["bundles_to_node_id"].items())]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        slots = []
        for index, (bundle, node) in enumerate(zip(learners + rollouts, nodes, strict=True)):
            gpus = bundle.get("GPU", 0)
            # In synchronous training the learner and the engines take turns, so each side may use a node's every core.
            own_side = nodes[: len(learners)] if index < len(learners) else nodes[len(learners) :]
            at_once = (nodes if config.train.max_staleness else own_side).count(node)
            threads = None if gpus else max(1, int(cores[node] // at_once))
            strategy = PlacementGroupSchedulingStrategy(group, index)
            options = {"num_cpus": bundle["CPU"], "num_gpus": gpus, "scheduling_strategy": strategy}
            slots.append(Slot(options, Hardware("cuda" if gpus else "cpu", threads, gpus)))
        yield Slots(slots[: len(learners)], slots[len(learners) :], wait_until_placed)
    finally:
        remove_placement_group(group)


def amounts(resources: Bundle) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def _shortfall(learners: list[Bundle], rollouts: list[Bundle], timeout: float) -> str:
    lines = [
        f"the run could not be placed within {timeout:g} s. Each actor must fit on one node.",
        *(f"  each of {len(learners)} learner rank(s) needs {amounts(bundle)}" for bundle in learners[:1]),
        *(f"  each of {len(rollouts)} rollout actor(s) needs {amounts(bundle)}" for bundle in rollouts[:1]),
        *(f"  node {n['NodeManagerAddress']} has {amounts(n['Resources'])}" for n in ray.nodes() if n["Alive"]),
        f"  {amounts(ray.available_resources())} are free in all",
        "Lower resources.learner, resources.rollout, train.ranks, rollout.actors or rollout.tensor_parallel; or raise "
        "resources.timeout_s to wait longer",
    ]
    return "\n".join(lines)


def _round_down(amount: float) -> float:
    return math.floor(amount * 100) / 100
