"""The learner's ranks, as the loop sees them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import ray

from common.errors import StallError
from common.messages import StepResult
from common.model.manifest import Manifest
from common.store import RunStore
from verbatim.runtime.cache_loan import CacheLoan
from verbatim.runtime.calls import Calls, each, explained
from verbatim.runtime.supervisor import Supervisor

SAVING = "saving a checkpoint"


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

    def snapshot(self, store: RunStore) -> Callable[[], None] | None:
        """Begins a checkpoint, if a step is unsaved. Any thread may call what it returns, which finishes that."""
        manifest, *_ = self.supervisor.call(SAVING, self.supervisor.ranks, "snapshot", store.saved_step)
        return manifest and partial(self._commit, store, manifest, each(self.supervisor.ranks, "written"))

    def can_save(self) -> bool:
        """For a run that is ending, which listens for no more groups from here on."""
        self.supervisor.dispatcher.abandon()
        return self.supervisor.ranks_are_in_step

    def _commit(self, store: RunStore, manifest: Manifest, calls: Calls) -> None:
        timeout_s, hashes = self.supervisor.timeout_s, []
        if ray.wait(list(calls.values()), num_returns=len(calls), timeout=timeout_s)[1]:
            raise StallError(f"{SAVING}: its files were not written within run.timeout_s ({timeout_s:g} s)")
        for name, call in calls.items():
            with explained(f"{SAVING}: {name}"):
                hashes.append(ray.get(call))
        store.commit(store.checkpoint(manifest.step), manifest.with_hashes(hashes))

    def _step(self, step: int, method: str, *arguments: object) -> StepResult:
        self.loan.to_learner()
        result, *_ = self.supervisor.call(f"step {step}", self.supervisor.ranks, method, *arguments)
        self.version = step - 1 if result.suspicion else step
        return result
