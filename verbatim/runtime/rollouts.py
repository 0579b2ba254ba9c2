"""The rollout actors, as the loop sees them: they sample groups, take new weights, and are probed."""

import time
from collections.abc import Callable, Sequence

from actors.rollout.tasks import GroupReport, GroupTask
from common.errors import GapError
from common.messages import Gap
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.calls import Deadline
from verbatim.runtime.probes import Prober
from verbatim.runtime.prompts import Prompts
from verbatim.runtime.supervisor import Supervisor
from verbatim.runtime.weight_transfer import WeightTransfer


class Rollouts:
    def __init__(self, supervisor: Supervisor, prompts: Prompts, loan: CacheLoan, transfer: WeightTransfer) -> None:
        self.supervisor, self.prompts, self._loan, self.transfer = supervisor, prompts, loan, transfer
        self.streams = False
        self._prober, self._probed_after = Prober(supervisor, loan), 0
        self.seconds: dict[str, float] = {}  # of the last step, by phase

    def choose_streaming(self, engine: str) -> None:
        """`auto` leaves alone a run that repeats bit for bit, as sums then depend on when groups arrive."""
        config, dispatcher = self.prompts.config, self.supervisor.dispatcher
        is_exact = dispatcher.repeats_batches and engine == "torch" and not config.has_turns
        suits = self.supervisor.slots.gpu_shares.learner >= 1 and not (is_exact or config.why_unstreamed)
        self.streams = suits if config.train.streaming == "auto" else config.train.streaming
        dispatcher.repeats_batches &= not self.streams  # a group that has trained must not be sampled again

    def begin(self, step: int) -> list[Gap]:
        """Gives the engines the weights of `step`, and probes them. NCCL is tried while it can cost no step."""
        self._admitted = step
        self._losses = self.supervisor.losses  # by the time of the last weight update
        if (
            step
            or self.prompts.config.model.lora
            or self.supervisor.tokenizers["student"].tags
            or self.transfer.by_nccl
        ):
            self.load_weights()
        return self.probe(step)

    def admit(self, through: int) -> None:
        """Starts sampling the groups of every step up to this one."""
        self._started = time.perf_counter()
        self.supervisor.live_tokenizer()
        self._make_ready()
        steps = range(self._admitted + 1, min(through, self.prompts.config.train.steps) + 1)
        self.supervisor.dispatcher.admit(steps, self.prompts.for_group)
        self._admitted += len(steps)

    def collect(self, step: int, meanwhile: Callable[[Sequence[int]], None]) -> list[GroupReport]:
        """Returns once the learner has every group of the step. In streaming, `meanwhile` gets early ones' slots."""
        supervisor, dispatcher = self.supervisor, self.supervisor.dispatcher
        deadline, begun = Deadline(f"step {step}", supervisor.timeout_s), set[int]()
        while not dispatcher.is_whole(step):
            if slots := self.streams and not dispatcher.has_news() and sorted(dispatcher.arrived(step) - begun):
                meanwhile(slots)
                begun.update(slots)
            else:
                supervisor.next_answer(deadline, supervisor.arriving, dispatcher.awaited(step))
            if self._make_ready() or slots:
                deadline = Deadline(f"step {step}", supervisor.timeout_s)
        supervisor.note_progress(supervisor.serving)
        reports = dispatcher.take(step)
        if self.prompts.difficulty:
            self.prompts.difficulty.note(step, reports)
        supervisor.restarts.update(kind for report in reports for kind in report.replaced)
        self.seconds["waiting"] = time.perf_counter() - self._started
        return reports

    def load_weights(self) -> None:
        started, self._losses = time.perf_counter(), self.supervisor.losses
        self.transfer.to_all()
        self.seconds["weight_update"] = time.perf_counter() - started

    def probe(self, step: int) -> list[Gap]:
        """Each engine's logprob gap, of those that serve. Any others are probed when they join."""
        self._probed_after, is_on_trial = step, self.transfer.end_trial()
        try:
            return list(self._prober.briefly(list(self.supervisor.serving), self.prompts.for_probe(step)).values())
        except GapError as error:
            if not is_on_trial:
                raise
            # If NCCL was not to blame, their successors fail it too.
            self.transfer.fall_back(f"the engines failed their probe after the first transfer by NCCL: {error}")
            return []

    def vouch(self, step: int, suspicion: str) -> bool:
        """Probes each engine conclusively. Returns whether all that sampled with the learner's weights were there."""
        warning = f"{suspicion}. That is too few to tell, so the engines are probed before it is applied"
        self.supervisor.console.warn(warning)
        self._prober.conclusively(list(self.supervisor.serving), self.prompts.for_probe(step - 1))
        return self.supervisor.losses == self._losses

    def evaluate(self, tasks: Sequence[GroupTask]) -> list[GroupReport]:
        # In slices, so that the deadline is a slice's and not that of a file of any size.
        batches = 1 if any(task.example.images for task in tasks) else 4  # a whole slice's pixels are in memory
        size = max(1, batches * self.prompts.config.rollout.max_sequences // len(tasks[0].seeds))
        serving, reports = self.supervisor.serving, dict[int, GroupReport]()
        while left := [index for index in range(len(tasks)) if index not in reports]:
            self._make_ready()
            shares = {name: left[: size * len(serving)][index :: len(serving)] for index, name in enumerate(serving)}
            calls = {name: serving[name].evaluate.remote([tasks[i] for i in own]) for name, own in shares.items()}
            for name, found in self.supervisor.wait("evaluation", calls).items():
                reports.update(zip(shares[name], found, strict=True))
                if shares[name]:
                    self.supervisor.note_progress([name])
        return [reports[index] for index in range(len(tasks))]

    def _make_ready(self) -> bool:
        """Returns once an actor can sample, with whether it had to wait. The learner must be between two steps."""
        self._loan.to_engines()  # a replacement too needs the room for its cache
        return self.supervisor.replace_lost(self._bring_up)

    def _bring_up(self, names: list[str]) -> None:
        """A replacement serves only once it has the learner's weights and has passed a probe."""
        if self.supervisor.ranks:
            self.transfer.through_object_store(names)
            self._prober.briefly(names, self.prompts.for_probe(self._probed_after))
            self._loan.to_engines()
