"""`verbatim train`, `sft` and `distill`: starts or resumes a run, and hands it to the loop."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

from verbatim import identity
from verbatim.best import Best
from verbatim.callbacks import Callbacks
from verbatim.inputs import Inputs
from verbatim.monitoring import trackers
from verbatim.monitoring.console_log import copied_to
from verbatim.monitoring.display import Display
from verbatim.monitoring.prometheus import Exporter
from verbatim.monitoring.signal_guard import SignalGuard
from verbatim.runtime import cluster

if TYPE_CHECKING:  # these need Ray, which a finished run does not wait for
    from verbatim.plan import RunPlan
    from verbatim.runtime.startup import Loaded
    from verbatim.runtime.supervisor import Supervisor


def launch(inputs: Inputs) -> None:
    config, store = inputs.config, inputs.store
    trackers.require_installed(config.metrics)
    callbacks, best = Callbacks(inputs.callbacks, store.path), Best(config)
    best.require_possible(inputs)
    with ExitStack() as stack:
        step = stack.enter_context(identity.claimed(inputs))
        ending = f"has finished {step} steps. Raise train.steps to go on" if step >= config.train.steps else None
        if reason := not ending and best.why_stop(step):
            ending = f"stopped early after step {step}, as {reason}"
        if not (is_over := ending and not store.lacks_evaluation(config.evaluates_after)):
            stack.enter_context(copied_to(store.console_log))
        display = stack.enter_context(closing(Display(config.train.steps, step)))
        for line in identity.describe_fork(config):
            display.say(line)
        if is_over:
            if inputs.kind != "sft":
                SignalGuard(inputs, display).at_end()
            display.say(f"{store.path} {ending}.")
            best.announce(display)
            return
        exporter = stack.enter_context(Exporter(config))
        stored = {role: store.tokenizer(role) for role in inputs.models if step}

        display.doing("starting Ray")
        is_our_own = stack.enter_context(cluster.connected())
        from verbatim.runtime.startup import supervised

        supervisor = stack.enter_context(supervised(inputs, not is_our_own, display, stored, exporter.restarts))
        supervisor.restarting(partial(_attempt, inputs, supervisor, display, exporter, callbacks))
        display.say(f"weights: {store.checkpoint(store.saved_step)}")
        best.announce(display)


def _attempt(
    inputs: Inputs, supervisor: "Supervisor", display: Display, exporter: Exporter, callbacks: Callbacks
) -> None:
    """Trains from the last checkpoint to the end."""
    from verbatim import loop
    from verbatim.monitoring.reporters import SamplingReporter, SftReporter
    from verbatim.plan import resolve
    from verbatim.progress import Progress, Reporter
    from verbatim.runtime.demonstrations import Demonstrations
    from verbatim.runtime.startup import load_models, require_shared_folder

    config, step, plan = inputs.config, inputs.store.saved_step, resolve(inputs, supervisor)
    require_shared_folder(supervisor, plan.store.lease)
    learner, rollouts, _ = loaded = load_models(plan, supervisor, step)
    plan.store.begin(config.model_dump(mode="json"), plan.tokenizers)
    if changed := plan.store.keep_code(plan.code):
        display.warn(
            f"your code has changed since step {step} ({', '.join(map(str, changed))}), so later figures may not "
            f"compare with earlier ones. {plan.store.code(1).parent} has each version"
        )
    if not step:
        learner.save_start()
    if plan.kind != "sft":
        rollouts.choose_streaming(loaded.engines["rollout actor 0"])
    _introduce(plan, supervisor, loaded, exporter.url)

    source: loop.GroupSource = rollouts
    reporter: Reporter
    if plan.kind == "sft":
        source = demonstrations = Demonstrations(supervisor, rollouts.prompts)
        reporter = SftReporter(plan, demonstrations, display)
    else:
        rollouts.begin(step)
        reporter = SamplingReporter(plan, rollouts, display)
    with trackers.opened(config, step, display) as sinks:
        progress = Progress(config, learner, reporter, display, [exporter.publish, *sinks], callbacks)
        loop.run(source, learner, progress, config.train.max_staleness)


def _introduce(plan: "RunPlan", supervisor: "Supervisor", loaded: "Loaded", url: str | None) -> None:
    config, slots, say, source = plan.config, supervisor.slots, supervisor.console.say, plan.models["student"]
    step, tags, device = loaded.learner.version, " ".join(plan.tokenizer.tags), slots.learners[0].hardware.device
    say(f"run       {plan.store.path}" + (f", resumed after step {step}" if step else ""))
    say(f"model     {config.model.name}" + (f", an adapter on {source.base.name}" if source.is_adapter else ""))
    say(f"tokenizer {plan.tokenizer.fingerprint[:16]}" + (f", with {tags}" if tags else ""))
    if config.data and len(files := config.data.train.files) > 1:
        say(f"data      {len(files)} files: {shorten(', '.join(Path(file).name for file in files), 200)}")
    place = f"{config.train.ranks} ranks on {device}" if config.train.ranks > 1 else device
    streaming = ", streaming" if loaded.rollouts.streams else ""
    say(f"learner   {place}, {config.model.compute_dtype(device)}, {len(plan.train)} rows{streaming}")
    if slots.rollouts:
        engine = loaded.engines["rollout actor 0"]
        say(f"rollouts  {len(slots.rollouts)} x {engine} on {slots.rollouts[0].hardware.device}")
        say(f"updates   {'by NCCL' if loaded.rollouts.transfer.by_nccl else 'through the object store'}")
    if config.teacher:
        place = f"{len(slots.teachers)} x {loaded.engines['teacher 0']} on {slots.teachers[0].hardware.device}"
        say(f"teacher   {config.teacher.name}, tokenizer {plan.tokenizers['teacher'].fingerprint[:16]}, {place}")
    if url:
        say(f"metrics   {url}")
