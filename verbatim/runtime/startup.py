"""The run's actors, as the run loop sees them: plain calls, each with a deadline.

A lost rollout or tokenizer actor is replaced. Any other loss raises `LostError`, after which the team is of no use.
"""

import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from actors.teacher.actor import TeacherActor, TeacherPool
from actors.tokenizer_actor import TokenizerActor
from actors.tools.pool import RemoteWorker
from actors.tools.worker import Toolkit, ToolSpec
from actors.user_code import UserCode
from common.config import Config, ModelConfig, Role, RolloutConfig
from common.data.examples import Example
from common.errors import InputError, LostError, PeerLostError
from common.groups import GroupId
from common.hardware import GB
from common.messages import Likelihood, StepResult
from common.tokenizer.frozen import FrozenTokenizer
from learner.actor import LearnerActor
from verbatim.probing import Probe
from verbatim.restarts import Restarts
from verbatim.runtime.cache_loan import lends_cache
from verbatim.runtime.calls import Calls, each, spawn
from verbatim.runtime.placement import Slots
from verbatim.runtime.rollouts import Fleet
from verbatim.runtime.weight_transfer import sends_by_nccl
from verbatim.sizes import GpuSizes, Lengths

CLOSE_TIMEOUT_S = 10
ROWS_MEASURED_AT_ONCE = 256
ROWS_RENDERED_AT_ONCE = 4096
TOKENIZER, LEARNER = "the tokenizer actor", "the learner"


