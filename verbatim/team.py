"""The run's actors, as the run loop sees them: plain calls, each with a deadline.

A lost rollout or tokenizer actor is replaced. Any other loss raises `LostError`, after which the team is of no use.
"""

import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from actors.tokenizer_actor import TokenizerActor
from actors.tool_pool import RemoteWorker
from actors.tool_worker import Offer, Toolkit
from actors.user_code import UserCode
from common.config import Config, RolloutConfig
from common.data import PromptRow
from common.errors import InputError, LearnerLostError, LostError
from common.frozen import FrozenTokenizer
from common.groups import GroupId
from common.hardware import GB
from common.messages import Likelihood, StepResult
from learner.actor import LearnerActor
from verbatim.fleet import Fleet
from verbatim.placement import Slots
from verbatim.restarts import Restarts
from verbatim.waiting import Calls, each, spawn

CLOSE_TIMEOUT_S = 10
ROWS_MEASURED_AT_ONCE = 256
TOKENIZER, LEARNER = "the tokenizer actor", "the learner"


class Team:
    def __init__(self, config: Config, slots: Slots, restarts: Restarts) -> None:
        self._config, self.slots, self._restarts = config, slots, restarts
        self._tokenizer = spawn(TokenizerActor, {"num_cpus": 0})
        self._frozen: FrozenTokenizer | None = None
        self._ranks = {
            f"learner rank {rank}" if rank else LEARNER: spawn(LearnerActor, slot.options, config, slot.hardware, rank)
            for rank, slot in enumerate(slots.learners)
        }
        self._learner: Any = self._ranks.get(LEARNER)
        self.fleet = Fleet(config, slots.rollouts, self._ranks, restarts)

    def require_shared_folder(self) -> None:
        """Each rank leaves a mark in the run's folder, and this process must find it there."""
        folder, token = self._config.run.dir, uuid.uuid4().hex
        for name, found in self.fleet.wait("trying run.dir", each(self._ranks, "leave_mark", token)).items():
            try:
                found.unlink()
            except FileNotFoundError:
                raise InputError(f"run.dir: {name} has a {folder} of its own; put it on a shared volume") from None

    def prepare(
        self, stored: FrozenTokenizer | None, rewards: Mapping[str, UserCode], toolkit: Toolkit, columns: Sequence[str]
    ) -> tuple[FrozenTokenizer, int | None, dict[str, Offer]]:
        """Loads what is quick to load and likely to be wrong. Returns the tokenizer, the context and the tools."""
        self._code = rewards, toolkit, columns
        calls = {TOKENIZER: self._tokenizer.start.remote(self._config.model, stored, self._config.episode.history)}
        calls |= each(self.fleet.actors, "load_code", *self._code)
        offers = self._describe(toolkit, columns) if toolkit else {}
        context, *_ = self._wait("loading the tokenizer and the rewards", calls)
        frozen = self._frozen = self._ask_tokenizer("freezing the tokenizer", "frozen")
        return frozen, context, offers

    def require_turns(self, offers: Collection[Offer]) -> str | None:
        needs = any(offer.tools for offer in offers), any(offer.has_user_turns for offer in offers)
        return self._ask_tokenizer("trying the template", "require_turns", *needs)

    def lengths(self, rows: Sequence[PromptRow]) -> list[int]:
        return self._ask_tokenizer("rendering the rows", "lengths", rows)

    def gpu_bytes(self) -> float | None:
        """Of the GPU to plan for, if that is known."""
        if given := self._config.resources.gpu_memory_gb:
            return given * GB
        actors = zip((self._ranks | self.fleet.actors).items(), self.slots.learners + self.slots.rollouts, strict=True)
        calls = {name: actor.gpu_bytes.remote() for (name, actor), slot in actors if slot.hardware.gpu_share}
        return min(self._wait("asking for the GPUs' memory", calls), default=None)

    def load_models(self, max_length: int, step: int) -> tuple[list[str], str | None]:
        """Returns the learner's warnings, and the engine's name."""
        rollout, address, rollouts = self._fitted(max_length), None, self.fleet.actors
        if len(self._ranks) > 1:
            [address] = self._wait("joining the ranks", {LEARNER: self._learner.open_meeting.remote()})
        calls = each(self._ranks, "start", self._tokenizer, address, max_length, step, not rollouts)
        results = []
        for name, actor in rollouts.items():
            if self.slots.rollouts[0].hardware.shares_gpu:  # vLLM refuses to start while the free memory changes
                results += self._wait("loading the model", calls)
                calls = {}
            calls[name] = actor.start.remote(self._tokenizer, self._learner, max_length, rollout)
        results += self._wait("loading the model", calls)

        def restart(actor: Any) -> Any:
            self.keep_tokenizer()
            return actor.start_over.remote(self._code, self._tokenizer, self._learner, max_length, rollout)

        if rollout.weight_transfer != "nccl":  # whose group cannot take a new member
            self.fleet.restart = restart
        warnings = dict.fromkeys(warning for own in results[: len(self._ranks)] for warning in own)
        return list(warnings), results[-1] if rollouts else None

    def keep_tokenizer(self) -> None:
        self._ask_tokenizer("checking the tokenizer", "is_alive")
        self._restarts.forgive([TOKENIZER])

    def begin(self) -> None:
        self._wait("storing the starting weights", each(self._ranks, "begin"))

    def demonstrate(self, rows: Mapping[GroupId, PromptRow]) -> None:
        self._ask_tokenizer(f"step {min(rows).step}", "demonstrate", rows, self._learner)
        self._restarts.forgive([TOKENIZER])

    def train_step(self, step: int) -> StepResult:
        return self._wait(f"step {step}", each(self._ranks, "train_step"))[0]

    def measure(self, rows: Sequence[PromptRow]) -> Likelihood:
        total = Likelihood()
        for start in range(0, len(rows), ROWS_MEASURED_AT_ONCE):
            self.keep_tokenizer()
            tables = self._tokenizer.tables.remote(rows[start : start + ROWS_MEASURED_AT_ONCE])
            total.add(self._wait("evaluation", each(self._ranks, "measure", first=[tables]))[0])
        return total

    def save(self) -> None:
        self._wait("saving a checkpoint", each(self._ranks, "save"))

    def close(self) -> None:
        if closing := list(each(self.fleet.actors, "close").values()):  # vLLM has a child process to end
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
        for actor in [*self.fleet.actors.values(), *self._ranks.values(), self._tokenizer]:
            ray.kill(actor)
        # A rank that was still saving would write under the next team. These calls end when it does.
        if last := list(each(self._ranks, "__ray_ready__").values()):
            ray.wait(last, num_returns=len(last), timeout=CLOSE_TIMEOUT_S)

    def _ask_tokenizer(self, doing: str, method: str, *arguments: Any) -> Any:
        """A replacement serves the bytes that the first one froze."""
        model, history, is_new = self._config.model, self._config.episode.history, False
        while True:
            try:
                if is_new:
                    self._wait(doing, {TOKENIZER: self._tokenizer.start.remote(model, self._frozen, history)})
                return self._wait(doing, {TOKENIZER: getattr(self._tokenizer, method).remote(*arguments)})[0]
            except LostError as error:
                if not self._frozen or isinstance(error, LearnerLostError) or TOKENIZER not in str(error):
                    raise
                self._restarts.allow("tokenizer", TOKENIZER, error, "It is being replaced, with the same tokenizer")
                ray.kill(self._tokenizer)
                self._tokenizer, is_new = spawn(TokenizerActor, {"num_cpus": 0}), True

    def _fitted(self, max_length: int) -> RolloutConfig:
        learners, rollouts = ([slot.hardware for slot in side] for side in (self.slots.learners, self.slots.rollouts))
        if not (rollouts and rollouts[0].shares_gpu and (gpu := self.gpu_bytes())):
            return self._config.rollout
        from verbatim.memory_plan import Plan  # here, as it loads torch

        shares = learners[0].gpu_share if learners else 0, rollouts[0].gpu_share
        return Plan.of(self._config, "cuda", max_length).shared(self._config.rollout, *shares, gpu)

    def _describe(self, toolkit: Toolkit, columns: Sequence[str]) -> dict[str, Offer]:
        worker = {"the tool worker": spawn(RemoteWorker, {"num_cpus": 0})}
        # This is made only if the worker's node lacks the user's files.
        scratch = Path(tempfile.gettempdir()) / f"verbatim-tools-{uuid.uuid4().hex}"
        try:
            self._wait(
                "importing the tools", each(worker, "load", toolkit, scratch, "", self._config.episode.timeout_s)
            )
            return self._wait("describing the tools", each(worker, "describe", columns))[0]
        finally:
            ray.kill(*worker.values())

    def _wait(self, doing: str, calls: Calls) -> list[Any]:
        return list(self.fleet.wait(doing, calls).values())
