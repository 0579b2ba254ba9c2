"""`verbatim doctor` passes a healthy machine, and names what is wrong with a broken one."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from typer.testing import CliRunner

import verbatim
from actors.engines import torch_engine
from common.errors import InputError
from learner import guard
from tests.tiny import GPU
from verbatim.cli import app
from verbatim.commands.doctor import devices, examination, training
from verbatim.commands.doctor.examination import ADAPTER, DEVICES, KERNELS, RAY, WHOLE_WEIGHTS
from verbatim.commands.doctor.trials import Setup, Trial

UPDATES = dict.fromkeys(["engine", "logprob_gap", "guard", "adapter", "whole_weights"], "pass")
REMEDIES = {"first": "one", "second": "two", "third": "three"}
BF16 = Setup("torch", "cpu", "bfloat16")


@pytest.fixture(autouse=True)
def own_surroundings(monkeypatch, tmp_path):
    """A trial that is attempted in this process sets variables, and a failed one leaves a log."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with mock.patch.dict(os.environ):
        yield


def verdicts(findings):
    return {finding.check: finding.verdict for finding in findings}


@pytest.mark.cluster
def test_a_bare_machine_passes_and_hears_what_is_missing(tmp_path):
    absent = ["ray", "vllm", "datasets", "math_verify", "prometheus_client"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "verbatim", "doctor", "--json"], capture_output=True, env=environment)
    assert (done.returncode, done.stderr) == (0, b"")
    result = json.loads(done.stdout)
    found = {finding["check"]: finding for finding in result["findings"]}
    untried = dict.fromkeys(["gpus", "bf16", "nccl", "ray", "vllm", "kernels"], "not tried")
    expected = {"libraries": "warn", "torch": "pass"} | untried | UPDATES
    assert {check: finding["verdict"] for check, finding in found.items()} == expected
    assert (result["verdict"], result["device"], result["dtype"], result["format"]) == ("warn", "cpu", "float32", 1)
    assert all(name in found["libraries"]["message"] for name in ("ray (for", "datasets (for", "math_verify (for"))
    assert all(bool(finding["remedy"]) == (finding["verdict"] != "pass") for finding in found.values())
    assert all(found[check]["gap"] < 1e-4 for check in ("logprob_gap", "adapter", "whole_weights"))


def test_ray_is_tried_and_must_see_the_gpu_that_torch_sees(ray_cluster, tmp_path):
    assert verdicts(RAY.attempt(Setup(), tmp_path)) == {"ray": "pass"}
    expected = "pass" if torch.cuda.is_available() else "fail"
    assert verdicts(RAY.attempt(Setup(device="cuda"), tmp_path)) == {"ray": expected}


@pytest.mark.cluster
def test_bf16_rounding_is_far_below_the_limit_and_stale_weights_are_far_above(tmp_path):
    for lora in (True, False):
        with closing(training.Pair(BF16, tmp_path, lora)) as pair:
            pair.send(start := pair.export())
            limit = pair.trainer.gap_limit.mean
            assert pair.step() < limit / 3
            pair.send(pair.export())
            assert pair.gap() < limit / 3
            pair.trainer.gap_limit = guard.limit_for("bfloat16", 3 * limit)
            assert pair.stops_at(start)


@pytest.mark.parametrize("lost", ["lora", "input", "output"])
@pytest.mark.cluster
def test_each_part_of_an_adapter_that_is_lost_fails_the_check_even_in_bf16(tmp_path, monkeypatch, lost):
    """The first load arrives whole, and later ones lack a part."""
    name = "load_lora" if lost == "lora" else "write_rows"
    write, first = getattr(torch_engine, name), {}

    def broken(model, values):
        stale = first.setdefault("values", values)
        write(model, stale if lost == "lora" else values | {lost: stale[lost]})

    monkeypatch.setattr(torch_engine, name, broken)
    *others, last = ADAPTER.attempt(BF16, tmp_path)
    assert "fail" not in verdicts(others).values()
    assert (last.check, last.verdict) == ("adapter", "fail")
    assert "logprobs differ" in last.message
    assert "do not reach the engine" in last.remedy


def test_whole_weights_that_are_lost_fail_the_check(tmp_path, monkeypatch):
    load = torch_engine.TorchEngine._load_whole
    monkeypatch.setattr(torch_engine.TorchEngine, "_load_whole", lambda own, _: load(own, str(tmp_path / "model")))
    [finding] = WHOLE_WEIGHTS.attempt(Setup("torch"), tmp_path)
    assert finding.verdict == "fail"
    assert "logprobs differ" in finding.message
    assert "model.lora: null" in finding.remedy


