"""The rollout actors: their work, their weights, and their replacement.

A replacement starts while the others go on, and serves only once it has the learner's weights and has passed a probe.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray

from actors.rollout_actor import RolloutActor
from actors.tasks import GroupReport, GroupTask
from common.config import Config
from common.errors import LostError, PeerLostError
from verbatim import stopping
from verbatim.dispatch import Dispatcher, TaskFor
from verbatim.placement import Slot
from verbatim.restarts import Restarts
from verbatim.waiting import Actors, Calls, Deadline, each, explained, spawn

UPDATING = "a weight update"


class Fleet:
    def __init__(self, config: Config, slots: Sequence[Slot], ranks: Actors, restarts: Restarts) -> None:
        self._config, self._ranks, self._restarts, self._token = config, ranks, restarts, uuid.uuid4().hex
        self._slots = {f"rollout actor {index}": slot for index, slot in enumerate(slots)}
        self.actors = {name: self._spawn(name) for name in self._slots}  # a lost one is absent
        self._serving = dict(self.actors)
        self._starting: dict[str, Any] = {}
        self._lost: dict[str, LostError] = {}
        self._is_sending = False
        self._dispatcher = Dispatcher(config, self._serving)
        self._probe_task: GroupTask | None = None
        # Starts a replacement. Until there is one, a loss is the whole team's.
        self.restart: Callable[[Any], Any] | None = None

    def collect(self, steps: range, task_for: TaskFor) -> list[GroupReport]:
        """Starts the groups of all these steps, and returns once the learner has every one of the first."""
        dispatcher, step = self._dispatcher, steps.start
        self._mend()
        dispatcher.admit(steps, task_for)
        deadline = Deadline(f"step {step}", self._config.run.timeout_s)
        while not dispatcher.is_whole(step):
            ready = deadline.first_of([*dispatcher.streams, *self._starting.values()], dispatcher.awaited(step))
            if ready in dispatcher.streams:
                self._read(ready)
            if len(self._serving) < len(self._slots) and self._mend():
                deadline = Deadline(f"step {step}", self._config.run.timeout_s)
        self._restarts.forgive(self._serving)
        reports = dispatcher.take(step)
        for component in (component for report in reports for component in report.replaced):
            self._restarts.counts[component] += 1
        return reports

    def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        # In slices, so that the deadline is a slice's and not that of a file of any size.
        size = max(1, 4 * self._config.rollout.max_sequences // len(tasks[0].seeds))
        left = list(range(len(tasks)))
        reports: dict[int, GroupReport] = {}
        while left:
            self._mend()
            count = len(self._serving)
            shares = {name: left[: size * count][index::count] for index, name in enumerate(self._serving)}
            calls = {name: self.actors[name].evaluate.remote([tasks[i] for i in own]) for name, own in shares.items()}
            for name, found in self.wait("evaluation", calls).items():
                reports.update(zip(shares[name], found, strict=True))
            left = [index for index in left if index not in reports]
        return [reports[index] for index in range(len(tasks))]

    def update(self) -> None:
        if self._config.rollout.weight_transfer == "nccl":
            self.wait(UPDATING, each(self.actors, "pause"))
            version, *_ = self.wait(UPDATING, each(self._ranks, "send_by_nccl", list(self.actors.values()))).values()
            self.wait(UPDATING, each(self.actors, "resume", version))
        else:
            self._send_weights(list(self._serving))

    def probe(self, task: GroupTask) -> list[dict[str, float]]:
        """Of those that serve. Any others are probed when they join."""
        self._probe_task = task
        return self._probe(list(self._serving))

    def abandon(self) -> bool:
        """Listens for no more groups. Returns whether the ranks are in step, and so could still save."""
        self._dispatcher = Dispatcher(self._config, self._serving)
        return not self._is_sending

    def wait(self, doing: str, calls: Calls, watched: Calls | None = None) -> dict[str, Any]:
        """The results in the order of the calls, less those of rollout actors that were lost. Groups go on meanwhile.

        Any other failure ends the wait, also that of a `watched` call, which is not waited for.
        """
        deadline = Deadline(doing, self._config.run.timeout_s)
        pending, results = {**calls, **(watched or {})}, {}
        while missing := [name for name in calls if name in pending]:
            ready = deadline.first_of([*pending.values(), *self._dispatcher.streams], " and ".join(missing))
            if not (name := next((name for name, reference in pending.items() if reference == ready), None)):
                self._read(ready)
                continue
            del pending[name]
            try:
                with explained(f"{doing}: {name}", {rank: pending[rank] for rank in self._ranks if rank in pending}):
                    results[name] = ray.get(ready)
            except LostError as error:
                self._lose(name, error)
        return {name: results[name] for name in calls if name in results}

    def _read(self, stream: Any) -> None:
        name = self._dispatcher.actor_of(stream)
        try:
            self._dispatcher.read(stream)
        except LostError as error:
            self._lose(name, error)

    def _lose(self, name: str, error: LostError) -> None:
        if name not in self._slots or not self.restart or isinstance(error, PeerLostError):
            raise error
        if actor := self.actors.pop(name, None):  # several of its calls may fail
            ray.kill(actor)
            self._serving.pop(name, None)
            self._starting.pop(name, None)
            self._lost[name] = error
            self._dispatcher.take_back(name)

    def _mend(self) -> bool:
        """Returns once an actor serves, with whether it had to wait. The learner must be between two steps."""
        has_waited = False
        while True:
            for name in sorted(self._lost):
                assert self.restart
                plan = "It is being replaced, and its groups are sampled again"
                self._restarts.allow("rollout", name, self._lost.pop(name), plan)
                self.actors[name] = self._spawn(name)
                self._starting[name] = self.restart(self.actors[name])
            # On a shared GPU, vLLM cannot start while the learner's memory changes.
            if self._starting and (
                not self._serving or any(self._slots[n].hardware.shares_gpu for n in self._starting)
            ):
                has_waited = True
                deadline = Deadline("replacing a lost actor", self._config.run.timeout_s)
                deadline.first_of(list(self._starting.values()), " or ".join(self._starting))
            done = [name for name, call in self._starting.items() if ray.wait([call], timeout=0)[0]]
            if done := list(self.wait("starting again", {name: self._starting.pop(name) for name in done})):
                if self._ranks:
                    self._send_weights(done)
                    self._probe(done)
                self._serving |= self._living(done)
                self._dispatcher.send()
            if self._serving:
                return has_waited

    @stopping.deferred()
    def _send_weights(self, names: Sequence[str]) -> None:
        """At most two buckets exist at once: one is made while the one before is received."""
        (first, learner), *others = self._ranks.items()
        self._is_sending = bool(others)
        lending = each(dict(others), "lend_shards")
        receiving: dict[str, Any] = {}
        is_last = False
        while not is_last:
            made, bucket = learner.next_bucket.remote()
            is_last = self.wait(UPDATING, {first: made} | receiving, watched=lending)[first]
            receiving = each(self._living(names), "receive", bucket)
        self.wait(UPDATING, receiving | lending)
        self._is_sending = False

    def _probe(self, names: Sequence[str]) -> list[dict[str, float]]:
        calls = each(self._living(names), "probe", self._probe_task)
        sampled = self.wait("a probe", {name: done for name, (done, _) in calls.items()})
        scored = (self.wait(f"the probe of {n}", each(self._ranks, "probe", n, first=[calls[n][1]])) for n in sampled)
        return [next(iter(by_rank.values())) for by_rank in scored]

    def _living(self, names: Sequence[str]) -> Actors:
        return {name: self.actors[name] for name in names if name in self.actors}

    def _spawn(self, name: str) -> Any:
        slot = self._slots[name]
        return spawn(RolloutActor, slot.options, self._config, slot.hardware, f"{self._token}-{name.split()[-1]}")
