"""Decides what the learner and each rollout actor reserve, and reserves all of it or none."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from common.config import Command, Config, Request
from common.errors import RunError
from common.hardware import Hardware

Bundle = dict[str, float]


@dataclass(frozen=True)
class Slot:
    options: dict[str, object]  # for the actor's `.options()`
    hardware: Hardware


@dataclass(frozen=True)
class Slots:
    learner: Slot | None  # an evaluation has none
    rollouts: list[Slot]  # and SFT has none of these


def bundles(config: Config, command: Command, cpus: float, gpus: float) -> list[Bundle]:
    """The learner's, then each rollout actor's. With too few GPUs to have one each, they share."""
    requests = [config.resources.learner] * (command != "eval")
    requests += [config.resources.rollout] * (0 if command == "sft" else config.rollout.actors)
    count = len(requests)
    default_cpus = min(1, max(0.01, _round_down(cpus / count)))
    default_gpus = _round_down(1 / math.ceil(count / gpus)) if gpus else 0

    def bundle(request: Request) -> Bundle:
        wanted = {"CPU": request.cpus or default_cpus, "GPU": default_gpus if request.gpus is None else request.gpus}
        return {name: amount for name, amount in wanted.items() if amount}

    return list(map(bundle, requests))


@contextmanager
def reserved(config: Config, command: Command, can_grow: bool) -> Iterator[Slots]:
    learners = int(command != "eval")
    total = ray.cluster_resources()
    wanted = bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))
    group = placement_group(wanted)
    try:
        timeout = config.resources.timeout_s if can_grow else min(config.resources.timeout_s, 10)
        if not group.wait(timeout):
            raise RunError(_shortfall(wanted[:learners], wanted[learners:], timeout))
        nodes = [node for _, node in sorted(placement_group_table(group)["bundles_to_node_id"].items())]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}
        samplers = Counter(nodes[learners:])
        slots = []
        for index, (bundle, node) in enumerate(zip(wanted, nodes, strict=True)):
            gpus = bundle.get("GPU", 0)
            # The learner and the engines take turns, so on a CPU each side may use the whole node.
            threads = None if gpus else max(1, int(cores[node] // (samplers[node] if index >= learners else 1)))
            strategy = PlacementGroupSchedulingStrategy(group, index)
            options = {"num_cpus": bundle["CPU"], "num_gpus": gpus, "scheduling_strategy": strategy}
            slots.append(Slot(options, Hardware("cuda" if gpus else "cpu", threads, gpus)))
        yield Slots(slots[0] if learners else None, slots[learners:])
    finally:
        remove_placement_group(group)


def amounts(resources: Bundle) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def _shortfall(learners: list[Bundle], rollouts: list[Bundle], timeout: float) -> str:
    lines = [
        f"the run could not be placed within {timeout:g} s. Each actor must fit on one node.",
        *(f"  the learner needs {amounts(bundle)}" for bundle in learners),
        *(f"  each of {len(rollouts)} rollout actor(s) needs {amounts(bundle)}" for bundle in rollouts[:1]),
        *(f"  node {n['NodeManagerAddress']} has {amounts(n['Resources'])}" for n in ray.nodes() if n["Alive"]),
        f"  {amounts(ray.available_resources())} are free in all",
        "Lower resources.learner, resources.rollout or rollout.actors; or raise resources.timeout_s to wait longer",
    ]
    return "\n".join(lines)


def _round_down(amount: float) -> float:
    return math.floor(amount * 100) / 100
