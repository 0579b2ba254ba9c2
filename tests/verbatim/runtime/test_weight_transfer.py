"""The choice of NCCL, and the ways back from it. No test here has a working NCCL."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import verbatim
from common.errors import RunError
from tests.hooks import after, in_each, kill_rollouts
from tests.tiny import make_config
from tests.verbatim.runtime.test_cache_loan import slots_with
from verbatim.runtime import weight_transfer
from verbatim.runtime.rollouts import Rollouts
from verbatim.runtime.weight_transfer import WeightTransfer, sends_by_nccl

SETTINGS = ["model.lora=null", "train.lr=1e-3", "train.steps=2", "data.eval=null", "guard.probe_every=1"]
FALL_BACK = "From now on the weights go through the object store"


@pytest.mark.parametrize(
    ("changes", "by_nccl"),
    [
        ({}, True),
        ({"learners": [1, 1], "rollouts": [2, 2]}, True),
        ({"lora": {"rank": 4}}, False),
        ({"engine": "torch"}, False),
        ({"have_vllm": False}, False),
        ({"learners": [0.5], "rollouts": [0.5]}, False),
        ({"rollouts": [0.5, 0.5]}, False),
        ({"learners": [0]}, False),
        ({"learners": []}, False),
        ({"rollouts": []}, False),
        ({"rollouts": [1, 1], "absent": 1}, False),
        ({"way": "object_store"}, False),
        ({"way": "nccl", "have_vllm": False}, True),
    ],
    ids=str,
)
def test_nccl_is_chosen_where_it_applies(changes, by_nccl):
    usual = {"lora": None, "engine": "auto", "way": "auto", "learners": [1], "rollouts": [1], "have_vllm": True}
    case = SimpleNamespace(**usual | changes)
    rollout = {"engine": case.engine, "weight_transfer": case.way}
    config = make_config("unused", model={"lora": case.lora}, rollout=rollout)
    slots, answer = slots_with(case.learners, case.rollouts), lambda *_: [case.have_vllm]
    slots = replace(slots, absent=changes.get("absent", 0))
    supervisor = SimpleNamespace(slots=slots, has_left_nccl=False, ranks={}, rollouts={}, call=answer)
    assert sends_by_nccl(config, supervisor) is by_nccl


def test_nccl_that_was_asked_for_by_name_is_not_given_up():
    def call(doing, actors, method, order):
        if order != "pause":
            raise RunError("the link is down")

    supervisor = SimpleNamespace(losses=0, timeout_s=1, serving={}, rollouts={}, call=call)
    config = make_config("unused", model={"lora": None}, rollout={"weight_transfer": "nccl"})
    transfer = WeightTransfer(supervisor, None, config.rollout, by_nccl=True)
    with pytest.raises(RunError, match="the link is down"):
        transfer.to_all()
    assert transfer.by_nccl


def assert_fell_back(result, shown):
    assert shown.count(FALL_BACK) == 1
    assert [step["step"] for step in result.metrics] == [1, 2]
    assert result.metrics[-1]["sampling/probe_logp_difference/max"] < 1e-4


@pytest.mark.vllm
@pytest.mark.usefixtures("ray_cluster")
def test_a_run_on_vllm_goes_on_when_nccl_cannot_connect(project, monkeypatch, capsys):
    """It really cannot, without GPUs. Only the choice of it is forced."""
    monkeypatch.setattr(
        "verbatim.runtime.startup.sends_by_nccl", lambda config, supervisor: not supervisor.has_left_nccl
    )
    small = ["rollout.engine=auto", "rollout.group_size=4", "run.max_restarts=0", "run.timeout_s=900"]
    result = verbatim.train(project, [*SETTINGS, *small])
    assert_fell_back(result, shown := capsys.readouterr().out)
    assert "updates   by NCCL" in shown
    assert "sending the weights by NCCL failed with" in shown


def with_broken_nccl(monkeypatch, fault):
    """Gives a run on the torch engine a transfer that sends nothing, which is right only before the first step."""
    begin = Rollouts.begin

    def in_the_learner(actor):
        def send():
            if fault == "hangs":
                time.sleep(3600)
            if actor._trainer.version:
                raise RunError("the link is down")

        actor._nccl = SimpleNamespace(send=send)

    def in_the_rollout_actor(actor):
        async def nothing(*_):
            pass

        async def forget_weights():
            actor._engine._model.lm_head.weight.data.zero_()

        actor._engine.pause = actor._engine.resume = nothing
        actor._engine.forget_weights = forget_weights if fault == "sends nothing" else nothing

    def patched(rollouts, step):
        if not rollouts.supervisor.has_left_nccl:
            rollouts.transfer.by_nccl = True
            in_each(rollouts.supervisor.ranks, in_the_learner)
            in_each(rollouts.supervisor.rollouts, in_the_rollout_actor)
        return begin(rollouts, step)

    monkeypatch.setattr(Rollouts, "begin", patched)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sends nothing", "failed their probe after the first transfer"),
        ("fails after a step", "the link is down"),
        ("hangs", "no answer from the learner"),
        ("loses an actor", "NCCL's group cannot take its replacement"),
    ],
)
@pytest.mark.cluster
def test_a_failure_of_nccl_costs_no_step(project, monkeypatch, capsys, fault, cause):
    with_broken_nccl(monkeypatch, fault)
    if fault == "hangs":
        monkeypatch.setattr(weight_transfer, "NCCL_PATIENCE_S", 0.5)
    if fault == "loses an actor":
        after(monkeypatch, "train", {1: kill_rollouts})
    result = verbatim.train(project, [*SETTINGS, f"run.max_restarts={int(fault == 'loses an actor')}"])
    assert_fell_back(result, shown := capsys.readouterr().out)
    assert cause in shown
    assert ("All actors start again" in shown) == (fault == "hangs")