def test_a_guard_that_stops_nothing_fails_the_control(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "limit_for", lambda *_, limit=guard.limit_for: limit("float32", 1e3))
    assert verdicts(ADAPTER.attempt(Setup("torch"), tmp_path))["guard"] == "fail"
    assert verdicts(WHOLE_WEIGHTS.attempt(Setup("torch"), tmp_path)) == {"whole_weights": "fail"}


def test_the_learner_s_warnings_are_a_warning(tmp_path, monkeypatch):
    assert verdicts(KERNELS.attempt(Setup(), tmp_path)) == {"kernels": "pass"}
    monkeypatch.setattr("learner.model.policy.adopt_layouts", lambda *_: "a reason")
    [finding] = KERNELS.attempt(Setup(), tmp_path)
    assert finding.verdict == "warn"
    assert "a reason" in finding.message


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_a_gpu_that_torch_cannot_use_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_driver", lambda: "470.1")
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    first, *others = DEVICES.attempt(Setup(), tmp_path)
    assert (first.check, first.verdict) == ("torch", "fail")
    assert "driver 470.1. It cannot use this machine's GPU" in first.message
    assert verdicts(others) == dict.fromkeys(["gpus", "bf16", "nccl"], "not tried")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert next(DEVICES.attempt(Setup(), tmp_path)).verdict == "pass"


def test_the_all_reduce_adds_up_between_processes(tmp_path):
    assert devices.add_up("cpu", 2, tmp_path) == [3, 3]


@pytest.mark.parametrize(
    ("fault", "cause", "logged"),
    [("raises", "OSError: no such driver", b"Traceback"), ("crashes", "Segmentation fault", b"in crashes")],
)
def test_a_trial_that_breaks_fails_one_check_and_keeps_its_log(capfd, fault, cause, logged):
    findings = Trial(f"tests.doctor_faults:{fault}", REMEDIES).run(Setup(), 300)
    assert verdicts(findings) == {"first": "pass", "second": "fail", "third": "not tried"}
    assert cause in findings[1].message
    assert findings[1].remedy == "two"
    log = Path(findings[1].log).read_bytes()
    assert b"banner" in log
    assert logged in log
    assert capfd.readouterr() == ("", "")


def test_a_trial_that_hangs_is_ended_with_all_that_it_started(tmp_path):
    with Trial("tests.doctor_faults:hangs", REMEDIES).started(Setup(), 0.01) as findings:
        while (found := findings())[0].verdict == "fail":  # until it has come as far as its hang
            assert "had not finished" in found[0].message
        child = psutil.Process(int(found[0].message))
    assert verdicts(found) == {"first": "pass", "second": "fail", "third": "not tried"}
    assert "raise --timeout" in found[1].remedy
    with suppress(psutil.NoSuchProcess):
        while child.status() != psutil.STATUS_ZOMBIE:  # the test's own timeout ends this
            pass


def test_a_failure_gives_status_1_and_the_other_trials_still_run(monkeypatch):
    for name in ("DEVICES", "RAY", "ADAPTER", "WHOLE_WEIGHTS"):
        checks = ["gpus", "bf16"] if name == "DEVICES" else [name.lower()]
        trial = Trial("tests.doctor_faults:raises", dict.fromkeys(["first", f"{name}_fault", *checks], "Mend it."))
        monkeypatch.setattr(examination, name, trial)
    done = CliRunner().invoke(app, ["doctor"])
    assert done.exit_code == 1
    assert done.output.count("OSError: no such driver") == done.output.count("remedy: Mend it.") == 4
    assert "verdict: fail" in done.output
    assert "Traceback" not in done.output


@pytest.mark.parametrize(("options", "message"), [({"engine": "sglang"}, "auto, vllm"), ({"timeout_s": 0}, "above 0")])
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        verbatim.doctor(**options)


@pytest.mark.parametrize("engine", [pytest.param("torch", marks=GPU)])
def test_a_gpu_passes(engine):
    result = verbatim.doctor(engine=engine, timeout_s=500)
    expected = UPDATES | dict.fromkeys(["torch", "bf16", "kernels"], "pass")
    assert verdicts(result.findings).items() >= expected.items(), result
    assert (result.device, result.dtype) == ("cuda", "bfloat16")


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_vllm_is_picked_and_passes():
    result = verbatim.doctor(timeout_s=800)
    assert verdicts(result.findings).items() >= (UPDATES | {"vllm": "pass", "ray": "pass"}).items(), result
