"""What `verbatim check` says of a run's placement and memory."""

from itertools import chain

import ray

from common.config import Command, Config
from common.hardware import GB
from verbatim.memory_plan import USABLE, Plan, Shares, UnknownSizeError
from verbatim.placement import SIDES, amounts, bundles
from verbatim.printer import Printer
from verbatim.sizes import GpuSizes, Lengths


def fits_here(config: Config, command: Command) -> bool:
    """By the cluster's totals. Each actor must also fit on one node."""
    total = ray.cluster_resources()
    wanted = list(chain(*bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))))
    return all(sum(b.get(name, 0) for b in wanted) <= total.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def describe_resources(
    printer: Printer, config: Config, command: Command, lengths: Lengths, sizes: GpuSizes | None
) -> None:
    """Given a GPU's size on a machine that has none, it plans for such GPUs. It raises if they are too small."""
    total = ray.cluster_resources()
    sides = bundles(config, command, total.get("CPU", 0), total.get("GPU", bool(sizes)))
    placed = (f"{len(side)} {name}, {amounts(side[0])} each" for name, side in zip(SIDES, sides, strict=True) if side)
    printer.say(f"placement  {'; '.join(placed)}")
    verdict = "" if fits_here(config, command) else ", so it needs a larger cluster"
    printer.say(f"  here      there are {amounts(total)}{verdict}")

    shares = Shares(*(side[0].get("GPU", 0) if side else None for side in sides))
    try:
        plan = Plan.of(config, shares, lengths)
    except UnknownSizeError as error:
        printer.warn(f"memory is not planned, as {error}")
        return
    _describe_needs(printer, plan)
    if sizes:
        _describe_fit(printer, plan, sizes)
    elif plan.gpus():
        printer.say("  GPU       of unknown size; to plan for one, set resources.gpu_memory_gb")


def _describe_needs(printer: Printer, plan: Plan) -> None:
    size = plan.size
    printer.say(
        f"memory     estimated for {size.weights / 1e6:,.1f}M weights, of which {size.trained / 1e6:,.1f}M train"
    )
    if learner := plan.learner:
        tensors, is_offloaded = learner.tensors, plan.config.train.offload_optimizer and plan.shares.learner
        printer.say(
            f"  learner   {_gb(learner.computing)} a rank: {_gb(tensors.state)} weights and "
            f"{'gradients' if is_offloaded else 'optimiser'}, "
            f"{_gb(tensors.activations)} for {learner.tokens:,} tokens at once, "
            f"{_gb(learner.computing - tensors.peak)} overhead"
        )
        if is_offloaded:
            printer.say(f"  offload   {_gb(tensors.moments)} a rank, in its node's memory")
    if teacher := plan.teacher:
        total = teacher.fixed + plan.teacher_cache
        printer.say(f"  teacher   {_gb(total)} a device, for up to {teacher.max_length:,} of its tokens")
    if engine := plan.engine:
        sequence = f"{_gb(engine.token * engine.max_length)} for each {engine.max_length:,} tokens"
        printer.say(f"  engine    {_gb(engine.fixed)} a device, and a cache of {sequence}")


def _describe_fit(printer: Printer, plan: Plan, sizes: GpuSizes) -> None:
    plan.fit(sizes)  # the verdict that a run would get
    cache = plan.cache(sizes)
    if plan.engine and cache:
        enough = ", which is all that a step needs" if cache >= plan.engine.full_cache else ""
        printer.say(f"  cache     {_gb(cache)}, or {cache // plan.engine.token:,.0f} tokens{enough}")
    for tenants in plan.gpus():
        gpu = tenants.gpu(sizes)
        takes = f"{tenants} takes {_gb(plan.need(tenants, cache))} of {_gb(gpu)}"
        if plan.need(tenants) <= USABLE * gpu:
            printer.say(f"  fits      {takes}")
        else:
            printer.warn(f"{takes}, which may not fit. It will be tried, as {plan.why_tried_regardless(tenants)}")


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
