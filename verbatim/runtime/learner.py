"""The learner's ranks, as the loop sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from common.messages import StepResult
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.supervisor import Supervisor


@dataclass
class Learner:
    supervisor: Supervisor
    loan: CacheLoan
    version: int  # the steps that it has trained

    def accumulate(self, slots: Sequence[int]) -> None:
        """Runs the forward and backward pass of these groups of the coming step."""
        self.supervisor.call(f"step {self.version + 1}", self.supervisor.ranks, "accumulate", slots)

    def train(self, step: int) -> StepResult:
        """On the step's groups, which it has by now. After a result with a suspicion, `settle` must follow."""
        return self._step(step, "train_step")

    def settle(self, held: StepResult, apply: bool) -> StepResult:
        if not apply:
            held = replace(held, skipped="its logprob gap was suspect, and an engine was lost before it was probed")
        return self._step(self.version + 1, "settle_step", held)

    def save_start(self) -> None:
        self.loan.to_learner()
        self.supervisor.call("storing the starting weights", self.supervisor.ranks, "save_start")

    def save(self, after: int) -> None:
        """Unless it has finished no step since that one."""
        self.supervisor.call("saving a checkpoint", self.supervisor.ranks, "save", after)

    def can_save(self) -> bool:
        """For a run that is ending, which listens for no more groups from here on."""
        self.supervisor.dispatcher.abandon()
        return self.supervisor.ranks_are_in_step

    def _step(self, step: int, method: str, *arguments: object) -> StepResult:
        self.loan.to_learner()
        result, *_ = self.supervisor.call(f"step {step}", self.supervisor.ranks, method, *arguments)
        self.version = step - 1 if result.suspicion else step
        return result
