"""Whether a run's actors fit their GPUs, and the caches that fit where they share one. Every figure is in bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

from actors.engines import ENGINE_PART, TEACHER_PART
from common.config import Config, Role, RolloutConfig
from common.errors import InputError
from common.hardware import GB
from common.model.source import Source
from learner.model.memory import Size
from verbatim.runtime.memory_needs import SLACK, EngineNeeds, LearnerNeeds, size_of
from verbatim.runtime.placement import Sides

USABLE = 0.95  # of a GPU; the rest is for what the estimates miss


class UnknownSizeError(Exception):
    """There can be no plan, which is no reason to stop a run."""


class Tenants(NamedTuple):
    """How many actors of each kind are on one GPU."""

    learners: int
    engines: int
    teachers: int

    def gpu(self, sizes: Sides[float]) -> float:
        return min(size for size, count in zip(sizes, self, strict=True) if count)

    def __str__(self) -> str:
        kinds = ("the learner", "learners"), ("an engine", "engines"), ("the teacher", "teachers")
        names = [one if n == 1 else f"{n} {many}" for n, (one, many) in zip(self, kinds, strict=True) if n]
        return f"{names[0]} with {' and '.join(names[1:])}" if names[1:] else names[0]


@dataclass(frozen=True)
class MemoryPlan:
    config: Config
    shares: Sides[float | None]  # the GPUs that one actor reserves: 0 on a CPU, and None if there is no such actor
    lengths: Sides[int]
    size: Size
    learner: LearnerNeeds | None
    engine: EngineNeeds | None
    teacher: EngineNeeds | None

    @classmethod
    def of(
        cls, config: Config, models: Mapping[Role, Source], shares: Sides[float | None], lengths: Sides[int]
    ) -> Self:
        devices = ["cuda" if share else "cpu" for share in shares]
        learner = engine = teacher = None
        try:
            size = size_of(models["student"], "cuda" if shares.learner or shares.engine else "cpu")
            if shares.learner is not None:
                learner = LearnerNeeds.of(config, size, shares.learner, lengths.learner)
            if shares.engine is not None:
                engine = EngineNeeds.of_sampler(config, size, devices[1], lengths.engine)
            if shares.teacher is not None and config.teacher:
                teacher = EngineNeeds.of_teacher(config.teacher.rollout, models["teacher"], devices[2], lengths.teacher)
        except InputError:
            raise
        except Exception as error:  # an architecture may name its sizes otherwise, or run any code when it is built
            raise UnknownSizeError(f"a model's size does not follow from its config ({error!r})") from error
        return cls(config, shares, lengths, size, learner, engine, teacher)

    def gpus(self) -> list[Tenants]:
        """Each way in which Ray may fill a GPU. The plan must hold for all, as Ray chooses among them."""
        parts = [min(1, share or 0) for share in self.shares]
        counts = 1, self.config.rollout.actors, self.config.teacher.actors if self.config.teacher else 0
        ranges = [range(1 + min(n, int(1.001 / part)) if part else 1) for n, part in zip(counts, parts, strict=True)]
        ways = {way for way in product(*ranges) if 0 < sum(n * p for n, p in zip(way, parts, strict=True)) < 1.001}
        full = (w for w in ways if not any((*w[:i], w[i] + 1, *w[i + 1 :]) in ways for i in range(len(w))))
        return [Tenants(*way) for way in sorted(full, reverse=True)]

    def need(self, tenants: Tenants, cache: float | None = None) -> float:
        """At the GPU's fullest, with this cache for each engine, or else with the least that will do."""
        caches = tenants.engines * (cache or self.engine.least_cache) if self.engine else 0
        return max(self._while_sampling(tenants) + caches, self._beside_learner(tenants) + self._computing(tenants))

    def cache(self, sizes: Sides[float]) -> float | None:
        """Each engine's. None leaves it to the engine."""
        engine, gpus = self.engine, [tenants for tenants in self.gpus() if tenants.engines]
        if not engine or not gpus or engine.given_cache:
            return self.config.rollout.cache_gb and self.config.rollout.cache_gb * GB
        if _sizes_itself(engine, self.shares.engine, ENGINE_PART * sizes.engine):
            return None
        room = min((USABLE * t.gpu(sizes) - self._while_sampling(t)) / t.engines for t in gpus)
        return min(room, SLACK * engine.full_cache) if room >= engine.least_cache else None

    def with_engine_for(self, sizes: Sides[float]) -> Self:
        """vLLM widens a base in nf4. Where that leaves no room, `auto` takes the torch engine, which keeps 4 bits."""
        rollout = self.config.rollout
        may_choose = self.size.in_nf4 and rollout.engine == "auto" and rollout.tensor_parallel == 1 and not rollout.vllm
        if not (may_choose and any(t.engines and self.need(t) > USABLE * t.gpu(sizes) for t in self.gpus())):
            return self
        config = self.config.changed(rollout={"engine": "torch"})
        return replace(
            self, config=config, engine=EngineNeeds.of_sampler(config, self.size, "cuda", self.lengths.engine)
        )

    def fit(self, sizes: Sides[float]) -> tuple[RolloutConfig, RolloutConfig | None]:
        """The settings of the two kinds of engine. It raises if a GPU is too small."""
        for tenants in self.gpus():
            if self.need(tenants) > USABLE * tenants.gpu(sizes) and not self.why_tried_regardless(tenants):
                raise InputError(self._refusal(tenants, tenants.gpu(sizes)))
        rollout, teaching = self.config.rollout, self.config.teacher.rollout if self.config.teacher else None
        if self.engine and self.shares.engine and (cache := self.cache(sizes)):
            rollout = self.engine.with_cache(cache, sizes.engine)
        if (
            self.teacher
            and self.shares.teacher
            and not _sizes_itself(self.teacher, self.shares.teacher, TEACHER_PART * sizes.teacher)
        ):
            teaching = self.teacher.with_cache(self.teacher_cache, sizes.teacher)
        return rollout, teaching

    def why_tried_regardless(self, tenants: Tenants) -> str | None:
        if tenants.engines and sum(tenants) > 1 and self.config.rollout.cache_gb:
            return "rollout.cache_gb is set"
        engines = (self.engine, tenants.engines), (self.teacher, tenants.teachers)
        if any(engine and count and engine.is_upper_bound for engine, count in engines):
            return "the estimate does not know what quantisation or vLLM's arguments save"
        return None

    @property
    def teacher_cache(self) -> float:
        return (self.teacher.given_cache or self.teacher.full_cache) if self.teacher else 0

    def _beside_learner(self, tenants: Tenants) -> float:
        """All but the learner and the samplers' caches."""
        engines = tenants.engines * self.engine.fixed if self.engine else 0
        return engines + (tenants.teachers * (self.teacher.fixed + self.teacher_cache) if self.teacher else 0)

    def _computing(self, tenants: Tenants) -> float:
        return self.learner.computing if self.learner and tenants.learners else 0

    def _while_sampling(self, tenants: Tenants) -> float:
        """All but the samplers' caches, while they exist. If the two sides take turns, the learner is idle then."""
        if self.learner and tenants.learners and self.config.takes_turns:
            return self._beside_learner(tenants) + self.learner.waiting
        return self._beside_learner(tenants) + self._computing(tenants)

    def _refusal(self, tenants: Tenants, gpu: float) -> str:
        need = self.need(tenants)
        advice = list(self._advice(tenants, need - USABLE * gpu))
        if sum(tenants) > 1 and self._computing(tenants) <= USABLE * gpu:
            advice.append("give each a GPU")
        advice = advice or [*self._advice(tenants, 1), "use a larger GPU"]  # nothing is enough by itself
        if tenants.engines and sum(tenants) > 1:
            regardless = "set rollout.cache_gb"
        else:
            regardless = f"set resources.gpu_memory_gb to {int(need / USABLE / GB) + 1}"
        return (
            f"{tenants} needs about {need / GB:.1f} GB, and the plan allows {USABLE * gpu / GB:.1f} GB, which is "
            f"{USABLE:.0%} of a GPU of {gpu / GB:.1f} GB. To make room, "
            f"{', or '.join(dict.fromkeys(advice))}. To try regardless, {regardless}"
        )

    def _advice(self, tenants: Tenants, excess: float) -> Iterator[str]:
        """What could free so many bytes."""
        train, is_shared = self.config.train, sum(tenants) > 1
        if self.learner and tenants.learners:
            if not train.offload_optimizer and self.learner.tensors.moments >= excess:
                yield "set train.offload_optimizer: true"
            if self.learner.avoidable >= excess:
                if not train.gradient_checkpointing:
                    yield "set train.gradient_checkpointing: true"
                if train.micro_batch_tokens == self.learner.tokens:
                    yield "lower train.micro_batch_tokens"
                if self.lengths.learner == self.learner.tokens:
                    yield "shorten the longest sequence"
            if self.size.trains_all:
                yield "use LoRA"
            if not is_shared:
                yield "raise train.ranks"
        for section, engine, count in (
            ("rollout", self.engine, tenants.engines),
            ("teacher", self.teacher, tenants.teachers),
        ):
            if engine and count * engine.least_cache >= excess:
                yield f"lower {section}.cache_gb" if engine.given_cache else "shorten the longest sequence"
            if section == "rollout" and count and self.size.in_nf4 and self.config.rollout.engine != "torch":
                yield "set rollout.engine: torch"
            if count and not is_shared:
                yield f"raise {section}.tensor_parallel"


def _sizes_itself(engine: EngineNeeds, share: float | None, part: float) -> bool:
    """On a GPU of its own, vLLM measures what is left of its part, which is better than an estimate."""
    has_room = engine.is_upper_bound or engine.fixed + engine.least_cache <= part
    return (share or 0) >= 1 and engine.settings.engine != "torch" and has_room
