"""Runs that lose processes, space or checkpoints."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import ray

import verbatim
from common.config.loading import load_config
from common.errors import InputError, RunError
from common.model.manifest import Manifest
from common.store import RunStore
from tests import faults
from tests.conftest import make_project
from tests.hooks import after, in_each, kill_rollouts
from tests.nodes import ROOT, Nodes
from verbatim.monitoring import trackers
from verbatim.monitoring.console import Console
from verbatim.runtime.dispatch import Dispatcher
from verbatim.runtime.supervisor import Supervisor

SETTINGS = ["train.steps=7", "run.checkpoint_every=2", "data.eval=null"]
ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def unbroken(ray_cluster, tmp_path_factory, model_folder):
    config = make_project(tmp_path_factory.mktemp("unbroken"), model_folder())
    return config, verbatim.train(config, [*SETTINGS, "metrics.tensorboard=true"])


@pytest.mark.cluster
def test_a_run_that_loses_every_kind_of_actor_ends_with_the_same_bits(unbroken, tmp_path, monkeypatch, capsys):
    config, expected = unbroken

    def kill_rollout_and_tokenizer(supervisor):
        for actor in (*supervisor.rollouts.values(), supervisor.tokenizer):
            ray.kill(actor)

    kills = {1: kill_rollout_and_tokenizer, 4: lambda supervisor: ray.kill(supervisor.ranks["the learner"])}
    kills[2] = kill_rollout_and_tokenizer  # with progress in between, so run.max_restarts counts from 0 again
    kills[7] = lambda supervisor: os.kill(os.getpid(), signal.SIGTERM)  # steps 3 and 4 run twice, so this is step 5
    after(monkeypatch, "train", kills)
    with pytest.raises(SystemExit, match="143"):
        verbatim.train(config, [*SETTINGS, f"run.dir={tmp_path}", "run.max_restarts=1"])
    assert RunStore(tmp_path).checkpoint_steps() == [2, 4, 5]
    shown = capsys.readouterr().out
    for notice in ("rollout actor 0 was lost", "tokenizer actor was lost", "All actors start again, after step 2"):
        assert notice in shown

    damaged = RunStore(tmp_path).checkpoint(5) / ADAPTER
    damaged.write_bytes(damaged.read_bytes()[:-1])
    result = verbatim.train(config, [*SETTINGS, f"run.dir={tmp_path}"])
    assert "goes back to step 4" in capsys.readouterr().out
    assert len(list(tmp_path.glob(f"checkpoints/damaged-step-000005-*/{ADAPTER}"))) == 1
    assert [step["reward"] for step in result.metrics] == [step["reward"] for step in expected.metrics]
    assert (result.checkpoint / ADAPTER).read_bytes() == (expected.checkpoint / ADAPTER).read_bytes()


@pytest.mark.cluster
def test_old_checkpoints_are_pruned_and_the_only_one_is_never_set_aside(unbroken, tmp_path):
    config, result = unbroken
    assert RunStore(result.dir).checkpoint_steps() == [4, 6, 7]
    run = shutil.copytree(result.dir, tmp_path / "run", ignore=shutil.ignore_patterns("step-000004", "step-000006"))
    (RunStore(run).checkpoint(7) / ADAPTER).unlink()
    with pytest.raises(InputError, match="step-000007 is damaged"):
        verbatim.train(config, [*SETTINGS, "train.steps=8", f"run.dir={run}"])
    assert (RunStore(run).checkpoint_steps(), len(RunStore(run).archive_steps())) == ([7], 7)


def test_tensorboard_has_each_steps_figures(unbroken):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    _, result = unbroken
    events = EventAccumulator(str(result.dir / "tensorboard")).Reload().Scalars("reward")
    assert [(event.step, event.value) for event in events] == [
        (s["step"], pytest.approx(s["reward"])) for s in result.metrics
    ]


def test_wandb_gets_the_figures_and_a_resume_keeps_its_run(project, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": project.parent}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    config = load_config(project, ["metrics.wandb.project=test"])
    config.run.dir.mkdir()
    for step in (0, 1):
        with trackers.opened(config, step, Console()) as [sink]:
            sink({"step": step + 1, "reward": 0.123456 + step, "skipped": None})
    logs = list(config.run.dir.glob("wandb/offline-run-*/*.wandb"))
    assert {log.stem for log in logs} == {"run-" + (config.run.dir / "wandb-id").read_text()}
    assert any(b"1.123456" in log.read_bytes() for log in logs)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_an_actor_that_keeps_dying_ends_the_run_with_its_training_saved(project, monkeypatch):
    send = Dispatcher.send

    def kill_each_that_gets_step_two(dispatcher):
        if any(task.id.step == 2 for task in dispatcher._queue):
            for actor in dispatcher._actors.values():
                ray.kill(actor)
        send(dispatcher)

    monkeypatch.setattr(Dispatcher, "send", kill_each_that_gets_step_two)
    with pytest.raises(RunError, match=r"rollout actor 0 was restarted 1 time\(s\) with no progress"):
        verbatim.train(project, [*SETTINGS, "run.max_restarts=1"])
    assert RunStore(project.parent / "run").checkpoint_steps() == [1]


@pytest.mark.usefixtures("ray_cluster")
def test_a_learner_that_fails_inside_the_optimiser_is_not_saved(project, monkeypatch):
    def break_the_optimiser(actor):
        def step():
            raise RunError("half of the weights have changed")

        actor._trainer.optimizer._adam.step = step

    after(monkeypatch, "train", {1: lambda supervisor: in_each(supervisor.ranks, break_the_optimiser)})
    with pytest.raises(RunError, match="half of the weights"):
        verbatim.train(project, SETTINGS)
    store = RunStore(project.parent / "run")
    assert (len(store.metrics()), store.checkpoint_steps()) == (1, [])


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_evaluating_is_progress_after_which_restarts_count_from_zero(project, monkeypatch):
    wait, slices = Supervisor.wait, []

    def kill_after_each_slice(supervisor, doing, *arguments, **options):
        if doing == "evaluation":
            slices.append(answers := wait(supervisor, doing, *arguments, **options))
            if answers:
                kill_rollouts(supervisor)
            return answers
        return wait(supervisor, doing, *arguments, **options)

    monkeypatch.setattr(Supervisor, "wait", kill_after_each_slice)
    settings = ["run.max_restarts=1", "rollout.max_sequences=2", "eval.max_rows=3"]
    assert verbatim.evaluate(project, settings).models[0]["rows"] == 3
    assert list(map(len, slices)) == [1, 0, 1, 0, 1]


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_a_stall_names_what_it_waits_for(project, monkeypatch):
    def freeze_the_rollout_actor(supervisor):
        [pid], supervisor.timeout_s = in_each(supervisor.rollouts, lambda _: os.getpid()), 2
        os.kill(pid, signal.SIGSTOP)
        threading.Timer(4, os.kill, (pid, signal.SIGCONT)).start()

    after(monkeypatch, "probe", {1: freeze_the_rollout_actor})
    with pytest.raises(RunError, match=r"step 1: no answer from rollout actor 0 \(groups 1-0-0, 1-1-0, 1-2-0\) within"):
        verbatim.train(project, SETTINGS)


@pytest.mark.cluster
@pytest.mark.slow
def test_a_folder_that_the_learners_node_lacks_is_refused(model_folder):
    with closing(Nodes()) as nodes:
        project = make_project(nodes.shared / "project", model_folder())
        nodes.start_head(cpus=0)
        nodes.add(cpus=2)
        command = [sys.executable, "-m", "verbatim", "train", project, f"run.dir={nodes.local / 'run'}"]
        result = subprocess.run(command, env=nodes.environment, capture_output=True, text=True, cwd="/")
    assert result.returncode == 2
    assert "learner rank 0, on node 127.0.0.1, cannot write" in result.stderr


@pytest.mark.cluster
@pytest.mark.slow
def test_a_full_disk_loses_no_earlier_checkpoint(project, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=600k small "$1"; "${@:2}" || status=$?; cp -r "$1" "$1.kept"; exit $status'
    command = [sys.executable, "-m", "verbatim", "train", project, *SETTINGS, f"run.dir={disk}"]
    apart = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--mount", "bash", "-ec", script, "script", disk]
    result = subprocess.run([*apart, *command], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 1
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    assert (saved := list((tmp_path / "disk.kept/checkpoints").iterdir()))
    assert [Manifest.verified(folder, bool).step for folder in sorted(saved)] == [2, 4, 6][: len(saved)]


@pytest.mark.cluster
def test_a_short_fault_script():
    kills = [("reward", "a step"), ("rollout", "a weight update"), ("learner", "a save"), ("node", "a step")]
    log = faults.play(0, kills, 1, [])
    assert "All actors start again" in log
    assert "Traceback" not in log
