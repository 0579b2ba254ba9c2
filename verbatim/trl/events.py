"""Turns a run's steps into the events of transformers' callbacks, and keeps their `TrainerState`."""

from statistics import fmean
from typing import Any

from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback, TrainerControl, TrainerState
from trl import GRPOConfig

from common.store import Record, RunStore
from verbatim.callbacks import Control
from verbatim.trl.settings import Pace

LATEST = "learning_rate", "grad_norm", "num_tokens"  # a log entry has the mean of every other figure


def numbers(record: Record, is_held_out: bool = False) -> Record:
    return {k: v for k, v in record.items() if isinstance(v, int | float) and k.startswith("eval_") == is_held_out}


class Events:
    def __init__(self, args: GRPOConfig, pace: Pace, handler: CallbackHandler) -> None:
        self._args, self._pace, self._handler, self._control = args, pace, handler, TrainerControl()
        self.state = TrainerState(max_steps=pace.steps * pace.updates, num_train_epochs=-(-pace.steps // pace.epoch))
        for name in ("logging_steps", "eval_steps", "save_steps"):
            setattr(self.state, name, (pace.every(getattr(args, name)) or pace.steps) * pace.updates)
        self._unlogged: list[Record] = []
        self._step, self._evaluated = 0, -1

    def fire(self, *events: str, **values: Any) -> None:
        for event in events:
            self._control = getattr(self._handler, event)(self._args, self.state, self._control, **values)

    def log(self, figures: Record) -> None:
        self.state.log_history.append(figures | {"epoch": self.state.epoch, "step": self.state.global_step})
        self.fire("on_log", logs=figures)

    def begin(self, store: RunStore, earlier: RunStore, done: int) -> None:
        """The steps that an earlier run has done fill the state, and the user's callbacks hear nothing of them."""
        self._store, own, self._handler.callbacks = earlier, self._handler.callbacks, [DefaultFlowCallback()]
        for metrics in (metrics for metrics in earlier.metrics() if metrics["step"] <= done):
            self.after_step(metrics, Control(metrics["step"], earlier.path))
        self.catch_up()
        self._store, self._handler.callbacks, self._step = store, own, 0
        self.fire("on_train_begin", "on_epoch_begin", "on_step_begin")

    def after_step(self, metrics: Record, control: Control) -> None:
        """The run's callback. The run saves only after it, so `on_save` has to wait for the next call."""
        self.catch_up()
        step, state, pace = metrics["step"], self.state, self._pace
        self._step, state.global_step, state.epoch = step, step * pace.updates, step / pace.epoch
        # A restart goes back to the last checkpoint.
        state.log_history[:] = [entry for entry in state.log_history if entry["step"] < state.global_step]
        self._unlogged = [*(earlier for earlier in self._unlogged if earlier["step"] < step), numbers(metrics)]
        ends_epoch = step % pace.epoch == 0
        self.fire("on_step_end", *(["on_epoch_end"] if ends_epoch or step == pace.steps else []))
        if self._control.should_log:
            steps, self._unlogged = self._unlogged, []
            series = {name: [s[name] for s in steps if name in s] for name in set().union(*steps) - {"step"}}
            self.log({name: own[-1] if name in LATEST else fmean(own) for name, own in sorted(series.items())})
        self._report_evaluation()
        control.should_save, control.should_evaluate = self._control.should_save, self._control.should_evaluate
        control.should_training_stop = self._control.should_training_stop and step < pace.steps
        if not self._control.should_training_stop:
            self.fire(*(["on_epoch_begin"] if ends_epoch else []), "on_step_begin")

    def catch_up(self) -> None:
        """Reports what the run did after the last step's callback."""
        self._report_evaluation()
        self.state.best_model_checkpoint = str(best) if (best := self._store.best) else None
        if self._step and self._store.checkpoint(self._step).is_dir():
            self.fire("on_save")

    def _report_evaluation(self) -> None:
        args, state = self._args, self.state
        for record in (
            record for record in self._store.evaluations() if self._evaluated < record["step"] == self._step
        ):
            self._evaluated = self._step
            self.log(figures := numbers(record, is_held_out=True))
            self.fire("on_evaluate", metrics=figures)
            value = figures.get(f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}")
            sign = 1 if args.greater_is_better else -1
            if value is not None and (state.best_metric is None or sign * value > sign * state.best_metric):
                state.best_metric, state.best_global_step = value, state.global_step
