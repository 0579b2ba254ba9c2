"""The ways that users start a run: an installed wheel, a git URL, `ray job submit`."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import urllib.request
import venv
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from common.store import RunStore
from tests import forking
from tests.conftest import make_project
from tests.nodes import RAY, ROOT, Nodes, free_port, wait_until
from tests.tiny import make_model

pytestmark = pytest.mark.cluster


def run(*command, **options):
    return subprocess.run([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def steps(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def checkout(tmp_path_factory):
    """A repository of the working tree's files, committed or not."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-mx"]):
        run("git", *step, cwd=copy, check=True)
    return copy


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_outside_the_checkout(project, checkout, tmp_path_factory, source):
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    # It borrows this environment's dependencies, but not its editable install, which is a .pth file itself.
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    target = f"git+file://{checkout}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", home, checkout, check=True)
        target = next(home.glob("*.whl"))
    install = run(home / "bin/python", "-m", "pip", "install", "-I", "--no-deps", "--no-build-isolation", target)
    assert install.returncode == 0, install.stdout
    shutil.rmtree(checkout)
    where = run(home / "bin/python", "-c", "import learner; print(learner.__file__)", cwd=project.parent)
    assert where.stdout.startswith(str(home))
    result = run(home / "bin/verbatim", "train", "config.yaml", "run.dir=here", cwd=project.parent)
    assert result.returncode == 0, result.stdout
    assert len(steps(project.parent / "here")) == 4


def test_its_own_ray_stays_on_loopback_and_ends_with_ctrl_c(project, tmp_path):
    port = free_port()
    # HTTP clients that honour a proxy would send a metadata request here.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        plain = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "GLOO_")) and k.lower() != "no_proxy"}
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        plain |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        command = [sys.executable, "-m", "verbatim", "train", project, "train.steps=100000", f"metrics.port={port}"]
        process = subprocess.Popen(command, cwd=ROOT, env=plain, stdout=subprocess.DEVNULL)
        try:
            wait_until((tmp_path / "run/checkpoints/step-000002").exists, process)
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
                assert b'\nverbatim_reward_mean{run="run"} 0.' in response.read()
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            listeners = [c.laddr.ip for member in family for c in member.net_connections() if c.status == "LISTEN"]
        finally:
            process.send_signal(signal.SIGINT)
            status = process.wait(60)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert len(listeners) > 5
    assert set(listeners) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert status == 130
    assert RunStore(tmp_path / "run").checkpoint_steps()[-1] == len(steps(tmp_path / "run"))
    assert not psutil.wait_procs(family, timeout=30)[1]


def test_a_submitted_job_runs_a_checkout_with_two_rollout_actors(project, checkout, tmp_path_factory):
    shutil.copytree(project.parent, checkout / "mine")
    home, output, port = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("output"), free_port()
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # see verbatim/runtime/cluster.py
    environment = os.environ | {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    options = ["--head", "--block", "--num-cpus=2", f"--port={free_port()}", f"--dashboard-port={port}"]
    options.append(f"--dashboard-agent-listen-port={free_port()}")  # the tests' shared cluster may hold the default
    head = subprocess.Popen(forking.with_server(home / "forks", RAY, "start", *options), env=environment, cwd=home)
    forked = ["env", *map("=".join, forking.driver_environment(home / "forks").items())]

    def job(verb, *arguments):
        return run(RAY, "job", verb, f"--address=http://127.0.0.1:{port}", *arguments, env=environment, cwd=checkout)

    def submit(*overrides, through=()):
        entry = ["python", "-m", "verbatim", "train", "mine/config.yaml", "rollout.actors=2"]
        return job("submit", "--working-dir", ".", "--", *through, *entry, *overrides)

    try:
        wait_until(lambda: job("list").returncode == 0, head)
        refused = submit("run.dir=relative")
        first = submit(f"run.dir={output}")
        (checkout / "changed.txt").write_text("so that the job unpacks to another folder")
        second = submit(f"run.dir={output}", "train.steps=6", through=forked)
    finally:
        head.terminate()
        head.wait(60)
    assert refused.returncode != 0
    assert "temporary copy" in refused.stdout
    assert first.returncode == 0, first.stdout
    assert "2 x torch" in first.stdout
    assert second.returncode == 0, second.stdout
    assert "resumed after step 4" in second.stdout
    assert [step["step"] for step in steps(output)] == [1, 2, 3, 4, 5, 6]


def test_two_nodes_that_share_only_the_runs_folder():
    with closing(Nodes()) as nodes:
        model = make_model(nodes.local / "model", spare=0)
        project = make_project(nodes.local / "project", model)
        nodes.start_head(cpus=1)
        nodes.add(cpus=1, copies=[model])
        # Each node has room for just one rank and one rollout actor.
        spread = ["train.ranks=2", "rollout.actors=2", "resources={learner: {cpus: 0.6}, rollout: {cpus: 0.4}}"]

        def train(name, *overrides):
            command = [sys.executable, "-m", "verbatim", "train", project, f"run.dir={nodes.shared / name}", *overrides]
            result = run(*command, "guard.probe_every=2", env=nodes.environment, cwd=project.parent)
            assert result.returncode == 0, result.stdout
            return steps(nodes.shared / name)

        whole = ["model.lora=null", "train.lr=1e-3", "model.tags=['<mod>']"]
        found = train("lora", *spread, "train.max_staleness=1", "model.tags=['<mod>']") + train(
            "whole", *spread, *whole
        )
    assert all(step["grad_norm"] > 0 for step in found)
    assert [step["sampling/probe_logp_difference/max"] < 1e-3 for step in found[1::2]] == [True] * 4
