"""The rollout actors: their work, their weights, and their replacement.

A replacement starts while the others go on, and serves only once it has the learner's weights and has passed a probe.
"""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray

from actors.rollout.actor import RolloutActor
from actors.rollout.tasks import GroupReport, GroupTask
from common.config import Config
from common.errors import GapError, LostError, PeerLostError, RunError, TransferError
from verbatim.probing import Gap, Probe, Prober
from verbatim.restarts import Restarts
from verbatim.runtime import stopping
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.calls import Actors, Calls, Deadline, each, explained, spawn
from verbatim.runtime.dispatch import Dispatcher, TaskFor
from verbatim.runtime.placement import Slot
from verbatim.runtime.weight_transfer import nccl_patience

UPDATING = "a weight update"
RECOVERY_S = 60  # for the ranks to come out of a failed transfer


class Fleet:
    def __init__(
        self, config: Config, slots: Sequence[Slot], ranks: Actors, restarts: Restarts, lends_cache: bool
    ) -> None:
        self._config, self._ranks, self._restarts, self._token = config, ranks, restarts, uuid.uuid4().hex
        self._slots = {f"rollout actor {index}": slot for index, slot in enumerate(slots)}
        self.actors = {name: self._spawn(name) for name in self._slots}  # a lost one is absent
        self._serving = dict(self.actors)
        self._starting: dict[str, Any] = {}
        self._lost: dict[str, LostError | None] = {}  # None for one that was ended on purpose
        self._has_lost = False  # since the last update
        self._is_sending = False
        self._dispatcher = Dispatcher(config, self._serving)
        self.loan = CacheLoan(lends_cache, ranks, self.actors, self.wait)
        self._prober = Prober(ranks, self.actors, self.loan, self.wait)
        self._probe: Probe | None = None
        self.uses_nccl = False
        self.has_left_nccl = False
        self._is_nccl_proven = False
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
        self._has_lost = False
        if self.uses_nccl:
            self.wait(UPDATING, each(self.actors, "pause"))
        if self.uses_nccl:  # unless that found an actor lost
            self._send_by_nccl()
        else:
            self._send_weights(list(self._serving))

    def probe(self, probe: Probe) -> list[Gap]:
        """Of those that serve. Any others are probed when they join."""
        self._probe = probe
        is_on_trial, self._is_nccl_proven = self._can_leave_nccl and not self._is_nccl_proven, True
        try:
            return list(self._prober.briefly(list(self._serving), probe).values())
        except GapError as error:
            if not is_on_trial:
                raise
            self._leave_nccl(f"the engines failed their probe after the first transfer by NCCL: {error}")
            self._replace_all()  # if NCCL was not to blame, their successors fail it too
            return []

    def vouch(self, probe: Probe) -> bool:
        """Probes each engine conclusively. Returns whether all that have sampled with these weights were there."""
        self._prober.conclusively(list(self._serving), probe)
        return not self._has_lost

    def abandon(self) -> bool:
        """Listens for no more groups. Returns whether the ranks are in step, and so could still save."""
        self._dispatcher = Dispatcher(self._config, self._serving)
        return not self._is_sending

    def wait(
        self, doing: str, calls: Calls, watched: Calls | None = None, timeout_s: float | None = None
    ) -> dict[str, Any]:
        """The results in the order of the calls, less those of rollout actors that were lost. Groups go on meanwhile.

        Any other failure ends the wait, also that of a `watched` call, which is not waited for.
        """
        deadline = Deadline(doing, timeout_s or self._config.run.timeout_s)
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
        if self.uses_nccl:  # whose group cannot take a new member
            self._leave_nccl(f"{name} was lost, and NCCL's group cannot take its replacement")
        self._remove(name, error)

    def _remove(self, name: str, error: LostError | None) -> None:
        if actor := self.actors.pop(name, None):  # several of its calls may fail
            ray.kill(actor)
            self._serving.pop(name, None)
            self._starting.pop(name, None)
            self._lost[name], self._has_lost = error, True
            self._dispatcher.take_back(name)

    def _mend(self) -> bool:
        """Returns once an actor can sample, with whether it had to wait. The learner must be between two steps."""
        has_waited = False
        while True:
            self.loan.to_engines()  # a replacement too needs the room for its cache
            for name in sorted(self._lost):
                has_waited |= self._replace(name)
            if self._starting and not self._serving:
                has_waited = True
                self._until_one_starts(self._starting)
            done = [name for name, call in self._starting.items() if ray.wait([call], timeout=0)[0]]
            if done := list(self.wait("starting again", {name: self._starting.pop(name) for name in done})):
                if self._ranks:
                    assert self._probe
                    self._send_weights(done)
                    self._prober.briefly(done, self._probe)
                    self.loan.to_engines()
                self._serving |= self._living(done)
                self._dispatcher.send()
            if self._serving:
                return has_waited

    def _replace(self, name: str) -> bool:
        """Returns whether it had to wait."""
        assert self.restart
        if error := self._lost.pop(name):
            self._restarts.allow("rollout", name, error, "It is being replaced, and its groups are sampled again")
        self.actors[name] = self._spawn(name)
        self._starting[name] = self.restart(self.actors[name])
        # On a shared GPU, vLLM cannot start while the others' memory changes.
        if must_wait := self._slots[name].hardware.shares_gpu or self.loan.is_used:
            self._until_one_starts({name: self._starting[name]})
        return must_wait

    def _until_one_starts(self, calls: Calls) -> None:
        deadline = Deadline("replacing a lost actor", self._config.run.timeout_s)
        deadline.first_of(list(calls.values()), " or ".join(calls))

    @property
    def _can_leave_nccl(self) -> bool:
        return self.uses_nccl and self._config.rollout.weight_transfer == "auto"

    def _send_by_nccl(self) -> None:
        patience, can_leave, engines = nccl_patience(self._config), self._can_leave_nccl, list(self.actors.values())
        timeout = min(2 * patience, self._config.run.timeout_s)
        try:
            if not self._is_nccl_proven:  # or a transfer that does nothing would pass the first probe
                self.wait(UPDATING, each(self.actors, "forget_weights"))
            sending = each(self._ranks, "send_by_nccl", engines, patience)
            version, *_ = self.wait(UPDATING, sending, timeout_s=timeout).values()
            self.wait(UPDATING, each(self.actors, "resume", version))
        except RunError as error:
            if not can_leave or isinstance(error, PeerLostError):  # that comes from a group, and not from NCCL
                raise
            self._leave_nccl(str(error))
            self._replace_all()  # they may have half of the weights, or be waiting for the rest
            try:
                self.wait(UPDATING, each(self._ranks, "__ray_ready__"), timeout_s=min(RECOVERY_S, timeout))
            except RunError:
                raise TransferError("the learner did not come out of the transfer by NCCL") from None

    def _leave_nccl(self, cause: str) -> None:
        if self.uses_nccl:
            self.uses_nccl, self.has_left_nccl = False, True
            self._restarts.announce(cause, "From now on the weights go through the object store, which is slower")

    def _replace_all(self) -> None:
        self._serving.clear()  # first, so that none is handed the groups of another
        for name in list(self.actors):
            self._remove(name, None)

    @stopping.deferred()
    def _send_weights(self, names: Sequence[str]) -> None:
        """At most two buckets exist at once: one is made while the one before is received."""
        (first, learner), *others = self._ranks.items()
        self.loan.to_learner()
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

    def _living(self, names: Sequence[str]) -> Actors:
        return {name: self.actors[name] for name in names if name in self.actors}

    def _spawn(self, name: str) -> Any:
        slot = self._slots[name]
        return spawn(RolloutActor, slot.options, self._config, slot.hardware, f"{self._token}-{name.split()[-1]}")
