"""The best checkpoint by `eval.best`, and early stopping. Both follow from eval.jsonl, and so survive a resume."""

import re

from common.config import Config
from common.errors import InputError
from common.store import RunStore
from common.user_code import finite
from verbatim.inputs import Inputs
from verbatim.monitoring.console import Console
from verbatim.monitoring.held_out import comparable
from verbatim.monitoring.metrics import KL, Metrics


class Best:
    """Without `eval.best`, no evaluation has a rank, and so it does nothing."""

    def __init__(self, config: Config) -> None:
        self._settings, self._store = config.eval, RunStore(config.run.dir)
        self._name = name = (config.eval.best or "").removeprefix("-")
        is_one_reward = name != "reward" and name in config.reward_weights
        self._metric = f"eval_rewards/{name}/mean" if is_one_reward else f"eval_{name.removeprefix('eval_')}"
        is_cost = not self._metric.startswith("eval_rewards/") and re.search(r"[_/](loss|kl)([_/]|$)", self._metric)
        self._sign = 1 if is_cost or name != config.eval.best else -1  # for an ascending sort

    def require_possible(self, inputs: Inputs) -> None:
        """A reward may log any metric, so a full name has to wait for an evaluation."""
        config = inputs.config
        if inputs.kind == "sft":
            known, others = ["loss", "eval_loss", *(f"eval_tags/{tag}/probability" for tag in inputs.tags)], ""
        else:
            known = ["reward", *config.reward_weights] if config.reward_weights else []
            known, others = [*known, KL] if config.teacher else known, ", or a name in eval.jsonl, with its eval_"
        if self._name and self._name not in known and not (others and self._name.startswith("eval_")):
            raise InputError(f"eval.best: this run measures no {self._name!r}; use {', '.join(known)}{others}")

    def require_measured(self) -> None:
        """Follows an evaluation."""
        if self._name and not any(self._metric in record for record in comparable(self._store.evaluations())):
            known = ", ".join(name for name in self._store.evaluations()[-1] if name.startswith("eval_"))
            raise InputError(f"eval.best: the evaluation has no {self._metric!r}; it has {known}")

    def is_at(self, step: int, saving: int = 0) -> bool:
        """Whether this step is the best checkpoint, once it and the one that may be `saving` still are saved."""
        is_evaluated = any(record["step"] == step for record in self._ranked(step))  # which needs no listing
        return is_evaluated and self._best_kept(step, saving).get("step") == step

    def why_stop(self, step: int) -> str | None:
        """A fork has all of its patience, whatever its parent had left."""
        if not (patience := self._settings.patience) or not (ranked := self._ranked(step)):
            return None
        since = max(ranked[0]["step"], self._store.forked_step)
        if (count := sum(record["step"] > since for record in self._evaluations(step))) < patience:
            return None
        return f"{self._metric} has not improved in {count} evaluation(s). Raise eval.patience to go on"

    def record(self) -> None:
        if best := self._best_kept(self._store.saved_step):
            self._store.record_best(best["step"], self._metric, best[self._metric])

    def announce(self, console: Console) -> None:
        self.record()
        if best := self._best_kept(step := self._store.saved_step):
            place = self._store.best if best["step"] else "the start, on which no checkpoint has improved"
            console.say(f"best: {place} ({self._figure(best)})")
        elif self._name:
            console.warn(f"there is no best checkpoint, as none has a value of {self._metric}")
        if (ranked := self._ranked(step)) and ranked[0] != best:
            console.say(f"{self._figure(ranked[0])} was the best evaluation, but this run has no checkpoint of it")

    def _figure(self, record: Metrics) -> str:
        return f"{self._metric} {record[self._metric]:.4g} after step {record['step']}"

    def _evaluations(self, through: int) -> list[Metrics]:
        return comparable([record for record in self._store.evaluations() if record["step"] <= through])

    def _ranked(self, through: int) -> list[Metrics]:
        """The best comes first, and of equals the earliest."""
        records = self._evaluations(through) if self._name else []
        measured = (record for record in records if finite(record.get(self._metric)) is not None)
        return sorted(measured, key=lambda record: self._sign * record[self._metric])

    def _best_kept(self, step: int, saving: int = 0) -> Metrics:
        """`eval.best` may have been set or changed after the checkpoint of a better one was pruned."""
        kept = {0, step, saving, *self._store.checkpoint_steps()}
        return next((record for record in self._ranked(step) if record["step"] in kept), {})
