"""Decides what the learner and each engine's actor reserve, and reserves all that a run needs to start, or nothing."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import ray
from ray import ObjectRef
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from common.config import Config, Request, RunKind
from common.errors import RunError
from common.hardware import Hardware
from verbatim.runtime import stopping
from verbatim.runtime.calls import spawn

Bundle = dict[str, float]

SIDES = "learner rank(s)", "rollout actor(s)", "teacher(s)"
ANSWER_S = 5  # for Ray to confirm room that it has
NODE = "ray.io/node-id"


T = TypeVar("T")


class Sides(NamedTuple, Generic[T]):
    """A value for each kind of actor that has a model."""

    learner: T
    engine: T
    teacher: T


class Slot(NamedTuple):
    options: dict[str, object]  # for the actor's `.options()`
    hardware: Hardware

    def room(self) -> ObjectRef:
        """Ready once a process has run in this slot. Ray's own tables list a node for a while after it dies."""
        options = self.options | {"num_cpus": 0, "num_gpus": 0, "max_retries": -1}
        return spawn(ray.remote(lambda: None), options)


@dataclass(frozen=True)
class Slots:
    learners: list[Slot]  # by rank; an evaluation has none
    rollouts: list[Slot]  # and SFT has none of these
    teachers: list[Slot]
    regained: Callable[["Slots"], "Slots"]  # gives those for a new start, after a loss
    absent: int = 0  # so many of the last rollout actors have no room yet

    def having(self, room: list[bool]) -> "Slots":
        order = sorted(range(len(room)), key=lambda index: not room[index])
        return replace(self, rollouts=[self.rollouts[index] for index in order], absent=room.count(False))

    @property
    def gpu_shares(self) -> Sides[float]:
        """The GPUs that one actor reserves."""
        return Sides(*(s[0].hardware.gpu_share if s else 0 for s in (self.learners, self.rollouts, self.teachers)))


def bundles(config: Config, kind: RunKind, cpus: float, gpus: float) -> tuple[list[Bundle], ...]:
    """Each learner rank's, rollout actor's and teacher's. With too few GPUs for one each, they share if they can."""
    ranks = 0 if kind == "eval" else config.train.ranks
    actors = 0 if kind == "sft" else config.rollout.first_actors  # so that none shares a GPU with one that is not there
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
        [bundle(config.resources.rollout, workers)] * (config.rollout.actors if actors else 0),
        [bundle(config.resources.teacher, their_workers, 1 if apart else default_gpus)] * teachers,
    )


