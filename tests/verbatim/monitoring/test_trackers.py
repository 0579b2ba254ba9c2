"""Trackers that fail, stall and recover. W&B's real client talks to a stand-in."""

import json
import os
import subprocess
import sys
import threading
import time

import pytest
import wandb

from common.config.loading import load_config
from common.errors import InputError
from common.store import RunStore
from tests.stand_ins import Wandb
from tests.tiny import ROOT
from verbatim.monitoring import trackers
from verbatim.monitoring.console import Console

ON = "metrics.wandb.project=test"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Wandb().serving() as server:
        settings = {"BASE_URL": server.url, "API_KEY": "a" * 40, "ERROR_REPORTING": "false", "MODE": "online"}
        settings |= dict.fromkeys(["CACHE_DIR", "CONFIG_DIR", "DATA_DIR"], str(tmp_path / "wandb"))
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        (tmp_path / "run").mkdir()
        wandb.teardown()  # it keeps the environment that it first saw
        yield server
        server.recover()
        wandb.teardown()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("fault", [503, "stall"])
def test_a_run_that_begins_in_an_outage_goes_on_and_wandb_catches_up(server, project, monkeypatch, capsys, fault):
    monkeypatch.setattr(trackers, "START_S", 0)
    monkeypatch.setattr(trackers, "RETRY_S", 1)
    server.fail(fault)
    with trackers.opened(load_config(project, [ON]), 0, Console()) as [sink]:
        for step in (1, 2):
            sink({"step": step, "reward": 0.5, "skipped": None})
        wait_until(lambda: "it failed" in capsys.readouterr().out)
        assert server.faults and not server.run
        server.recover()
        wait_until(lambda: wandb.run)
        sink({"step": 3, "reward": 0.5})
    assert server.steps == [1, 2, 3]


def test_a_stall_at_the_end_is_not_waited_out_and_a_resume_sends_what_was_missed(server, project, monkeypatch):
    config = load_config(project, [ON])

    def train(*steps, fault=None):
        with trackers.opened(config, steps[0] - 1, Console()) as [sink]:
            wait_until(lambda: wandb.run)
            server.fail(fault)
            for step in steps:
                RunStore(config.run.dir).record_step(record := {"step": step, "reward": 0.5})
                sink(record)

    train(1)
    with monkeypatch.context() as patch:
        patch.setattr(trackers, "FINISH_S", 0.5)
        train(2, 3, fault="stall")  # it returns, though the stall lasts
    assert server.steps == [1]
    server.recover()
    train(4)
    assert server.steps == [1, 2, 3, 4]


def test_no_secret_is_sent(server, project, monkeypatch):
    settings = {
        "rewards": [{"function": "rewards.py:low_ids", "options": {"auth": {"keys": ["SECRET"]}, "limit": 31337}}],
        "tools": [{"url": "http://127.0.0.1:1/SECRET/mcp"}, {"command": ["python", "--token=SECRET"]}],
        "rollout.vllm": {"hf_token": "SECRET"},
        "data.system": "see http://me:SECRET@127.0.0.1:1",
    }
    overrides = [ON, *(f"{key}={json.dumps(value)}" for key, value in settings.items())]
    monkeypatch.setattr(sys, "argv", ["verbatim", *overrides])
    with trackers.opened(load_config(project, overrides), 0, Console()) as [sink]:
        sink({"step": 1})
    sent = b"".join(body for _, body in server.requests)
    assert server.steps == [1]
    assert b"31337" in sent
    assert b"SECRET" not in sent


def test_a_refusal_stops_a_new_run_but_not_a_resume(server, project, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "START_S", 60)
    server.fail(401)
    config = load_config(project, [ON])
    with pytest.raises(InputError, match="WANDB_API_KEY"), trackers.opened(config, 0, Console()):
        pass
    capsys.readouterr()
    with trackers.opened(config, 1, Console()) as [sink]:
        sink({"step": 2})
    assert "metrics.wandb: it failed" in capsys.readouterr().out


def test_a_disk_that_stalls_under_tensorboard_holds_up_no_step(project, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    is_back, add = threading.Event(), SummaryWriter.add_scalar
    monkeypatch.setattr(SummaryWriter, "add_scalar", lambda *given: is_back.wait(20) and add(*given))
    config = load_config(project, ["metrics.tensorboard=true"])
    with trackers.opened(config, 0, Console()) as [sink]:
        for step in (1, 2):
            sink({"step": step, "reward": 0.5})
        is_back.set()
    events = EventAccumulator(str(RunStore(config.run.dir).tensorboard)).Reload().Scalars("reward")
    assert [event.step for event in events] == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("only", ["", "file_stream"])
def test_the_process_exits_while_wandb_stalls(server, project, only):
    program = (
        "import sys; from common.config.loading import load_config\n"
        "from verbatim.monitoring import console, trackers\n"
        "with trackers.opened(load_config(sys.argv[1], sys.argv[2:]), 0, console.Console()) as [sink]:\n"
        "    sink({'step': 1})"
    )
    server.fail("stall", only=only)
    subprocess.run([sys.executable, "-c", program, project, ON], cwd=ROOT, env=os.environ, check=True, timeout=120)
    assert server.faults and not server.steps
