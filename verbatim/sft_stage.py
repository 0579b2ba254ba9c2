"""Supervised fine-tuning as a stage of the training loop."""

import time
from dataclasses import dataclass

from common.config import Config
from common.groups import GroupId
from common.messages import LOW_TAG_PROBABILITY
from verbatim.monitoring.console import number
from verbatim.monitoring.display import Display
from verbatim.monitoring.metrics import Metrics
from verbatim.plan import Prepared
from verbatim.prompts import Prompts
from verbatim.run_folder import RunFolder
from verbatim.runtime.startup import Team

ROWS_FOR_TAGS = 64


@dataclass
class Sft:
    config: Config
    prepared: Prepared
    team: Team
    folder: RunFolder
    display: Display

    def begin(self) -> None:
        """There is no engine to bring up to date."""

    def gather(self, step: int) -> None:
        self._started = time.perf_counter()
        prompts = Prompts(self.config, self.prepared.train, [])
        groups = [GroupId(step, slot) for slot in range(self.config.train.groups_per_step)]
        self.team.demonstrate({group: prompts.row(group) for group in groups})

    def train(self, step: int, tokens_before: int) -> Metrics:
        metrics: Metrics = {"step": step} | self.team.train_step(step).metrics
        metrics["num_tokens"] += tokens_before
        metrics["step_time"] = time.perf_counter() - self._started
        self.display.sft_step(metrics, self.prepared.tokenizer.tags)
        return metrics

    def evaluate(self, step: int) -> Metrics:
        self.display.doing("evaluating")
        found = self.team.measure(self.prepared.held_out).metrics()
        record = {"rows": len(self.prepared.held_out)} | {f"eval_{name}": value for name, value in found.items()}
        self.display.held_out(["loss"], step, record)
        return record

    def judge(self, metrics: Metrics) -> None:
        """Every step has tokens to learn from, and the learner refuses a gradient that is not finite."""

    def finish(self) -> None:
        """The loss can look healthy while no tag is ever written, as tags are few among the tokens."""
        evaluations = self.folder.evaluations()
        self.display.change(["loss"], evaluations)
        if not (tags := self.prepared.tokenizer.tags):
            return
        if self.prepared.held_out:
            where = "held-out"
            found = {tag: evaluations[-1][f"eval_tags/{tag}/probability"] for tag in tags}
        else:
            where, rows = "training", self.prepared.train
            likelihood = self.team.measure(rows[:: max(1, len(rows) // ROWS_FOR_TAGS)])
            found = {tag: likelihood.probability(tag) for tag in tags}
        cells = [[tag, "in no answer" if p is None else number(p)] for tag, p in found.items()]
        self.display.table([["tag", f"probability where it belongs, on {where} rows"], *cells])
        if low := [tag for tag, p in found.items() if p is not None and p < LOW_TAG_PROBABILITY]:
            self.display.warn(
                f"{', '.join(low)}: below {LOW_TAG_PROBABILITY}, so most samples will be malformed whatever the loss "
                "says, and GRPO may get no signal. Train for more steps, or raise train.tag_lr"
            )
        if all(p is None for p in found.values()):
            self.display.warn("no tag is in any of these answers. Check that the data spells them as model.tags does")
