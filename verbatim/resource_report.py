"""What `verbatim check` says of a run's placement and memory."""

import ray

from common.config import Command, Config
from common.hardware import GB
from verbatim.memory_plan import Plan
from verbatim.placement import amounts, bundles
from verbatim.printer import Printer


def fits_here(config: Config, command: Command) -> bool:
    """By the cluster's totals. Each actor must also fit on one node."""
    total = ray.cluster_resources()
    learners, rollouts = bundles(config, command, total.get("CPU", 0), total.get("GPU", 0))
    return all(sum(b.get(name, 0) for b in learners + rollouts) <= total.get(name, 0) + 1e-6 for name in ("CPU", "GPU"))


def describe_resources(printer: Printer, config: Config, command: Command, max_length: int, gpu: float | None) -> None:
    """Given a GPU's size on a machine that has none, it plans for one such GPU."""
    total = ray.cluster_resources()
    learners, rollouts = bundles(config, command, total.get("CPU", 0), total.get("GPU", 1 if gpu else 0))
    actors = f"; {len(rollouts)} rollout actor(s), {amounts(rollouts[0])} each" if rollouts else ""
    printer.say(
        f"placement  {len(learners)} learner rank(s), {amounts(learners[0])} each{actors}. "
        f"Here there are {amounts(total)}"
    )
    if not fits_here(config, command):
        printer.warn("the run does not fit here, and needs a larger cluster")

    learner_share, engine_share = (side[0].get("GPU", 0) if side else 0 for side in (learners, rollouts))
    plan = Plan.of(config, "cuda" if learner_share or engine_share else "cpu", max_length)
    printer.say(
        f"memory     estimated for {plan.size.weights / 1e6:,.0f}M weights, {plan.size.trained / 1e6:,.1f}M trained, "
        f"and sequences of {max_length:,} tokens"
    )
    printer.say(
        f"  learner   {_gb(plan.learner_total)} for each rank: {_gb(plan.learner.state)} of weights and optimiser, and "
        f"{_gb(plan.learner.activations)} of activations"
    )
    if gpu and learner_share and plan.learner_total > gpu:
        printer.warn(f"that is more than a GPU's {_gb(gpu)}. Lower train.micro_batch_tokens, or raise train.ranks")
    if not rollouts:
        return
    printer.say(
        f"  engine    {_gb(plan.engine + plan.overhead)} on each device, and {_gb(plan.token * max_length)} of "
        "cache for each sequence of that length"
    )
    if not gpu:
        if engine_share:
            printer.say("  GPU       of unknown size; to plan for one, set resources.gpu_memory_gb")
    elif 0 < engine_share < 1:
        cache = (plan.shared(config.rollout, learner_share, engine_share, gpu).cache_gb or 0) * GB
        together = plan.learner_total * (learner_share < 1) + plan.engine + plan.overhead + cache
        printer.say(
            f"  shared    a cache of {_gb(cache)} ({cache // plan.token:,.0f} tokens) for each engine; "
            f"with the learner, one takes {_gb(together)} of {_gb(gpu)}"
        )
        if together > gpu * 1.001:
            printer.warn("that does not fit. Lower rollout.cache_gb, or leave it out to have it planned")
    elif engine_share and plan.engine + plan.overhead + plan.token * max_length > gpu:
        printer.warn(f"that is more than a GPU's {_gb(gpu)}. Raise rollout.tensor_parallel")


def _gb(size: float) -> str:
    return f"{size / GB:.1f} GB"
