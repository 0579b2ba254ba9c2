"""Hands groups to the least loaded rollout actor, and gathers their reports by step."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import ray
from ray import ObjectRefGenerator

from actors.rollout.tasks import GroupReport, GroupTask
from common.config import RolloutConfig, TrainConfig
from common.groups import GroupId
from verbatim.runtime.calls import Actors, explained

TaskFor = Callable[[GroupId], GroupTask]


@dataclass(frozen=True)
class _Sent:
    actor: str
    batch: list[GroupTask]
    tasks: dict[GroupId, GroupTask]  # those that have not been reported yet


class Dispatcher:
    """It has no thread: whoever waits for anything also waits on `streams`, and passes the ready one to `read`."""

    def __init__(self, rollout: RolloutConfig, train: TrainConfig, has_turns: bool, actors: Actors) -> None:
        """`actors` are those that serve, and change as they are lost and replaced."""
        self._actors, self._slots = actors, train.groups_per_step
        # With a choice of actors, each gets only enough to keep its engine full, and the rest go to whichever is free
        # first. Episodes that wait for tools take no place in an engine, so those all start at once.
        enough = max(2, 2 * rollout.max_sequences // rollout.group_size)
        self._most = enough if rollout.actors > 1 and not has_turns else float("inf")
        # Such a run repeats bit for bit, but only if its engine's batches do.
        self.repeats_batches = rollout.actors == 1 and not (train.max_staleness or train.max_refills)
        self._queue: deque[GroupTask] = deque()
        self._sent: dict[ObjectRefGenerator, _Sent] = {}
        self._open: dict[int, set[int]] = {}  # by step, the slots that the learner has no group for yet
        self._reports: dict[int, dict[GroupId, GroupReport]] = defaultdict(dict)

    @property
    def streams(self) -> list[ObjectRefGenerator]:
        return list(self._sent)

    def admit(self, steps: Iterable[int], task_for: TaskFor) -> None:
        self._task_for = task_for
        for step in steps:
            self._open[step] = set(range(self._slots))
            self._queue += (self._task_for(GroupId(step, slot)) for slot in range(self._slots))
        self.send()

    def abandon(self) -> None:
        self._queue.clear()
        self._sent.clear()

    def actor_of(self, stream: ObjectRefGenerator) -> str:
        return self._sent[stream].actor

    def take_back(self, actor: str) -> None:
        """Its open groups are queued again. If the learner did get one, the new one replaces it."""
        for stream, sent in list(self._sent.items()):
            if sent.actor == actor:
                for task in sent.batch if self.repeats_batches else sent.tasks.values():
                    self._queue.append(task)
                    self._open[task.id.step].add(task.id.slot)
                del self._sent[stream]
        self._queue = deque(sorted(self._queue, key=lambda task: task.id))
        self.send()

    def read(self, stream: ObjectRefGenerator) -> None:
        sent = self._sent[stream]
        with explained(f"step {min(sent.tasks).step}: {sent.actor}"):
            group, report = ray.get(next(stream))
        task = sent.tasks.pop(group)
        if not sent.tasks:
            del self._sent[stream]
        self._reports[group.step][group] = report
        if task.may_refill and report.teaches_nothing:  # before later steps' groups, as the learner needs it sooner
            self._queue.appendleft(self._task_for(group._replace(refill=group.refill + 1)))
        else:
            self._open[group.step].remove(group.slot)
        self.send()

    def has_news(self) -> bool:
        return bool(self._sent and ray.wait(self.streams, timeout=0, fetch_local=False)[0])

    def arrived(self, step: int) -> set[int]:
        return set(range(self._slots)) - self._open[step]

    def is_whole(self, step: int) -> bool:
        return not self._open[step]

    def awaited(self, step: int) -> str:
        """Who is holding the step up."""
        groups: dict[str, list[str]] = defaultdict(list)
        for sent in self._sent.values():
            groups[sent.actor] += [str(group) for group in sent.tasks if group.step == step]
        return " and ".join(f"{actor} (groups {', '.join(ids[:8])})" for actor, ids in groups.items() if ids)

    def take(self, step: int) -> list[GroupReport]:
        """Of every group that was sampled for the step, in ID order."""
        del self._open[step]
        return [report for _, report in sorted(self._reports.pop(step).items())]

    def send(self) -> None:
        shares: dict[str, list[GroupTask]] = defaultdict(list)
        load: Counter[str] = Counter()
        for sent in self._sent.values() if self._queue else ():
            load[sent.actor] += len(sent.tasks)
        while self._queue and self._actors:
            if load[name := min(self._actors, key=load.__getitem__)] >= self._most:
                break
            shares[name].append(self._queue.popleft())
            load[name] += 1
        for name, tasks in shares.items():  # in one message, so that they start as one batch
            self._sent[self._actors[name].collect.remote(tasks)] = _Sent(name, tasks, {task.id: task for task in tasks})
