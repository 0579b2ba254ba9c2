"""The one start-up, for every command with a config: `supervised`, then `plan.resolve`, then `load_models`."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from ray import ObjectRef
from ray.actor import ActorHandle

from actors.engines import EngineSettings
from actors.rollout.tasks import TeacherPool
from common.config import SAMPLER_TOP_TOKENS, Role, RolloutConfig
from common.errors import InputError
from common.locks import Lease
from common.tokenizer.frozen import FrozenTokenizer
from learner.settings import LearnerSettings
from verbatim.inputs import Inputs
from verbatim.monitoring.console import Console
from verbatim.plan import RunPlan
from verbatim.runtime import stopping
from verbatim.runtime.cache_loan import CacheLoan, lends_cache
from verbatim.runtime.calls import each
from verbatim.runtime.difficulty import Difficulty
from verbatim.runtime.learner import Learner
from verbatim.runtime.placement import Reservation, Sides
from verbatim.runtime.prompts import Prompts
from verbatim.runtime.rollouts import Rollouts
from verbatim.runtime.supervisor import LEARNER, Supervisor
from verbatim.runtime.weight_transfer import WeightTransfer, sends_by_nccl


class Loaded(NamedTuple):
    learner: Learner
    rollouts: Rollouts
    engines: dict[str, str]  # the name of each actor's


@contextmanager
def supervised(
    inputs: Inputs,
    can_grow: bool,
    console: Console,
    stored: Mapping[Role, FrozenTokenizer] | None = None,
    restarts: Counter[str] | None = None,
) -> Iterator[Supervisor]:
    """Reserves the run's resources on the connected cluster, and starts its actors."""
    console.doing("reserving resources")
    with (
        stopping.on_signals(),  # after Ray has put its own handlers in
        closing(Reservation(inputs.config, inputs.kind, can_grow)) as reservation,
    ):
        slots = reservation.take(inputs.config.rollout.first_actors)
        with closing(Supervisor(inputs, slots, console, stored or {}, restarts or Counter())) as supervisor:
            yield supervisor


def require_shared_folder(supervisor: Supervisor, lease: Lease | None = None) -> None:
    """Each rank leaves a mark in the run's folder, and this process must find it there."""
    if lease:
        supervisor.call("trying run.dir", supervisor.ranks, "share_lease", lease)
        return
    for name, mark in supervisor.wait("trying run.dir", each(supervisor.ranks, "leave_mark", uuid.uuid4().hex)).items():
        try:
            mark.unlink()
        except FileNotFoundError:
            raise InputError(f"run.dir: {name} has a {mark.parent} of its own; put it on a shared volume") from None


def load_models(plan: RunPlan, supervisor: Supervisor, step: int = 0) -> Loaded:
    """The learner gets the weights of `step`. The engines have the base model alone, until `Rollouts.begin`."""
    config, source, ranks, longest = plan.config, plan.models["student"], supervisor.ranks, plan.longest
    supervisor.console.doing("loading the model")
    rollout, teaching = _engine_settings(plan, supervisor)
    loan = CacheLoan(supervisor, lends_cache(config, supervisor.slots))
    transfer = WeightTransfer(supervisor, loan, config.rollout, sends_by_nccl(config, supervisor))
    teachers = TeacherPool(list(supervisor.teachers.values()), longest.teacher, config.distill.top_k_needed)

    def tokenizers() -> list[ObjectRef]:
        return [supervisor.live_tokenizer().frozen.remote(role) for role in plan.models]

    def start_teacher(actor: ActorHandle) -> ObjectRef:
        assert teaching
        served, length = plan.models["teacher"].served(), longest.teacher + 1  # vLLM scores on its way to sampling
        engine = EngineSettings.of(served.base, teaching, plan.tokenizers["teacher"], length, top_k=teachers.top_k)
        return actor.start.remote(engine, served, tokenizers()[1])

    def start_rollout(actor: ActorHandle, by_nccl: bool = False) -> ObjectRef:
        own = rollout.model_copy(update={"weight_transfer": "nccl" if by_nccl else "object_store"})
        engine = EngineSettings.of(source.base, own, plan.tokenizer, longest.engine, lends_cache=loan.is_used)
        engine = replace(engine, records_experts=config.train.routing_replay and bool(ranks))
        if config.train.loss == "score_centering":
            engine = replace(engine, top_logprobs=SAMPLER_TOP_TOKENS)
        return actor.start.remote(plan.tasks, engine, source, ranks.get(LEARNER), teachers, *tokenizers())

    address = None
    if len(ranks) > 1:
        [address] = supervisor.call("joining the ranks", {LEARNER: ranks[LEARNER]}, "open_rendezvous")
    settings = LearnerSettings.of(config, plan.kind, source, longest.engine, plan.objective)
    calls, results = each(ranks, "start", settings, step, address, *tokenizers()), dict[str, Any]()
    for name, actor in (supervisor.teachers | supervisor.rollouts).items():
        if any(0 < share < 1 for share in supervisor.slots.gpu_shares[1:]):  # vLLM cannot start while memory changes
            calls, results = {}, results | supervisor.wait("loading the model", calls)
        calls[name] = start_teacher(actor) if name in supervisor.teachers else start_rollout(actor, transfer.by_nccl)
    results |= supervisor.wait("loading the model", calls)
    if config.rollout.weight_transfer != "nccl":  # whose group cannot take a new member
        supervisor.start_rollout = start_rollout
    for warning in dict.fromkeys(warning for name in ranks for warning in results.pop(name)):
        supervisor.console.warn(warning)
    difficulty = Difficulty(plan.store, plan.train, step) if config.train.remember_difficulty else None
    rollouts = Rollouts(supervisor, Prompts(config, plan.train, plan.held_out, difficulty), loan, transfer)
    return Loaded(Learner(supervisor, loan, step), rollouts, results)


def _engine_settings(plan: RunPlan, supervisor: Supervisor) -> tuple[RolloutConfig, RolloutConfig | None]:
    """Those of the rollout actors and of the teacher, with caches that fit their GPUs."""
    config, shares = plan.config, supervisor.slots.gpu_shares
    if plan.gpu_bytes and any(shares):
        from verbatim.runtime.memory_plan import MemoryPlan, UnknownSizeError  # here, as it loads torch

        for section, actors in (("rollout", supervisor.rollouts), ("teacher", supervisor.teachers)):
            may_choose = actors and getattr(config, section).engine == "auto"
            if may_choose and not all(supervisor.call("looking for vLLM", actors, "has_vllm")):
                config = config.changed(**{section: {"engine": "torch"}})  # which does not size its cache itself
        try:
            planned = Sides(*(share or None for share in shares))  # a side that is on a CPU is not planned for
            memory = MemoryPlan.of(config, plan.models, planned, plan.longest).with_engine_for(plan.gpu_bytes)
            return memory.fit(plan.gpu_bytes)
        except UnknownSizeError as error:
            supervisor.console.warn(f"memory is not planned, as {error}")
    return config.rollout, config.teacher.rollout if config.teacher else None
