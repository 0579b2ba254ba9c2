"""The run's actors, as the run loop sees them: plain calls, each with a deadline."""

import re
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors.rollout_actor import RolloutActor
from actors.tasks import GroupReport, GroupTask
from actors.tokenizer_actor import TokenizerActor
from actors.tool_pool import RemoteWorker
from actors.tool_worker import Offer, Toolkit
from actors.user_code import UserCode
from common.config import Config
from common.data import PromptRow
from common.errors import RunError, VerbatimError
from common.frozen import FrozenTokenizer
from common.groups import GroupId
from common.messages import Likelihood, StepResult
from learner.actor import LearnerActor
from verbatim.placement import Slots

CLOSE_TIMEOUT_S = 10
ROWS_MEASURED_AT_ONCE = 256


class Team:
    def __init__(self, config: Config, slots: Slots) -> None:
        self._config, self.slots = config, slots
        self._tokenizer = _spawn(TokenizerActor, {"num_cpus": 0})
        self._learner: Any = slots.learner and _spawn(LearnerActor, slots.learner.options)
        self._rollouts = {
            f"rollout actor {index}": _spawn(RolloutActor, slot.options, config, slot.hardware)
            for index, slot in enumerate(slots.rollouts)
        }

    def prepare(
        self, stored: FrozenTokenizer | None, rewards: Mapping[str, UserCode], toolkit: Toolkit, columns: Sequence[str]
    ) -> tuple[FrozenTokenizer, int | None, dict[str, Offer]]:
        """Loads what is quick to load and likely to be wrong. Returns the tokenizer, the context and the tools."""
        tokenizer = {
            "the tokenizer actor": self._tokenizer.start.remote(
                self._config.model, stored, self._config.episode.history
            )
        }
        calls = tokenizer | {
            name: actor.load_code.remote(rewards, toolkit, columns) for name, actor in self._rollouts.items()
        }
        offers = self._describe(toolkit, columns) if toolkit else {}
        context, *_ = self._wait("loading the tokenizer and the rewards", calls)
        [frozen] = self._wait("freezing the tokenizer", {"the tokenizer actor": self._tokenizer.frozen.remote()})
        return frozen, context, offers

    def require_turns(self, offers: Collection[Offer]) -> str | None:
        needs = any(offer.tools for offer in offers), any(offer.has_user_turns for offer in offers)
        return self._wait("trying the template", {"the tokenizer actor": self._tokenizer.require_turns.remote(*needs)})[
            0
        ]

    def lengths(self, rows: Sequence[PromptRow]) -> list[int]:
        return self._wait("rendering the rows", {"the tokenizer actor": self._tokenizer.lengths.remote(rows)})[0]

    def load_models(self, max_length: int, step: int) -> tuple[str | None, str | None]:
        """Returns why the learner cannot share prefixes, if it cannot, and the engine's name."""
        calls = {}
        if slot := self.slots.learner:
            arguments = self._config, self._tokenizer, slot.hardware, max_length, step
            calls["the learner"] = self._learner.start.remote(*arguments, supervised=not self._rollouts)
        results = []
        for name, actor in self._rollouts.items():
            if self.slots.rollouts[0].hardware.shares_gpu:
                # vLLM sizes its cache by watching the GPU's free memory, so nobody else may be loading onto it.
                results += self._wait("loading the model", calls)
                calls = {}
            calls[name] = actor.start.remote(self._tokenizer, self._learner, max_length)
        results += self._wait("loading the model", calls)
        return results[0] if self._learner else None, results[-1] if self._rollouts else None

    def begin(self) -> None:
        self._wait("storing the starting weights", {"the learner": self._learner.begin.remote()})

    def train_step(self, tasks: Sequence[GroupTask]) -> tuple[list[GroupReport], StepResult]:
        calls = self._share_out("collect", tasks) | {"the learner": self._learner.train_step.remote()}
        *shares, result = self._wait(f"step {tasks[0].id.step}", calls)
        return _in_order(shares), result

    def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        # In slices, so that the deadline is a slice's and not that of a file of any size.
        size = max(1, 4 * self._config.rollout.max_sequences // len(tasks[0].seeds)) * len(self._rollouts)
        slices = (self._share_out("evaluate", tasks[start : start + size]) for start in range(0, len(tasks), size))
        return [report for calls in slices for report in _in_order(self._wait("evaluation", calls))]

    def imitate(self, rows: Mapping[GroupId, PromptRow]) -> StepResult:
        calls = {"the tokenizer actor": self._tokenizer.demonstrate.remote(rows, self._learner)}
        return self._wait(f"step {min(rows).step}", calls | {"the learner": self._learner.train_step.remote()})[1]

    def measure(self, rows: Sequence[PromptRow]) -> Likelihood:
        total = Likelihood()
        for start in range(0, len(rows), ROWS_MEASURED_AT_ONCE):
            call = self._tokenizer.measure.remote(rows[start : start + ROWS_MEASURED_AT_ONCE], self._learner)
            total.add(self._wait("evaluation", {"the learner": call})[0])
        return total

    def update_engines(self) -> None:
        [weights] = self._wait("exporting the weights", {"the learner": self._learner.publish.remote()})
        self._wait("a weight update", {name: actor.update.remote(weights) for name, actor in self._rollouts.items()})

    def probe(self, task: GroupTask) -> list[dict[str, float]]:
        return self._wait("a probe", {name: actor.probe.remote(task, name) for name, actor in self._rollouts.items()})

    def save(self) -> None:
        self._wait("saving a checkpoint", {"the learner": self._learner.save.remote()})

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self._rollouts.values()]  # vLLM has a child process to end
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
        for actor in filter(None, [*self._rollouts.values(), self._learner, self._tokenizer]):
            ray.kill(actor)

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

    def _share_out(self, method: str, tasks: Sequence[GroupTask]) -> dict[str, Any]:
        count = len(self._rollouts)
        return {
            name: getattr(actor, method).remote(tasks[index::count])
            for index, (name, actor) in enumerate(self._rollouts.items())
        }

    def _wait(self, doing: str, calls: Mapping[str, Any]) -> list[Any]:
        """The results in the order of the calls. The first failure ends the wait for the others."""
        timeout = self._config.run.timeout_s
        deadline = time.monotonic() + timeout
        pending = {reference: name for name, reference in calls.items()}
        results = {}
        while pending:
            done, _ = ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))
            if not done:
                waited_for = " and ".join(pending.values())
                raise RunError(f"{doing}: no answer from {waited_for} within run.timeout_s ({timeout:g} s)")
            name = pending.pop(done[0])
            with _explained(f"{doing}: {name}"):
                results[name] = ray.get(done[0])
        return [results[name] for name in calls]


@contextmanager
def _explained(who: str) -> Iterator[None]:
    try:
        yield
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, VerbatimError):
            raise cause from None
        if "OutOfMemory" in type(cause).__name__:
            raise RunError(
                f"{who} ran out of memory. For the learner, lower train.micro_batch_tokens and keep "
                f"train.gradient_checkpointing on; for a rollout actor, lower rollout.max_sequences.\n{cause}"
            ) from error
        if isinstance(cause, OSError):
            raise RunError(f"{who} failed: {cause}") from error
        details = re.sub(r"\x1b\[\d+m", "", str(error))  # Ray colours its tracebacks
        raise RunError(f"{who} failed. The same command resumes from the last checkpoint.\n{details}") from error


def _spawn(actor_class: Any, options: Mapping[str, object], *arguments: object) -> Any:
    return actor_class.options(**options).remote(*arguments)


def _in_order(shares: Sequence[Sequence[GroupReport]]) -> list[GroupReport]:
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]
