"""What `verbatim check` says of a run's placement and memory."""

from itertools import chain

import ray

from common.config import Config, RunKind
from common.hardware import GB
from verbatim.monitoring.console import Console
from verbatim.runtime.memory_plan import USABLE, Plan, Shares, UnknownSizeError
from verbatim.runtime.placement import SIDES, amounts, bundles
from verbatim.sizes import GpuSizes, Lengths


def fits_here(config: Config, command: RunKind) -> bool:
    """By the cluster's totals. Each actor must also fit on one node."""
    total = ray.cluster_resources()
    wanted = list(chain(*bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))))
    return all(sum(b.get(name, 0) for b in wanted) <= total.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def describe_resources(
    console: Console, config: Config, command: RunKind, lengths: Lengths, sizes: GpuSizes | None
) -> None:
    """Given a GPU's size on a machine that has none, it plans for such GPUs. It raises if they are too small."""
    total = ray.cluster_resources()
    sides = bundles(config, command, total.get("CPU", 0), total.get("GPU", bool(sizes)))
    placed = (f"{len(side)} {name}, {amounts(side[0])} each" for name, side in zip(SIDES, sides, strict=True) if side)
    console.say(f"placement  {'; '.join(placed)}")
    verdict = "" if fits_here(config, command) else ", so it needs a larger cluster"
    console.say(f"  here      there are {amounts(total)}{verdict}")

    shares = Shares(*(side[0].get("GPU", 0) if side else None for side in sides))
    try:
        plan = Plan.of(config, shares, lengths)
    except UnknownSizeError as error:
        console.warn(f"memory is not planned, as {error}")
        return
    _describe_needs(console, plan)
    if sizes:
        _describe_fit(console, plan, sizes)
    elif plan.gpus():
        console.say("  GPU       of unknown size; to plan for one, set resources.gpu_memory_gb")


def _describe_needs(console: Console, plan: Plan) -> None:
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
    if teacher := plan.teacher:
        total = teacher.fixed + plan.teacher_cache
        console.say(f"  teacher   {_gb(total)} a device, for up to {teacher.max_length:,} of its tokens")
    if engine := plan.engine:
        sequence = f"{_gb(engine.token * engine.max_length)} for each {engine.max_length:,} tokens"
        console.say(f"  engine    {_gb(engine.fixed)} a device, and a cache of {sequence}")


def _describe_fit(console: Console, plan: Plan, sizes: GpuSizes) -> None:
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