class Reservation:
    """One placement group, except that each of several rollout actors has its own, to come and go alone."""

    def __init__(self, config: Config, kind: RunKind, can_grow: bool) -> None:
        total = ray.cluster_resources()
        self._config, self._sides = config, Sides(*bundles(config, kind, total.get("CPU", 0), total.get("GPU", 0)))
        self._timeout_s = config.resources.timeout_s if can_grow else min(config.resources.timeout_s, 10)
        self._groups: list[PlacementGroup] = []

    def close(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    def take(self, actors: int) -> Slots:
        """Returns once there is room for the learner, the teachers and so many rollout actors."""
        needed = self._sides._replace(engine=self._sides.engine[:actors])
        deadline, fixed = time.monotonic() + self._timeout_s, needed.learner + needed.teacher
        while time.monotonic() < deadline:
            # As one group first, because two runs that each held a part would wait for each other.
            self.close()
            whole = self._add(fixed + needed.engine)
            while not (is_placed := whole.wait(1)) and time.monotonic() < deadline:
                stopping.check()
            if is_placed and len(self._sides.engine) < 2:
                return self._slots([(whole, len(fixed))] * len(needed.engine))
            if is_placed and self._keep_only(fixed, _nodes(whole)[len(fixed) :]):
                own = [self._add([bundle]) for bundle in self._sides.engine]
                if sum(answers := _answered([group.ready() for group in own])) >= actors:
                    return self._slots([(group, 0) for group in own]).having(answers)
        self.close()
        raise RunError(_shortfall(needed, self._timeout_s))

    def _keep_only(self, fixed: list[Bundle], spared: list[str]) -> bool:
        """Ray cannot shrink a group, so these are placed anew, while room is held on the rollout actors' nodes."""
        self.close()
        held = placement_group(self._sides.engine[: len(spared)], bundle_label_selector=[{NODE: n} for n in spared])
        is_placed = held.wait(ANSWER_S) and (not fixed or self._add(fixed).wait(ANSWER_S))
        remove_placement_group(held)
        return is_placed

    def _regained(self, slots: Slots) -> Slots:
        """It keeps its room if that will do. Or else it gives all up, so the learner may take a rollout actor's."""
        count = len(slots.rollouts)
        least = count if self._config.rollout.weight_transfer == "nccl" else min(1, count)
        answers = _answered([slot.room() for slot in slots.rollouts + slots.learners + slots.teachers])
        own, fixed = answers[:count], answers[count:]
        return slots.having(own) if all(fixed) and sum(own) >= least else self.take(least)

    def _add(self, wanted: list[Bundle]) -> PlacementGroup:
        self._groups.append(placement_group(wanted))
        return self._groups[-1]

    def _slots(self, rollouts: list[tuple[PlacementGroup, int]]) -> Slots:
        ranks, teachers = len(self._sides.learner), len(self._sides.teacher)
        fixed = [(self._groups[0], index) for index in range(ranks + teachers)]
        places, layout = (fixed[:ranks], rollouts, fixed[ranks:]), {group: _nodes(group) for group in self._groups}
        nodes = [[layout[group][index] for group, index in side] for side in places]
        cores = {node["NodeID"]: node["Resources"].get("CPU", 1) for node in ray.nodes()}

        def slot(side: int, number: int) -> Slot:
            bundle, node = self._sides[side][number], nodes[side][number] or max(nodes[side])  # else like a peer's
            # In synchronous training the sides take turns, so each may use a node's every core.
            at_once = (list(chain(*nodes)) if self._config.train.max_staleness else nodes[side]).count(node)
            threads = None if (gpus := bundle.get("GPU", 0)) else max(1, int(cores.get(node, 1) // at_once))
            strategy = PlacementGroupSchedulingStrategy(*places[side][number])
            options = {"num_cpus": bundle["CPU"], "num_gpus": gpus, "scheduling_strategy": strategy}
            return Slot(options, Hardware("cuda" if gpus else "cpu", threads, gpus))

        slots = Sides(*([slot(side, number) for number in range(len(places[side]))] for side in range(3)))
        return Slots(*slots, self._regained)


def _nodes(group: PlacementGroup) -> list[str]:
    """Each bundle's, which is empty while it has none."""
    return [node for _, node in sorted(placement_group_table(group)["bundles_to_node_id"].items())]


def _answered(calls: list[ObjectRef]) -> list[bool]:
    done, _ = ray.wait(calls, num_returns=len(calls), timeout=ANSWER_S)
    return [call in done for call in calls]


def amounts(resources: Bundle) -> str:
    return f"{resources.get('CPU', 0):g} CPU and {resources.get('GPU', 0):g} GPU"


def _shortfall(sides: Sequence[list[Bundle]], timeout: float) -> str:
    lines = [
        f"the run could not be placed within {timeout:g} s. Each actor must fit on one node.",
        *(f"  each of {len(s)} {name} needs {amounts(s[0])}" for name, s in zip(SIDES, sides, strict=True) if s),
        *(f"  node {n['NodeManagerAddress']} has {amounts(n['Resources'])}" for n in ray.nodes() if n["Alive"]),
        f"  {amounts(ray.available_resources())} are free in all",
        "Lower what `resources` asks for, train.ranks, or the number or tensor_parallel of the actors; or raise "
        "resources.timeout_s to wait longer. With rollout.min_actors, a run starts with fewer rollout actors",
    ]
    return "\n".join(lines)


def _round_down(amount: float) -> float:
    return math.floor(amount * 100) / 100
