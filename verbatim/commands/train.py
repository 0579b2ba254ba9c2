"""Starts or resumes a training run, and takes it back to its last checkpoint when the learner is lost."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from common.config import Config, RunKind
from common.errors import DamagedError, LostError, TransferError
from common.model.source import Source
from verbatim import plan as startup
from verbatim.monitoring import trackers
from verbatim.monitoring.display import Display
from verbatim.monitoring.prometheus import Exporter
from verbatim.monitoring.signal_guard import SignalGuard
from verbatim.restarts import Restarts
from verbatim.run_folder import RunFolder
from verbatim.runtime import cluster, stopping

if TYPE_CHECKING:
    from verbatim.runtime.startup import Team

WHOLE_RUN = "the run"


def launch(config: Config, config_folder: Path, command: RunKind) -> RunFolder:
    config = startup.as_a_stage(config)
    source = Source.of(config.model)
    inputs = startup.read_inputs(config, config_folder, command, startup.known_tags([config.model]))
    trackers.require_installed(config.metrics)

    with ExitStack() as stack:
        folder = stack.enter_context(closing(RunFolder(config, command)))
        display = stack.enter_context(closing(Display(config.train.steps, folder.step)))
        if folder.step >= config.train.steps and not folder.lacks_evaluation:
            if command != "sft":
                SignalGuard(config, folder, inputs.rewards, display).at_end()
            display.say(f"{folder.path} has finished {folder.step} steps. Raise train.steps to go on.")
            return folder
        restarts = Restarts(config.run.max_restarts, display)
        exporter = stack.enter_context(Exporter(config, restarts.counts))

        display.doing("starting Ray")
        is_our_own = stack.enter_context(cluster.connected())
        from verbatim.runtime.placement import reserved  # these need Ray, which a finished run does not wait for
        from verbatim.runtime.startup import Team

        stack.enter_context(stopping.on_signals())  # after Ray has put its own handlers in
        display.doing("reserving resources")
        slots = stack.enter_context(reserved(config, command, not is_our_own))
        while True:
            began_after, team = folder.step, Team(config, slots, restarts)
            try:
                with closing(team):
                    _Attempt(config, command, source, inputs, folder, display, exporter).run(team)
                display.say(f"weights: {folder.last_checkpoint}")
                return folder
            except LostError as error:
                if folder.rewind() > began_after:
                    restarts.forgive([WHOLE_RUN])
                plan = f"All actors start again, after step {folder.step}"
                if isinstance(error, TransferError):  # which happens at most once
                    restarts.announce(str(error), plan)
                else:
                    restarts.allow("run", WHOLE_RUN, error, plan)
                if team.fleet.has_left_nccl:
                    config = config.changed(rollout={"weight_transfer": "object_store"})
                slots.wait_until_placed()
            except DamagedError as error:
                if not (place := folder.set_aside(error.folder)):
                    raise DamagedError(f"{error}. Restore it from a copy", error.folder) from None
                display.warn(f"{error}\nIt was moved to {place}, and the run goes back to step {folder.step}")


@dataclass(frozen=True)
class _Attempt:
    config: Config
    command: RunKind
    source: Source
    inputs: startup.Inputs
    folder: RunFolder
    display: Display
    exporter: Exporter

    def run(self, team: "Team") -> None:
        from verbatim.grpo_stage import Grpo
        from verbatim.loop import Stage, run
        from verbatim.sft_stage import Sft

        config, folder, display = self.config, self.folder, self.display
        prepared = startup.prepare(team, config, self.inputs, folder.stored_tokenizers(), display)
        team.require_shared_folder()
        display.doing("loading the model")
        folder.store_tokenizers(team.frozen)
        warnings, engines = team.load_models(prepared.longest, folder.step)
        folder.begin()
        if not folder.step:
            team.begin()
        self._introduce(team, prepared, engines)
        for warning in warnings:
            display.warn(warning)

        stage: Stage
        if self.command == "sft":
            stage = Sft(config, prepared, team, folder, display)
        else:
            guard = SignalGuard(config, folder, self.inputs.rewards, display)
            stage = Grpo(config, prepared, team, folder, display, guard)
        with trackers.opened(config, folder.step, display) as sinks:
            run(stage, config, team, folder, display, [self.exporter.publish, *sinks])

    def _introduce(self, team: "Team", prepared: startup.Prepared, engines: dict[str, str]) -> None:
        config, folder, say, tokenizer = self.config, self.folder, self.display.say, prepared.tokenizer
        device, ranks = team.slots.learners[0].hardware.device, config.train.ranks
        say(f"run       {folder.path}" + (f", resumed after step {folder.step}" if folder.step else ""))
        say(f"model     {config.model.name}" + f", an adapter on {self.source.base.name}" * bool(self.source.adapter))
        say(f"tokenizer {tokenizer.fingerprint[:16]}" + ", with " * bool(tokenizer.tags) + " ".join(tokenizer.tags))
        place = f"{ranks} ranks on " * (ranks > 1) + device
        say(f"learner   {place}, {config.model.compute_dtype(device)}, {len(prepared.train)} rows")
        if engines:
            say(f"rollouts  {config.rollout.actors} x {engines['rollout']} on {team.slots.rollouts[0].hardware.device}")
            say(f"updates   {'by NCCL' if team.fleet.uses_nccl else 'through the object store'}")
        if teacher := config.teacher:
            place = f"{teacher.actors} x {engines['teacher']} on {team.slots.teachers[0].hardware.device}"
            say(f"teacher   {teacher.name}, tokenizer {team.frozen['teacher'].fingerprint[:16]}, {place}")
        if self.exporter.url:
            say(f"metrics   {self.exporter.url}")