class Team:
    def __init__(self, config: Config, slots: Slots, restarts: Restarts) -> None:
        self._config, self.slots, self._restarts = config, slots, restarts
        self._tokenizer = spawn(TokenizerActor, {"num_cpus": 0})
        self.frozen: dict[Role, FrozenTokenizer] = {}
        self._ranks = {
            f"learner rank {rank}" if rank else LEARNER: spawn(LearnerActor, slot.options, config, slot.hardware, rank)
            for rank, slot in enumerate(slots.learners)
        }
        self._learner: Any = self._ranks.get(LEARNER)
        self._teachers = {
            f"teacher {index}": spawn(TeacherActor, slot.options, config, slot.hardware, uuid.uuid4().hex)
            for index, slot in enumerate(slots.teachers)
        }
        self.fleet = Fleet(config, slots.rollouts, self._ranks, restarts, lends_cache(config, slots))

    def require_shared_folder(self) -> None:
        """Each rank leaves a mark in the run's folder, and this process must find it there."""
        folder, token = self._config.run.dir, uuid.uuid4().hex
        for name, found in self.fleet.wait("trying run.dir", each(self._ranks, "leave_mark", token)).items():
            try:
                found.unlink()
            except FileNotFoundError:
                raise InputError(f"run.dir: {name} has a {folder} of its own; put it on a shared volume") from None

    def prepare(
        self,
        stored: Mapping[Role, FrozenTokenizer],
        rewards: Mapping[str, UserCode],
        toolkit: Toolkit,
        columns: Sequence[str],
    ) -> tuple[dict[Role, int | None], dict[str, ToolSpec]]:
        """Loads what is quick to load and likely to be wrong. Returns each model's context, and the tools."""
        self._code = rewards, toolkit, columns
        starts, loading = self._start_tokenizer(stored), each(self.fleet.actors, "load_code", *self._code)
        offers = self._describe(toolkit, columns) if toolkit else {}
        contexts = {role: self._wait("loading the tokenizer", {TOKENIZER: call})[0] for role, call in starts.items()}
        self._wait("loading the rewards", loading)
        self.frozen = {role: self._ask_tokenizer("freezing the tokenizer", "frozen", role) for role in starts}
        return contexts, offers

    def require_turns(self, offers: Collection[ToolSpec]) -> list[str]:
        needs = any(offer.tools for offer in offers), any(offer.has_user_turns for offer in offers)
        warnings = (self._ask_tokenizer("trying the template", "require_turns", *needs, role) for role in self.frozen)
        return list(filter(None, warnings))

    def lengths(self, rows: Sequence[Example], role: Role = "student") -> list[int]:
        parts = (rows[start : start + ROWS_RENDERED_AT_ONCE] for start in range(0, len(rows), ROWS_RENDERED_AT_ONCE))
        return [length for part in parts for length in self._ask_tokenizer("rendering the rows", "lengths", part, role)]

    def gpu_sizes(self) -> GpuSizes | None:
        """To plan for, if any is known. A kind of actor that has no GPU is given another kind's."""
        if given := self._config.resources.gpu_memory_gb:
            return GpuSizes(*[given * GB] * 3)
        sides, sizes = (self.slots.learners, self.slots.rollouts, self.slots.teachers), []
        for actors, side in zip((self._ranks, self.fleet.actors, self._teachers), sides, strict=True):
            calls = each(actors, "gpu_bytes") if side and side[0].hardware.gpu_share else {}
            sizes.append(min(self._wait("asking for the GPUs' memory", calls), default=0))
        return GpuSizes(*(size or max(sizes) for size in sizes)) if any(sizes) else None

    def load_models(self, lengths: Lengths, step: int) -> tuple[list[str], dict[str, str]]:
        """Returns the learner's warnings, and the names of the engines of the rollouts and the teacher."""
        (rollout, teaching), address = self._fitted(lengths), None
        max_length, teacher_length = lengths.engine, lengths.teacher
        faculty = TeacherPool(list(self._teachers.values()), teacher_length) if self._teachers else None
        self.fleet.uses_nccl = sends_by_nccl(self._config, self.slots, self._all_have_vllm)
        if len(self._ranks) > 1:
            [address] = self._wait("joining the ranks", {LEARNER: self._learner.open_meeting.remote()})
        calls = each(self._ranks, "start", self._tokenizer, address, max_length, step, not self.fleet.actors)

        def arguments(by_nccl: bool) -> tuple[Any, ...]:
            settings = rollout.model_copy(update={"weight_transfer": "nccl" if by_nccl else "object_store"})
            return self._learner, max_length, settings, faculty, self.fleet.loan.is_used

        engines: list[tuple[str, Any, tuple[Any, ...]]] = []
        engines += [(*entry, (teacher_length, teaching)) for entry in self._teachers.items()]
        engines += [(*entry, arguments(self.fleet.uses_nccl)) for entry in self.fleet.actors.items()]
        results: dict[str, Any] = {}
        for name, actor, own in engines:
            # vLLM refuses to start while the free memory changes.
            if any(slot.hardware.shares_gpu for slot in self.slots.rollouts + self.slots.teachers):
                results |= self.fleet.wait("loading the model", calls)
                calls = {}
            calls[name] = actor.start.remote(self._tokenizer, *own)
        results |= self.fleet.wait("loading the model", calls)

        def restart(actor: Any) -> Any:
            self.keep_tokenizer()
            return actor.start_over.remote(self._code, self._tokenizer, *arguments(by_nccl=False))

        if rollout.weight_transfer != "nccl":  # whose group cannot take a new member
            self.fleet.restart = restart
        warnings = dict.fromkeys(warning for name in self._ranks for warning in results[name])
        return list(warnings), {name.split()[0]: results[name] for name, _, _ in engines}

    def keep_tokenizer(self) -> None:
        self._ask_tokenizer("checking the tokenizer", "__ray_ready__")
        self._restarts.forgive([TOKENIZER])

    def begin(self) -> None:
        self.fleet.loan.to_learner()
        self._wait("storing the starting weights", each(self._ranks, "begin"))

    def bring_engines_up(self, step: int) -> None:
        """They have loaded the base model alone. NCCL is tried in any case, while no step can be lost by it."""
        if step or self._config.model.lora or self.frozen["student"].tags or self.fleet.uses_nccl:
            self.fleet.update()

    def demonstrate(self, rows: Mapping[GroupId, Example]) -> None:
        self._ask_tokenizer(f"step {min(rows).step}", "demonstrate", rows, self._learner)
        self._restarts.forgive([TOKENIZER])

    def train_step(self, step: int) -> StepResult:
        self.fleet.loan.to_learner()
        return self._wait(f"step {step}", each(self._ranks, "train_step"))[0]

    def settle_step(self, step: int, held: StepResult, probe: Probe) -> StepResult:
        """Ends a step that has a suspicion. Its gradient is applied only if the engines pass a conclusive probe."""
        if not self.fleet.vouch(probe):
            held = replace(held, skipped="its logprob gap was suspect, and an engine was lost before it was probed")
        self.fleet.loan.to_learner()
        return self._wait(f"step {step}", each(self._ranks, "settle_step", held))[0]

    def measure(self, rows: Sequence[Example]) -> Likelihood:
        total = Likelihood()
        for start in range(0, len(rows), ROWS_MEASURED_AT_ONCE):
            self.keep_tokenizer()
            tables = self._tokenizer.tables.remote(rows[start : start + ROWS_MEASURED_AT_ONCE])
            total.add(self._wait("evaluation", each(self._ranks, "measure", first=[tables]))[0])
        return total

    def save(self) -> None:
        self._wait("saving a checkpoint", each(self._ranks, "save"))

    def close(self) -> None:
        if closing := list(
            each(self.fleet.actors | self._teachers, "close").values()
        ):  # vLLM has a child process to end
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_TIMEOUT_S)
        for actor in [*self.fleet.actors.values(), *self._teachers.values(), *self._ranks.values(), self._tokenizer]:
            ray.kill(actor)
        # A rank that was still saving would write under the next team. These calls end when it does.
        if last := list(each(self._ranks, "__ray_ready__").values()):
            ray.wait(last, num_returns=len(last), timeout=CLOSE_TIMEOUT_S)

    def _all_have_vllm(self) -> bool:
        return all(self._wait("looking for vLLM", each(self._ranks | self.fleet.actors, "has_vllm")))

    def _ask_tokenizer(self, doing: str, method: str, *arguments: Any) -> Any:
        """A replacement serves the bytes that the first one froze."""
        is_new = False
        while True:
            try:
                for call in self._start_tokenizer(self.frozen).values() if is_new else ():
                    self._wait(doing, {TOKENIZER: call})
                return self._wait(doing, {TOKENIZER: getattr(self._tokenizer, method).remote(*arguments)})[0]
            except LostError as error:
                if not self.frozen or isinstance(error, PeerLostError) or TOKENIZER not in str(error):
                    raise
                self._restarts.allow("tokenizer", TOKENIZER, error, "It is being replaced, with the same tokenizer")
                ray.kill(self._tokenizer)
                self._tokenizer, is_new = spawn(TokenizerActor, {"num_cpus": 0}), True

    def _start_tokenizer(self, stored: Mapping[Role, FrozenTokenizer]) -> dict[Role, Any]:
        config = self._config
        models: dict[Role, ModelConfig] = {"student": config.model}
        if config.teacher:
            models["teacher"] = config.teacher.model
        start, history = self._tokenizer.start.remote, config.episode.history
        return {role: start(model, stored.get(role), history, role) for role, model in models.items()}

    def _fitted(self, lengths: Lengths) -> tuple[RolloutConfig, RolloutConfig | None]:
        """The settings of the two kinds of engine, with caches that fit if they share GPUs."""
        config, slots = self._config, self.slots
        if not (sizes := self.gpu_sizes()):
            return config.rollout, config.teacher.rollout if config.teacher else None
        from verbatim.runtime.memory_plan import fitted  # here, as it loads torch

        sides = slots.learners, slots.rollouts, slots.teachers
        learner, engine, teacher = (side[0].hardware.gpu_share if side else 0 for side in sides)
        return fitted(config, learner, engine, teacher, sizes, lengths)

    def _describe(self, toolkit: Toolkit, columns: Sequence[str]) -> dict[str, ToolSpec]:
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
