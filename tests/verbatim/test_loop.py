"""The loop and its progress on a real store, with scripted rollouts and a scripted learner. They need no Ray."""

import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from common.errors import GapError, LostError, RunError
from common.messages import StepResult
from common.store import RunStore
from tests.tiny import ROOT, make_config
from verbatim import loop, saving
from verbatim.callbacks import Callbacks
from verbatim.monitoring.console import Console
from verbatim.progress import Progress
from verbatim.runtime import stopping


class Script:
    """The rollouts, the learner and the reporter in one. `faults` says what happens at an event, such as "train 2"."""

    def __init__(self, folder, faults=(), suspect=(), is_vouched_for=True, **sections):
        train, run = {"steps": 3} | sections.pop("train", {}), {"dir": folder} | sections.pop("run", {})
        self.config, self.store = make_config("unused", train=train, run=run, **sections), RunStore(folder)
        self.faults, self.suspect, self.is_vouched_for = dict(faults), suspect, is_vouched_for
        self.events, self.published, self.version = [], [], self.store.saved_step

    def run(self, callbacks=()):
        callbacks = callbacks if isinstance(callbacks, Callbacks) else Callbacks(callbacks, self.store.path)
        progress = Progress(self.config, self, self, Console(), [self.published.append], callbacks)
        with stopping.on_signals():
            loop.run(self, self, progress, self.config.train.max_staleness)
        return self

    def note(self, event):
        self.events.append(event)
        if isinstance(fault := self.faults.get(event), Exception):
            raise fault
        if fault:
            os.kill(os.getpid(), fault)
        stopping.check()  # as every wait for an actor does

    def admit(self, through):
        self.note(f"admit {through}")

    accumulate = None

    def collect(self, step, meanwhile):
        self.note(f"collect {step}")
        return []

    def vouch(self, step, suspicion):
        self.note(f"vouch {step}")
        return self.is_vouched_for

    def load_weights(self):
        self.note(f"load {self.version}")

    def train(self, step):
        self.note(f"train {step}")
        self.version += step not in self.suspect
        return StepResult(0.5, 4, {}, tokens=10, suspicion="a gap" if step in self.suspect else None)

    def settle(self, held, apply):
        self.version += 1
        return replace(held, suspicion=None, skipped=None if apply else "nobody vouched")

    def snapshot(self, store):
        if self.version <= store.saved_step:
            return None
        self.note(f"save {self.version}")
        return partial(self.write, self.version)

    def write(self, step):
        self.store.checkpoint(step).mkdir(parents=True)

    def can_save(self):
        return True

    def summarise(self, reports, result, seconds):
        return {"skipped": result.skipped, "num_tokens": "a reward's own"}

    def check_and_show(self, metrics):
        self.note(f"show {metrics['step']}")

    def evaluate(self, step):
        self.note(f"evaluate {step}")
        return {"rows": 1, "eval_reward": step}

    def judge(self, metrics):
        self.note(f"judge {metrics['step']}")

    def finish(self):
        self.note("finish")

    def logged(self, name="step"):
        return [record[name] for record in self.store.metrics()]


def test_the_loop_imports_no_ray():
    program = "import sys, verbatim.loop; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_a_step_samples_trains_sends_the_weights_and_is_recorded(tmp_path):
    script = Script(tmp_path, train={"steps": 2, "max_staleness": 2}).run()
    assert ", ".join(script.events) == (
        "admit 3, collect 1, train 1, load 1, show 1, judge 1, "
        "admit 4, collect 2, train 2, load 2, show 2, save 2, judge 2, finish"
    )
    assert script.logged("num_tokens") == [10, 20]
    assert script.published == script.store.metrics()


def test_checkpoints_and_evaluations_come_when_due_and_a_resume_goes_on_from_there(tmp_path):
    sections = {"data": {"eval": "rows.jsonl"}, "eval": {"every": 3}, "run": {"checkpoint_every": 2}}
    assert Script(tmp_path, train={"steps": 5}, **sections).run().store.checkpoint_steps() == [2, 4, 5]
    resumed = Script(tmp_path, train={"steps": 7}, **sections).run()
    assert resumed.events[0] == "admit 6"
    assert resumed.store.checkpoint_steps() == [5, 6, 7]
    assert [record["step"] for record in resumed.store.evaluations()] == [0, 3, 5, 6, 7]
    assert resumed.logged("num_tokens") == [10, 20, 30, 40, 50, 60, 70]
    assert [record["step"] for record in resumed.store.metrics() if "eval_reward" in record] == [3, 5, 6, 7]


