"""The run's actors, as the run loop sees them: plain calls, each with a deadline."""

import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from actors.rollout_actor import RolloutActor
from actors.tasks import GroupReport, GroupTask
from actors.tokenizer_actor import TokenizerActor
from actors.tool_pool import RemoteWorker
from actors.tool_worker import Offer, Toolkit
from actors.user_code import UserCode
from common.config import Config, RolloutConfig
from common.data import PromptRow
from common.frozen import FrozenTokenizer
from common.groups import GroupId
from common.hardware import GB
from common.messages import Likelihood, StepResult
from learner.actor import LearnerActor
from verbatim.dispatch import Dispatcher, TaskFor
from verbatim.placement import Slots
from verbatim.waiting import Calls, Deadline, explained

CLOSE_TIMEOUT_S = 10
ROWS_MEASURED_AT_ONCE = 256
TOKENIZER = "the tokenizer actor"


class Team:
    def __init__(self, config: Config, slots: Slots) -> None:
        self._config, self.slots = config, slots
        self._tokenizer = _spawn(TokenizerActor, {"num_cpus": 0})
        self._ranks = {
            f"learner rank {rank}" if rank else "the learner": _spawn(
                LearnerActor, slot.options, config, slot.hardware, rank
            )
            for rank, slot in enumerate(slots.learners)
        }
        self._learner: Any = self._ranks.get("the learner")
        self._rollouts = {
            f"rollout actor {index}": _spawn(RolloutActor, slot.options, config, slot.hardware)
            for index, slot in enumerate(slots.rollouts)
        }
        self._dispatcher: Dispatcher | None = None

    def prepare(
        self, stored: FrozenTokenizer | None, rewards: Mapping[str, UserCode], toolkit: Toolkit, columns: Sequence[str]
    ) -> tuple[FrozenTokenizer, int | None, dict[str, Offer]]:
        """Loads what is quick to load and likely to be wrong. Returns the tokenizer, the context and the tools."""
        calls = {TOKENIZER: self._tokenizer.start.remote(self._config.model, stored, self._config.episode.history)}
        calls |= self._each_rollout("load_code", rewards, toolkit, columns)
        offers = self._describe(toolkit, columns) if toolkit else {}
        context, *_ = self._wait("loading the tokenizer and the rewards", calls)
        [frozen] = self._wait("freezing the tokenizer", {TOKENIZER: self._tokenizer.frozen.remote()})
        return frozen, context, offers

    def require_turns(self, offers: Collection[Offer]) -> str | None:
        needs = any(offer.tools for offer in offers), any(offer.has_user_turns for offer in offers)
        return self._wait("trying the template", {TOKENIZER: self._tokenizer.require_turns.remote(*needs)})[0]

    def lengths(self, rows: Sequence[PromptRow]) -> list[int]:
        return self._wait("rendering the rows", {TOKENIZER: self._tokenizer.lengths.remote(rows)})[0]

    def gpu_bytes(self) -> float | None:
        """Of the GPU to plan for, if that is known."""
        if given := self._config.resources.gpu_memory_gb:
            return given * GB
        actors = zip(
            [*self._ranks.items(), *self._rollouts.items()], [*self.slots.learners, *self.slots.rollouts], strict=True
        )
        calls = {name: actor.gpu_bytes.remote() for (name, actor), slot in actors if slot.hardware.gpu_share}
        return min(self._wait("asking for the GPUs' memory", calls), default=None)

    def load_models(self, max_length: int, step: int) -> tuple[list[str], str | None]:
        """Returns the learner's warnings, and the engine's name."""
        rollout, address = self._fitted(max_length), None
        if len(self._ranks) > 1:
            [address] = self._wait("joining the ranks", {"the learner": self._learner.open_meeting.remote()})
        calls = self._each_rank("start", self._tokenizer, address, max_length, step, not self._rollouts)
        results = []
        for name, actor in self._rollouts.items():
            if self.slots.rollouts[0].hardware.shares_gpu:  # vLLM refuses to start while the free memory changes
                results += self._wait("loading the model", calls)
                calls = {}
            calls[name] = actor.start.remote(self._tokenizer, self._learner, max_length, rollout)
        results += self._wait("loading the model", calls)
        warnings = dict.fromkeys(warning for own in results[: len(self._ranks)] for warning in own)
        return list(warnings), results[-1] if self._rollouts else None

    def begin(self) -> None:
        self._wait("storing the starting weights", self._each_rank("begin"))

    def collect(self, steps: range, task_for: TaskFor) -> list[GroupReport]:
        """Starts the groups of all these steps, and returns once the learner has every one of the first."""
        dispatcher = self._dispatcher = self._dispatcher or Dispatcher(self._config, self._rollouts, task_for)
        dispatcher.admit(steps)
        deadline = Deadline(f"step {steps.start}", self._config.run.timeout_s)
        while not dispatcher.is_whole(steps.start):
            dispatcher.read(deadline.first_of(dispatcher.streams, dispatcher.awaited(steps.start)))
        return dispatcher.take(steps.start)

    def demonstrate(self, rows: Mapping[GroupId, PromptRow]) -> None:
        self._wait(f"step {min(rows).step}", {TOKENIZER: self._tokenizer.demonstrate.remote(rows, self._learner)})

    def train_step(self, step: int) -> StepResult:
        return self._wait(f"step {step}", self._each_rank("train_step"))[0]

    def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        # In slices, so that the deadline is a slice's and not that of a file of any size.
        count, reports = len(self._rollouts), []
        size = max(1, 4 * self._config.rollout.max_sequences // len(tasks[0].seeds)) * count
        for part in (tasks[start : start + size] for start in range(0, len(tasks), size)):
            calls = {name: a.evaluate.remote(part[i::count]) for i, (name, a) in enumerate(self._rollouts.items())}
            shares = self._wait("evaluation", calls)
            reports += [shares[index % count][index // count] for index in range(len(part))]
        return reports

    def measure(self, rows: Sequence[PromptRow]) -> Likelihood:
        total = Likelihood()
        for start in range(0, len(rows), ROWS_MEASURED_AT_ONCE):
            tables = self._tokenizer.tables.remote(rows[start : start + ROWS_MEASURED_AT_ONCE])
            total.add(self._wait("evaluation", self._each_rank("measure", first=[tables]))[0])
        return total

    def update_engines(self) -> None:
        """At most two buckets exist at once: one is made while the one before is received."""
        if self._config.rollout.weight_transfer == "nccl":
            self._wait("a weight update", self._each_rollout("pause"))
            version, *_ = self._wait("a weight update", self._each_rank("send_by_nccl", list(self._rollouts.values())))
            self._wait("a weight update", self._each_rollout("resume", version))
            return
        lending = {name: rank.lend_shards.remote() for name, rank in list(self._ranks.items())[1:]}
        receiving: dict[str, Any] = {}
        is_last = False
        while not is_last:
            made, bucket = self._learner.next_bucket.remote()
            is_last, *_ = self._wait("a weight update", {"the learner": made} | receiving, watched=lending)
            receiving = self._each_rollout("receive", bucket)
        self._wait("a weight update", receiving | lending)

    def probe(self, task: GroupTask) -> list[dict[str, float]]:
        tables = self._each_rollout("probe", task)
        return [
            self._wait(f"the probe of {name}", self._each_rank("probe", name, first=[table]))[0]
            for name, table in tables.items()
        ]

    def save(self) -> None:
        self._wait("saving a checkpoint", self._each_rank("save"))

    def close(self) -> None:
        if closing := list(self._each_rollout("close").values()):  # vLLM has a child process to end
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
        for actor in [*self._rollouts.values(), *self._ranks.values(), self._tokenizer]:
            ray.kill(actor)

    def _fitted(self, max_length: int) -> RolloutConfig:
        learners, rollouts = ([slot.hardware for slot in side] for side in (self.slots.learners, self.slots.rollouts))
        if not (rollouts and rollouts[0].shares_gpu and (gpu := self.gpu_bytes())):
            return self._config.rollout
        from verbatim.memory_plan import Plan  # here, as it loads torch

        shares = learners[0].gpu_share if learners else 0, rollouts[0].gpu_share
        return Plan.of(self._config, "cuda", max_length).shared(self._config.rollout, *shares, gpu)

    def _describe(self, toolkit: Toolkit, columns: Sequence[str]) -> dict[str, Offer]:
        worker = _spawn(RemoteWorker, {"num_cpus": 0})
        # This is made only if the worker's node lacks the user's files.
        scratch = Path(tempfile.gettempdir()) / f"verbatim-tools-{uuid.uuid4().hex}"
        try:
            self._wait(
                "importing the tools",
                {"the tool worker": worker.load.remote(toolkit, scratch, "", self._config.episode.timeout_s)},
            )
            return self._wait("describing the tools", {"the tool worker": worker.describe.remote(columns)})[0]
        finally:
            ray.kill(worker)

    def _each_rollout(self, method: str, *arguments: Any) -> dict[str, Any]:
        return {name: getattr(actor, method).remote(*arguments) for name, actor in self._rollouts.items()}

    def _each_rank(self, method: str, *arguments: Any, first: Sequence[Any] = ()) -> dict[str, Any]:
        """`first` are further arguments for the first rank alone."""
        return {
            name: getattr(actor, method).remote(*arguments, *(() if rank else first))
            for rank, (name, actor) in enumerate(self._ranks.items())
        }

    def _wait(self, doing: str, calls: Calls, watched: Calls | None = None) -> list[Any]:
        """The results in the order of the calls. Later steps' groups go on meanwhile.

        The first failure ends the wait, also that of a `watched` call, which is not waited for.
        """
        deadline = Deadline(doing, self._config.run.timeout_s)
        pending = {reference: name for name, reference in {**calls, **(watched or {})}.items()}
        results: dict[str, Any] = {}
        while missing := [name for name in calls if name not in results]:
            streams = self._dispatcher.streams if self._dispatcher else []
            ready = deadline.first_of([*pending, *streams], " and ".join(missing))
            if self._dispatcher and ready in streams:
                self._dispatcher.read(ready)
                continue
            name = pending.pop(ready)
            with explained(f"{doing}: {name}"):
                results[name] = ray.get(ready)
        return [results[name] for name in calls]


def _spawn(actor_class: Any, options: Mapping[str, object], *arguments: object) -> Any:
    return actor_class.options(**options).remote(*arguments)
