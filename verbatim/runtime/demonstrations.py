"""In SFT the groups are written answers, which the tokenizer actor hands to the learner."""

from collections.abc import Sequence
from dataclasses import dataclass

from actors.rollout.tasks import GroupReport
from common.data.examples import Example
from common.groups import GroupId
from common.messages import Likelihood
from verbatim.runtime.calls import each
from verbatim.runtime.prompts import Prompts
from verbatim.runtime.supervisor import LEARNER, Supervisor

ROWS_MEASURED_AT_ONCE = 256


@dataclass(frozen=True)
class Demonstrations:
    supervisor: Supervisor
    prompts: Prompts

    def admit(self, through: int) -> None:
        """Nothing is gained by working ahead."""

    def collect(self, step: int, meanwhile: object) -> list[GroupReport]:
        groups = (GroupId(step, slot) for slot in range(self.prompts.config.train.groups_per_step))
        examples = {group: self.prompts.example(group) for group in groups}
        self.supervisor.ask_tokenizer(f"step {step}", "demonstrate", examples, self.supervisor.ranks[LEARNER])
        return []

    def vouch(self, step: int, suspicion: str) -> bool:
        raise AssertionError("written answers have no sampler to disagree with")

    def load_weights(self) -> None:
        """There is no engine."""

    def measure(self, examples: Sequence[Example]) -> Likelihood:
        supervisor, total = self.supervisor, Likelihood()
        for start in range(0, len(examples), ROWS_MEASURED_AT_ONCE):
            part = {GroupId(0, slot): row for slot, row in enumerate(examples[start : start + ROWS_MEASURED_AT_ONCE])}
            tables: object = supervisor.live_tokenizer().tables.remote(part)  # it goes straight to the learner
            total += supervisor.wait("evaluation", each(supervisor.ranks, "measure", first=[tables]))[LEARNER]
        return total
