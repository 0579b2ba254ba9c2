"""Owns a run's actors, and decides what happens when one dies.

- A rollout actor is replaced once there is room, while the others go on. Its groups are sampled again.
- The tokenizer actor is replaced by one that serves the same bytes.
- If a learner rank or a teacher dies, all actors start again from the last checkpoint.
- A reward or tool worker is replaced by its own rollout actor (actors/rewards/pool.py and actors/tools/pool.py).

Whatever is restarted `run.max_restarts` times with no progress in between ends the run.
"""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ray
from ray import ObjectRef
from ray.actor import ActorHandle

from actors.rollout.actor import RolloutActor
from actors.teacher.actor import TeacherActor
from actors.tokenizer_actor import TokenizerActor
from common.config import Role
from common.errors import (
    DamagedError,
    GapError,
    GradientError,
    LostError,
    PeerLostError,
    RunError,
    StallError,
    TransferError,
    VerbatimError,
)
from common.tokenizer.frozen import FrozenTokenizer
from learner.actor import LearnerActor
from verbatim.inputs import Inputs
from verbatim.monitoring.console import Console
from verbatim.runtime import stopping
from verbatim.runtime.calls import Actors, Calls, Deadline, each, explained, spawn
from verbatim.runtime.dispatch import Dispatcher
from verbatim.runtime.placement import Slots

CLOSE_TIMEOUT_S = 10
TOKENIZER, LEARNER, WHOLE_RUN = "the tokenizer actor", "the learner", "the run"


