"""What `verbatim check` says of a run's placement and memory."""

from itertools import chain

import ray

from common.config import Config, RunKind
from common.hardware import GB
from verbatim.monitoring.console import Console
from verbatim.plan import RunPlan
from verbatim.runtime.memory_plan import USABLE, MemoryPlan, UnknownSizeError
from verbatim.runtime.placement import SIDES, Bundle, Sides, amounts, bundles


def sides_of(config: Config, kind: RunKind, assumed_gpus: int = 0) -> tuple[list[Bundle], ...]:
    total = ray.cluster_resources()
    return bundles(config, kind, total.get("CPU", 0), total.get("GPU", assumed_gpus))


def fits_here(sides: tuple[list[Bundle], ...]) -> bool:
    """By the cluster's totals. Each actor must also fit on one node."""
    total = ray.cluster_resources()
    return all(sum(b.get(name, 0) for b in chain(*sides)) <= total.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def describe_resources(console: Console, run: RunPlan) -> None:
    """Given a GPU's size on a machine that has none, it plans for such GPUs. It raises if they are too small."""
    sides = sides_of(run.config, run.kind, 1 if run.gpu_bytes else 0)
    placed = (f"{len(side)} {name}, {amounts(side[0])} each" for name, side in zip(SIDES, sides, strict=True) if side)
    console.say(f"placement  {'; '.join(placed)}")
    needed = sides[0], sides[1][: run.config.rollout.first_actors], sides[2]
    verdict = "" if fits_here(needed) else ", so it needs a larger cluster"
    console.say(f"  here      there are {amounts(ray.cluster_resources())}{verdict}")

    shares = Sides(*(side[0].get("GPU", 0) if side else None for side in sides))
    try:
        plan = MemoryPlan.of(run.config, run.models, shares, run.longest)
    except UnknownSizeError as error:
        console.warn(f"memory is not planned, as {error}")
        return
    plan = plan.with_engine_for(run.gpu_bytes) if run.gpu_bytes else plan
    _describe_needs(console, plan)
    if run.gpu_bytes:
        _describe_fit(console, plan, run.gpu_bytes)
    elif plan.gpus():
        console.say("  GPU       of unknown size; to plan for one, set resources.gpu_memory_gb")


def _describe_needs(console: Console, plan: MemoryPlan) -> None:
    size = plan.size
    console.say(
        f"memory     estimated for {size.weights / 1e6:,.1f}M weights, of which {size.trained / 1e6:,.1f}M train"
    )
    if learner := plan.learner:
        tensors, is_offloaded = learner.tensors, plan.config.train.offload_optimizer and plan.shares.learner
        console.say(
            f"  learner   {_gb(learner.computing)} a rank: {_gb(tensors.state)} weights and "
            f"{'gradients' if is_offloaded else 'optimiser'}, "
            f"{_gb(tensors.activations)} for {learner.tokens:,} tokens at once, "
            f"{_gb(learner.computing - tensors.peak)} overhead"
        )
        if is_offloaded:
            console.say(f"  offload   {_gb(tensors.moments)} a rank, in its node's memory")
        if size.in_nf4 and 0 < (plan.shares.learner or 0) < 1:
            console.say(f"  offload   {_gb(size.in_nf4 / 2)} of 4-bit weights, in its node's memory")
    if teacher := plan.teacher:
        total = teacher.fixed + plan.teacher_cache
        console.say(f"  teacher   {_gb(total)} a device, for up to {teacher.max_length:,} of its tokens")
    if engine := plan.engine:
        sequence = f"{_gb(engine.token * engine.max_length)} for each {engine.max_length:,} tokens"
        console.say(f"  engine    {_gb(engine.fixed)} a device, and a cache of {sequence}")
        if size.in_nf4 and plan.shares.engine and engine.settings.engine == "torch":
            console.say("            as the torch engine, which samples in 4 bits")


def _describe_fit(console: Console, plan: MemoryPlan, sizes: Sides[float]) -> None:
    plan.fit(sizes)  # the verdict that a run would get
    cache = plan.cache(sizes)
    if plan.engine and cache:
        enough = ", which is all that a step needs" if cache >= plan.engine.full_cache else ""
        console.say(f"  cache     {_gb(cache)}, or {cache // plan.engine.token:,.0f} tokens{enough}")
    for tenants in plan.gpus():
        gpu = tenants.gpu(sizes)
        takes = f"{tenants} takes {_gb(plan.need(tenants, cache))} of {_gb(gpu)}"
        if plan.need(tenants) <= USABLE * gpu:
            console.say(f"  fits      {takes}")
        else:
            console.warn(f"{takes}, which may not fit. It will be tried, as {plan.why_tried_regardless(tenants)}")


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
