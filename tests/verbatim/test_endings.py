"""Each way that a run can end, on real actors: the last finished step is saved, and a resume goes on from it."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import ray

import verbatim
from common.errors import GapError, RunError
from common.store import RunStore
from tests.conftest import make_project
from tests.hooks import after, in_each
from tests.tiny import ROOT
from verbatim.runtime.rollouts import Rollouts

SETTINGS = ["train.steps=100", "run.checkpoint_every=50", "run.keep_checkpoints=20", "data.eval=null"]
ADAPTER = "adapter_model.safetensors"


def hang_up(supervisor):
    for _ in range(2):  # the terminal's, and its shell's
        os.kill(os.getpid(), signal.SIGHUP)


def spoil_the_gradient(supervisor):
    def spoil(actor):
        for parameter in actor._trainer.policy.model.parameters():
            if parameter.grad is not None:
                parameter.grad.fill_(float("nan"))

    in_each(supervisor.ranks, spoil)


def exhaust_the_learner(supervisor):
    def exhaust(actor):
        import torch

        def backward(*_):
            raise torch.OutOfMemoryError("no room")

        actor._trainer.policy.descend = backward

    in_each(supervisor.ranks, exhaust)


def break_the_next_update(supervisor):
    def spoil(actor):
        async def load(*_):
            raise RunError("the engine cannot load")

        actor._engine.load = load

    in_each(supervisor.rollouts, spoil)


def lose_the_next_updates(supervisor):
    def spoil(actor):
        load, old = actor._engine.load, actor._adapter
        actor._adapter = None  # so that its folder stays

        async def stale(folder, version):
            await load(old, version)

        actor._engine.load = stale

    in_each(supervisor.rollouts, spoil)


def close_the_pipe(supervisor):
    def say(*_):
        raise BrokenPipeError

    supervisor.console.say = say


ENDINGS = {  # what is done once step 1 has trained, and what comes of it
    "SIGHUP": (hang_up, SystemExit, "129"),
    "a gradient that is not finite": (spoil_the_gradient, RunError, "the gradient is nan"),
    "a learner out of memory": (exhaust_the_learner, RunError, "ran out of memory"),
    "a failed weight update": (break_the_next_update, RunError, "the engine cannot load"),
    "the gap guard": (lose_the_next_updates, GapError, "logprob"),
    "a closed pipe": (close_the_pipe, BrokenPipeError, None),
}


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_one_run_through_each_ending_reaches_the_weights_of_an_unbroken_one(project, tmp_path):
    store = RunStore(tmp_path / "run")
    for name, (act, error, message) in ENDINGS.items():
        expected = store.saved_step + 1
        with pytest.MonkeyPatch.context() as patch, pytest.raises(error, match=message):
            after(patch, "train", {1: act})
            verbatim.train(project, SETTINGS)
        assert (store.saved_step, store.metrics()[-1]["step"]) == (expected, expected), name
    last = [*SETTINGS, f"train.steps={store.saved_step + 1}"]
    resumed, unbroken = verbatim.train(project, last), verbatim.train(project, [*last, f"run.dir={tmp_path / 'other'}"])
    assert [step["reward"] for step in resumed.metrics] == [step["reward"] for step in unbroken.metrics]
    assert (resumed.checkpoint / ADAPTER).read_bytes() == (unbroken.checkpoint / ADAPTER).read_bytes()


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(("reward", "message", "saved"), [("broken", "trained nothing", 5), ("zero", "nothing", 2)])
@pytest.mark.cluster
def test_a_run_that_the_signal_guard_stops_goes_on_once_its_reward_is_mended(project, capsys, reward, message, saved):
    (code := project.parent / "mine.py").write_text(f"from rewards import {reward} as score\n")
    settings = [*SETTINGS, "rewards=[mine.py:score]", f"guard.dead_signal_steps={2 if reward == 'zero' else 10}"]
    with pytest.raises(RunError, match=message):
        verbatim.train(project, settings)
    assert (store := RunStore(project.parent / "run")).checkpoint_steps() == [saved]
    assert "your code has changed" not in capsys.readouterr().out

    code.write_text("from rewards import low_ids as score\n")
    assert verbatim.train(project, [*settings, f"train.steps={saved + 1}"]).metrics[saved]["grad_norm"] > 0
    assert f"your code has changed since step {saved} (mine.py)" in capsys.readouterr().out
    assert reward in (store.code(1) / "mine.py").read_text()
    assert (store.code(saved + 1) / "mine.py").read_text() == code.read_text()


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_two_ranks_save_when_a_later_group_fails_during_a_step_and_when_an_update_does(project, monkeypatch):
    settings, store = (
        [*SETTINGS, "train.ranks=2", "resources={learner: {cpus: 0.5}, rollout: {cpus: 0.5}}"],
        RunStore(project.parent / "run"),
    )
    collect = Rollouts.collect

    def admit_groups_that_fail(rollouts, step, meanwhile):
        reports, supervisor = collect(rollouts, step, meanwhile), rollouts.supervisor
        in_each(supervisor.rollouts, lambda actor: setattr(actor, "_runners", None))
        rollouts.admit(step + 1)
        ray.wait(supervisor.dispatcher.streams)
        return reports

    with monkeypatch.context() as patch:
        patch.setattr(Rollouts, "collect", admit_groups_that_fail)
        with pytest.raises(RunError, match="step 2: rollout actor 0 failed"):
            verbatim.train(project, settings)
    assert (store.checkpoint_steps(), len(store.metrics())) == ([1], 1)

    def in_many_buckets(supervisor):
        in_each(supervisor.ranks, lambda _: setattr(sys.modules["learner.io.weights"], "BUCKET_BYTES", 64))
        in_each(supervisor.rollouts, lambda actor: setattr(actor, "_frozen", None))

    after(monkeypatch, "train", {1: in_many_buckets})
    with pytest.raises(RunError, match="a weight update: rollout actor 0 failed"):
        verbatim.train(project, settings)
    assert (store.checkpoint_steps(), len(store.metrics())) == ([1, 2], 2)


@pytest.mark.cluster
def test_closing_the_terminal_saves_a_run_on_its_own_ray(tmp_path, model_folder):
    config, store = make_project(tmp_path, model_folder()), RunStore(tmp_path / "run")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", sys.executable, "-m", "verbatim", "train", config, *SETTINGS, "train.steps=9999"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    process = subprocess.Popen(command, cwd=ROOT, env=plain, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        while len(store.metrics()) < 2:
            os.read(ours, 4096)
        os.close(ours)
        os.killpg(process.pid, signal.SIGHUP)  # as the shell passes it on
        assert process.wait(60) != 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert 2 <= store.saved_step == len(store.metrics()) < 50