class Supervisor:
    def __init__(
        self,
        inputs: Inputs,
        slots: Slots,
        console: Console,
        stored: Mapping[Role, FrozenTokenizer],
        restarts: Counter[str],
    ) -> None:
        """`restarts` counts them by the kind of process."""
        self._inputs, self.slots, self.console, self.restarts = inputs, slots, console, restarts
        self.tokenizers, self.timeout_s = dict(stored), inputs.config.run.timeout_s
        self.has_left_nccl = False
        self._in_a_row: Counter[str] = Counter()
        self._start_all()

    def _start_all(self) -> None:
        config, slots, self._token = self._inputs.config, self.slots, uuid.uuid4().hex
        self._start_tokenizer()
        self.ranks: Actors = {
            f"learner rank {rank}" if rank else LEARNER: spawn(
                LearnerActor, options, hardware, rank, self._inputs.store
            )
            for rank, (options, hardware) in enumerate(slots.learners)
        }
        workers = config.teacher.tensor_parallel if config.teacher else 1
        self.teachers: Actors = {
            f"teacher {index}": spawn(TeacherActor, options, hardware, workers, f"teacher-{self._token}-{index}")
            for index, (options, hardware) in enumerate(slots.teachers)
        }
        self._rollout_slots = {f"rollout actor {index}": slot for index, slot in enumerate(slots.rollouts)}
        placed = list(self._rollout_slots)[: len(slots.rollouts) - slots.absent]
        self._unplaced = {name: slot.room() for name, slot in self._rollout_slots.items() if name not in placed}
        self.rollouts: Actors = {name: self._spawn_rollout(name) for name in placed}  # the living ones
        self.serving = dict(self.rollouts)  # of those, the ones that have the learner's weights and may sample
        self.starting: dict[str, ObjectRef] = {}  # the others' calls to `start`
        self._lost: dict[str, LostError | None] = {}  # None for one that was ended on purpose
        self.losses = 0  # of rollout actors
        self.ranks_are_in_step = True
        self.dispatcher = Dispatcher(config.rollout, config.train, config.has_turns, self.serving)
        # Calls a replacement's `start`. Until it is set, the loss of a rollout actor is the whole run's.
        self.start_rollout: Callable[[ActorHandle], ObjectRef] | None = None
        if self._unplaced:
            self.console.say(f"no room yet for {', '.join(self._unplaced)}; {self._strength()}")

    @property
    def arriving(self) -> Calls:
        """Whoever waits for groups also waits on these, and calls `replace_lost` when one answers."""
        return self._unplaced | self.starting

    def close(self) -> None:
        self._call_briefly(self.rollouts | self.teachers, "close")  # vLLM has a child process to end
        for actor in [*self.rollouts.values(), *self.teachers.values(), *self.ranks.values(), self.tokenizer]:
            ray.kill(actor)
        self._call_briefly(self.ranks, "__ray_ready__")  # or one that was still saving would write under its successor

    def living(self, names: Iterable[str]) -> Actors:
        return {name: self.rollouts[name] for name in names if name in self.rollouts}

    def live_tokenizer(self) -> ActorHandle:
        """For a call whose answer goes to another actor."""
        self.ask_tokenizer("checking the tokenizer", "__ray_ready__")
        return self.tokenizer

    # Calls

    def call(self, doing: str, actors: Actors, method: str, *arguments: object) -> list[Any]:
        return list(self.wait(doing, each(actors, method, *arguments)).values())

    def ask_tokenizer(self, doing: str, method: str, *arguments: object) -> Any:
        while not (answers := self.call(doing, {TOKENIZER: self.tokenizer}, method, *arguments)):
            pass  # it was lost, and has a successor by now
        self.note_progress([TOKENIZER])
        return answers[0]

    def wait(self, doing: str, calls: Calls, watched: Calls | None = None, timeout_s: float = 0) -> dict[str, Any]:
        """The results in the order of the calls, less those of actors that can be replaced and were lost.

        Any other failure ends the wait, also that of a `watched` call, which is not waited for. Groups go on meanwhile.
        """
        deadline, pending, results = Deadline(doing, timeout_s or self.timeout_s), {**calls, **(watched or {})}, {}
        while missing := [name for name in calls if name in pending]:
            try:
                name = self.next_answer(deadline, pending, " and ".join(missing))
            except StallError:
                self.ranks_are_in_step &= self.ranks.keys().isdisjoint(missing)
                raise
            if not name:
                continue
            call, peers = pending.pop(name), {rank: pending[rank] for rank in self.ranks if rank in pending}
            try:
                with explained(f"{doing}: {name}", peers):
                    results[name] = ray.get(call)
            except VerbatimError as error:
                self._note_failure(name, error)
                if not isinstance(error, LostError):
                    raise
                self._lose(name, error)
        self.ranks_are_in_step |= self.ranks.keys() <= calls.keys()
        return {name: results[name] for name in calls if name in results}

    def next_answer(self, deadline: Deadline, calls: Calls, awaited: str) -> str | None:
        """Who has answered one of the calls; or None if a group's report came first, which the dispatcher has read."""
        ready = deadline.first_of([*calls.values(), *self.dispatcher.streams], awaited)
        if ready not in self.dispatcher.streams:
            return next(name for name, call in calls.items() if call == ready)
        name = self.dispatcher.actor_of(ready)
        try:
            try:
                self.dispatcher.read(ready)
            except LostError as error:
                self._lose(name, error)
        except VerbatimError as error:  # a later step's group must not cost the step that is training
            self.dispatcher.abandon()
            stopping.fail(error)
        return None

    # Losses

    def _note_failure(self, name: str, error: VerbatimError) -> None:
        """A rank that fails alone leaves the others waiting for it, and then none of them can save."""
        is_shared = len(self.ranks) == 1 or isinstance(error, GapError | GradientError)
        if name in self.ranks and (isinstance(error, LostError) or not is_shared):
            self.ranks_are_in_step = False

    def _lose(self, name: str, error: LostError) -> None:
        if isinstance(error, PeerLostError):  # this actor only brings the news of the learner's or a teacher's death
            raise error
        if name == TOKENIZER:
            self._allow("tokenizer", name, error, "It is being replaced, with the same tokenizer")
            ray.kill(self.tokenizer)
            self._start_tokenizer()
        elif name in self._rollout_slots and self.start_rollout:
            self._remove(name, error)
        else:
            raise error  # to `restarting`

    def remove_rollouts(self) -> None:
        """They are replaced as if they had been lost, but that counts as no restart."""
        self.serving.clear()  # first, so that none is handed the groups of another
        for name in list(self.rollouts):
            self._remove(name, None)

    def _remove(self, name: str, error: LostError | None) -> None:
        if actor := self.rollouts.pop(name, None):  # several of its calls may fail
            ray.kill(actor)
            self.serving.pop(name, None)
            self.starting.pop(name, None)
            self._lost[name], self.losses = error, self.losses + 1
            self.dispatcher.take_back(name)

    def replace_lost(self, bring_up: Callable[[list[str]], None]) -> bool:
        """Returns once a rollout actor serves, with whether it had to wait. `bring_up` readies those that started."""
        has_waited = False
        while self._lost or self.arriving:
            for name in sorted(self._lost):
                if error := self._lost.pop(name):
                    plan = f"It is being replaced, and its groups are sampled again; {self._strength()}"
                    self._allow("rollout", name, error, plan)
                self._unplaced[name] = self._rollout_slots[name].room()
            if not self.serving:
                self._until_one_answers(self.arriving, is_announced=not has_waited)
                has_waited = True
            for name in _answered(self._unplaced):
                assert self.start_rollout
                del self._unplaced[name]
                self.rollouts[name] = self._spawn_rollout(name)
                self.starting[name] = self.start_rollout(self.rollouts[name])
                if self._rollout_slots[name].hardware.shares_gpu:  # vLLM cannot start while the others' memory changes
                    self._until_one_answers({name: self.starting[name]})
                    has_waited = True
            started = {name: self.starting.pop(name) for name in _answered(self.starting)}
            if done := list(self.wait("starting again", started)):
                bring_up(done)
                self.serving |= (joined := self.living(done))
                self.dispatcher.send()
                for name in joined:
                    self.console.say(f"{name} has joined; {self._strength()}")
            if self.serving:
                break
        return has_waited

    def restarting(self, attempt: Callable[[], None]) -> None:
        """Calls it until it returns, with new actors and from the last sound checkpoint after each loss."""
        store = self._inputs.store
        while True:
            began_after = store.saved_step
            try:
                return attempt()
            except LostError as error:
                self.close()
                store.prune()
                self.note_progress([WHOLE_RUN] if store.saved_step > began_after else [])
                plan = f"All actors start again, after step {store.saved_step}"
                if isinstance(error, TransferError):  # which happens at most once
                    self.console.warn(f"{error}\n{plan}")
                else:
                    self._allow("run", WHOLE_RUN, error, plan)
                self.console.doing("reserving resources")
                self.slots = self.slots.regained(self.slots)
            except DamagedError as error:
                self.close()
                if not (place := store.set_aside(error.folder)):
                    raise DamagedError(f"{error}. Restore it from a copy", error.folder) from None
                self.console.warn(f"{error}\nIt was moved to {place}, and the run goes back to step {store.saved_step}")
            self._start_all()

    def note_progress(self, names: Iterable[str]) -> None:
        for name in names:
            del self._in_a_row[name]

    def _allow(self, kind: str, name: str, error: LostError, plan: str) -> None:
        if self._in_a_row[name] == (limit := self._inputs.config.run.max_restarts):
            raise RunError(
                f"{error}\n{name} was restarted {limit} time(s) with no progress in between (run.max_restarts). "
                "The same command resumes from the last checkpoint"
            ) from None
        self._in_a_row[name] += 1
        self.restarts[kind] += 1
        self.console.warn(f"{error}\n{plan}")

    def _start_tokenizer(self) -> None:
        models, history = self._inputs.models, self._inputs.config.episode.history
        self.tokenizer = spawn(TokenizerActor, {"num_cpus": 0}, models, self.tokenizers, history)

    def _spawn_rollout(self, name: str) -> ActorHandle:
        (options, hardware), workers = self._rollout_slots[name], self._inputs.config.rollout.tensor_parallel
        return spawn(RolloutActor, options, hardware, workers, f"rollout-{self._token}-{name.split()[-1]}")

    def _strength(self) -> str:
        return f"the run has {len(self.serving)} of {len(self._rollout_slots)} rollout actors"

    def _until_one_answers(self, calls: Calls, is_announced: bool = False) -> None:
        awaited = " or ".join(f"a node with room for {name}" if name in self._unplaced else name for name in calls)
        if is_announced:
            self.console.say(f"nothing can be sampled; waiting up to {self.timeout_s:g} s for {awaited}")
        Deadline("replacing a lost actor", self.timeout_s).first_of(list(calls.values()), awaited)

    def _call_briefly(self, actors: Actors, method: str) -> None:
        if calls := list(each(actors, method).values()):
            ray.wait(calls, num_returns=len(calls), timeout=CLOSE_TIMEOUT_S)


def _answered(calls: Calls) -> list[str]:
    return [name for name, call in calls.items() if ray.wait([call], timeout=0)[0]]
