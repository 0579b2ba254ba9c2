"""The training loop, for GRPO, distillation and SFT alike. No token passes through it, only small statistics."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from actors.rollout.tasks import GroupReport
from verbatim.progress import Progress
from verbatim.runtime import stopping

if TYPE_CHECKING:
    from verbatim.runtime.learner import Learner


class GroupSource(Protocol):
    """`Rollouts` samples groups (runtime/rollouts.py). In SFT, `Demonstrations` reads them from the data."""

    def admit(self, through: int) -> None: ...
    def collect(self, step: int, meanwhile: Callable[[Sequence[int]], None]) -> Sequence[GroupReport]: ...
    def vouch(self, step: int, suspicion: str) -> bool: ...
    def load_weights(self) -> None: ...


def run(rollouts: GroupSource, learner: "Learner", progress: Progress, max_staleness: int) -> None:
    """A lost actor is the business of runtime/supervisor.py, which every wait below goes through."""
    with progress.saving_on_failure():
        for step in progress.remaining_steps():
            # Rollout actors sample a group of answers for each prompt, score them, and push them to the learner.
            # They may work ahead on later steps, with weights that will be that many steps old by then.
            rollouts.admit(through=step + max_staleness)
            # A learner with a device of its own takes the gradient of each group while it waits for the others.
            reports = rollouts.collect(step, meanwhile=learner.accumulate)

            with stopping.deferred():  # a signal to stop waits until the step is trained
                # Rewards become advantages, then a loss, a gradient and one optimiser step: learner/trainer.py.
                result = learner.train(step)
                if result.suspicion:  # the sampler's and the learner's logprobs may differ, so the gradient is held
                    result = learner.settle(result, apply=rollouts.vouch(step, result.suspicion))
                progress.keep(step, reports, result)  # from here on, any ending logs and saves this step
                rollouts.load_weights()

            # Logs the step and calls the callbacks. When those are due, it also probes, evaluates and saves.
            progress.record()