@pytest.mark.parametrize(("is_vouched_for", "skipped"), [(True, None), (False, "nobody vouched")])
def test_a_suspect_gradient_waits_for_the_engines_to_be_probed(tmp_path, is_vouched_for, skipped):
    script = Script(tmp_path, suspect=[2], is_vouched_for=is_vouched_for).run()
    assert "train 2, vouch 2, load 2" in ", ".join(script.events)
    assert script.logged("skipped") == [None, skipped, None]


@pytest.mark.parametrize(
    ("event", "error", "logged", "saved"),
    [
        ("collect 1", RunError, [], []),
        ("collect 2", LostError, [1], [1]),
        ("train 2", GapError, [1], [1]),
        ("load 2", RunError, [1, 2], [2]),
        ("show 2", ZeroDivisionError, [1, 2], [2]),
        ("show 2", GapError, [1, 2], [2]),
        ("evaluate 2", RunError, [1, 2], [2]),
        ("judge 2", RunError, [1, 2], [2]),
    ],
)
def test_a_failure_keeps_each_step_that_was_finished(tmp_path, event, error, logged, saved):
    script = Script(tmp_path, {event: error("it failed")}, data={"eval": "rows.jsonl"}, eval={"every": 2})
    with pytest.raises(error, match="it failed"):
        script.run()
    assert (script.logged(), script.store.checkpoint_steps()) == (logged, saved)


def test_a_learner_that_is_lost_while_saving_does_not_hide_the_first_failure(tmp_path, capsys):
    with pytest.raises(RunError, match="the first"):
        Script(tmp_path, {"collect 2": RunError("the first"), "save 1": LostError("the second")}).run()
    assert "the steps after 0 could not be saved: the second" in capsys.readouterr().out


@pytest.mark.parametrize(("event", "saved"), [("collect 2", 1), ("train 2", 2), ("load 2", 2), ("show 2", 2)])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, "143"), (signal.SIGHUP, "129")])
def test_a_signal_lets_a_step_that_is_training_finish_and_saves_it(tmp_path, capsys, event, saved, number, status):
    script = Script(tmp_path, {event: number})
    with pytest.raises(SystemExit, match=status):
        script.run()
    assert (script.logged()[-1], script.store.checkpoint_steps()) == (saved, [saved])
    assert f"resumes after step {saved}" in capsys.readouterr().out


def test_a_run_under_nohup_goes_on(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert Script(tmp_path, {"train 1": signal.SIGHUP}).run().logged() == [1, 2, 3]
    finally:
        signal.signal(signal.SIGHUP, before)


def test_the_next_step_trains_while_a_checkpoint_is_written_and_the_run_waits_for_the_last(tmp_path):
    script, has_trained = Script(tmp_path, run={"checkpoint_every": 2}), threading.Event()
    write, train = script.write, script.train
    script.train = lambda step: (step == 3 and has_trained.set(), train(step))[1]
    script.write = lambda step: has_trained.wait(60) and write(step)
    assert script.run().store.checkpoint_steps() == [2, 3]


def test_a_checkpoint_that_could_not_be_written_ends_the_run_and_a_later_one_is_tried(tmp_path):
    script = Script(tmp_path, train={"steps": 4}, run={"checkpoint_every": 1})

    def write(step):
        if step == 1:
            raise RunError("no space left")
        Script.write(script, step)

    script.write = write
    with pytest.raises(RunError, match="no space left"):
        script.run()
    assert script.store.checkpoint_steps() == [script.version] == script.logged()[-1:]


def test_checkpoints_come_by_time(tmp_path, monkeypatch):
    script = Script(tmp_path, train={"steps": 7}, run={"checkpoint_every_s": 25, "keep_checkpoints": None})
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: 10 * script.version))
    assert script.run([lambda metrics: None]).store.checkpoint_steps() == [3, 6, 7]
