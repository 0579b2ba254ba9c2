"""Starts or resumes a training run."""

from contextlib import ExitStack, closing
from pathlib import Path

from common.config import Command, Config
from common.source import Source
from verbatim import cluster, startup
from verbatim.display import Display
from verbatim.exporter import Exporter
from verbatim.run_folder import RunFolder
from verbatim.signal_guard import SignalGuard


def launch(config: Config, config_folder: Path, command: Command) -> RunFolder:
    config = startup.with_absolute_folder(config)
    source = Source.of(config.model)
    config = config.model_copy(update={"model": source.continued()})
    inputs = startup.read_inputs(config, config_folder, command, startup.known_tags([config.model]))

    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(config, command)))
        display = stack.enter_context(closing(Display(config.train.steps, folder.step)))
        if folder.step >= config.train.steps and not folder.lacks_evaluation:
            if command == "train":
                SignalGuard(config, folder, inputs.rewards, display).at_end()
            display.say(f"{folder.path} has finished {folder.step} steps. Raise train.steps to go on.")
            return folder
        exporter = stack.enter_context(closing(Exporter(config.metrics)))

        display.doing("starting Ray")
        is_our_own = stack.enter_context(cluster.connected())
        team = stack.enter_context(startup.placed(config, command, not is_our_own, display))
        prepared = startup.prepare(team, config, inputs, folder.stored_tokenizer(), display)
        tokenizer = prepared.tokenizer

        display.doing("loading the model")
        folder.store_tokenizer(tokenizer)
        warnings, engine = team.load_models(prepared.max_length, folder.step)
        folder.begin()
        if not folder.step:
            team.begin()

        device = team.slots.learners[0].hardware.device
        display.say(f"run       {folder.path}" + (f", resumed after step {folder.step}" if folder.step else ""))
        display.say(
            f"model     {config.model.name}" + (f", an adapter on {source.base.name}" if source.adapter else "")
        )
        display.say(
            f"tokenizer {tokenizer.fingerprint[:16]}" + ", with " * bool(tokenizer.tags) + " ".join(tokenizer.tags)
        )
        ranks = f"{config.train.ranks} ranks on " * (config.train.ranks > 1)
        display.say(f"learner   {ranks}{device}, {config.model.compute_dtype(device)}, {len(prepared.train)} rows")
        if engine:
            display.say(f"rollouts  {config.rollout.actors} x {engine} on {team.slots.rollouts[0].hardware.device}")
        if exporter.url:
            display.say(f"metrics   {exporter.url}")
        for warning in warnings:
            display.warn(warning)

        from verbatim.grpo_stage import Grpo  # these need Ray, which a finished run does not wait for
        from verbatim.loop import Stage, run
        from verbatim.sft_stage import Sft

        stage: Stage
        if command == "sft":
            stage = Sft(config, prepared, team, folder, display)
        else:
            stage = Grpo(config, prepared, team, folder, display, SignalGuard(config, folder, inputs.rewards, display))
        run(stage, config, team, folder, exporter)
        display.say(f"weights: {folder.last_checkpoint}")
        return folder
