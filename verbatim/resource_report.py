"""What `verbatim check` says of a run's placement and memory."""

from itertools import chain

import ray

from common.config import Command, Config
from common.errors import InputError
from common.hardware import GB
from verbatim.memory_plan import Plan, taken_by_teachers
from verbatim.placement import SIDES, amounts, bundles
from verbatim.printer import Printer


def fits_here(config: Config, command: Command) -> bool:
    """By the cluster's totals. Each actor must also fit on one node."""
    total = ray.cluster_resources()
    wanted = list(chain(*bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))))
    return all(sum(b.get(name, 0) for b in wanted) <= total.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def describe_resources(
    printer: Printer, config: Config, command: Command, max_length: int, gpu: float | None, teacher_length: int = 0
) -> None:
    """Given a GPU's size on a machine that has none, it plans for such GPUs. It raises if they are too small."""
    total = ray.cluster_resources()
    learners, rollouts, teachers = sides = bundles(config, command, total.get("CPU", 0), total.get("GPU", bool(gpu)))
    placed = (f"{len(side)} {name}, {amounts(side[0])} each" for name, side in zip(SIDES, sides, strict=True) if side)
    printer.say(f"placement  {'; '.join(placed)}")
    printer.say(
        f"  here      there are {amounts(total)}" + ", so it needs a larger cluster" * (not fits_here(config, command))
    )

    learner_share, engine_share = (side[0].get("GPU", 0) if side else 0 for side in (learners, rollouts))
    plan = Plan.of(config, "cuda" if learner_share or engine_share else "cpu", max_length)
    size, learner = plan.size, plan.learner
    printer.say(
        f"memory     estimated for {size.weights / 1e6:,.1f}M weights, of which {size.trained / 1e6:,.1f}M train"
    )
    printer.say(
        f"  learner   {_gb(plan.learner_total)} a rank: {_gb(learner.state)} weights and optimiser, "
        f"{_gb(learner.activations)} for {max(config.train.micro_batch_tokens, max_length):,} tokens at once, "
        f"{_gb(plan.learner_total - learner.peak)} overhead"
    )
    needs = {"the learner": plan.learner_total} if learner_share else {}
    taken = 0.0
    if teachers:
        share = teachers[0].get("GPU", 0)
        teacher = Plan.of_teacher(config, "cuda" if share else "cpu", teacher_length)
        printer.say(f"  teacher   {_gb(teacher.engine_total)} a device, for up to {teacher_length:,} of its tokens")
        taken = taken_by_teachers(config, teacher, share)
        if gpu and share and teacher.engine_total > gpu:
            raise InputError(f"the teacher does not fit a GPU of {_gb(gpu)}; raise teacher.tensor_parallel")
    if rollouts:
        sequence, engine = plan.token * max_length, plan.engine + plan.overhead
        printer.say(
            f"  engine    {_gb(engine)} a device, and a cache of {_gb(sequence)} for each {max_length:,} tokens"
        )
        cache = (config.rollout.cache_gb or 0) * GB
        if gpu and 0 < engine_share < 1:
            cache = (plan.shared(config.rollout, learner_share, engine_share, gpu, taken).cache_gb or 0) * GB
            enough = ", which is all that a step needs" * (cache >= plan.full_cache)
            printer.say(f"  cache     {_gb(cache)}, or {cache // plan.token:,.0f} tokens{enough}")
        if engine_share:
            needs["an engine"] = engine + (cache or sequence)
        if 0 < engine_share < 1 and learner_share + engine_share <= 1:
            needs = {" with ".join([*needs, *["the teacher"] * bool(taken)]): sum(needs.values()) + taken}
    if needs and not gpu:
        printer.say("  GPU       of unknown size; to plan for one, set resources.gpu_memory_gb")
    for who, need in needs.items():
        if gpu and need > gpu * 1.001:
            raise InputError(f"{who} needs about {_gb(need)}, and a GPU has {_gb(gpu)}. {plan.advice(who, gpu)}")
        if gpu:
            printer.say(f"  fits      {who} takes {_gb(need)} of {_gb(gpu)}")


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
