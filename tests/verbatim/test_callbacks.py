"""Callbacks: on the scripted loop, and then in whole runs."""

import json
from functools import partial

import pytest

import verbatim
from common.errors import InputError, LostError, RunError
from tests.verbatim.test_loop import Script
from verbatim.callbacks import Callbacks

HELD_OUT = {"data": {"eval": "rows.jsonl"}}


def asking(request, at):
    return lambda metrics, control: setattr(control, request, True) if metrics["step"] == at else None


def evaluated(script):
    return [record["step"] for record in script.store.evaluations()]


def test_each_gets_the_logged_line_and_the_keywords_that_it_takes(tmp_path):
    lines, some, every = [], [], []
    callbacks = [lines.append, lambda _, *, step, other=0: some.append(step), lambda _, **kwargs: every.append(kwargs)]
    script = Script(tmp_path, **HELD_OUT).run(callbacks)
    assert lines == script.store.metrics()
    assert lines[-1]["eval_reward"] == 3
    assert some == [1, 2, 3]
    control = every[1].pop("control")
    assert every[1] == {"step": control.step, "run_dir": control.run_dir} == {"step": 2, "run_dir": tmp_path}


def test_one_cannot_change_what_the_log_the_sinks_or_the_next_one_see(tmp_path):
    seen = []
    script = Script(tmp_path).run([dict.clear, seen.append])
    assert script.logged() == [1, 2, 3]
    assert seen == script.published == script.store.metrics()


@pytest.mark.parametrize(
    ("asked", "logged", "evaluations", "saved"),
    [
        ("should_training_stop", [1, 2], [0, 2], [2]),
        ("should_save", [1, 2, 3], [0, 3], [2, 3]),
        ("should_evaluate", [1, 2, 3], [0, 2, 3], [3]),
    ],
)
def test_a_request_holds_for_its_own_step(tmp_path, asked, logged, evaluations, saved):
    script = Script(tmp_path, **HELD_OUT).run([asking(asked, at=2)])
    assert (script.logged(), evaluated(script), script.store.checkpoint_steps()) == (logged, evaluations, saved)
    assert script.events[-1] == "finish"


def test_a_step_is_evaluated_once_however_many_reasons_there_are(tmp_path):
    callbacks = [asking("should_evaluate", at=2), asking("should_training_stop", at=2)]
    assert evaluated(Script(tmp_path, eval={"every": 2}, **HELD_OUT).run(callbacks)) == [0, 2]


def test_with_no_held_out_rows_a_stop_evaluates_nothing_and_a_request_is_answered(tmp_path, capsys):
    script = Script(tmp_path).run([asking("should_evaluate", at=1), asking("should_training_stop", at=2)])
    assert (evaluated(script), script.store.checkpoint_steps()) == ([], [2])
    assert capsys.readouterr().out.count("data.eval names no file") == 1


def test_a_stop_outlives_a_restart_of_the_actors_but_not_the_command(tmp_path):
    callbacks = Callbacks([asking("should_training_stop", at=2)], tmp_path)
    with pytest.raises(LostError):
        Script(tmp_path, {"evaluate 2": LostError("the teacher")}, **HELD_OUT).run(callbacks)
    assert Script(tmp_path, **HELD_OUT).run(callbacks).events == ["evaluate 2", "finish"]
    assert Script(tmp_path, **HELD_OUT).run().logged() == [1, 2, 3]


def misspelt(metrics, control):
    control.should_stop = True


def test_one_that_raises_is_named_with_its_line_and_the_step_is_kept(tmp_path):
    script, line = Script(tmp_path), misspelt.__code__.co_firstlineno + 1
    with pytest.raises(RunError, match=rf"callback misspelt failed after step 1: Attr.*test_callbacks\.py:{line}\)"):
        script.run([misspelt])
    assert (script.logged(), script.store.checkpoint_steps()) == ([1], [1])


async def awaited(metrics):
    pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: None, "too many positional"),
        (lambda **kwargs: None, "too many positional"),
        (lambda metrics, model: None, "'model'"),
        (lambda control, metrics: None, "'control'"),
        (partial(awaited), "is async"),
    ],
)
def test_a_wrong_signature_is_refused(tmp_path, function, message):
    with pytest.raises(InputError, match=message):
        Callbacks([function], tmp_path)


def test_it_is_refused_before_the_run_has_a_folder(project):
    project.with_name("watch.py").write_text("def on_step(metrics, trainer): ...")
    with pytest.raises(InputError, match=r"callback on_step: .*'trainer'.*control, step, run_dir"):
        verbatim.train(project, ["callbacks=[watch.py:on_step]"])
    assert not project.with_name("run").exists()


@pytest.mark.cluster
def test_one_stops_a_run_that_is_sampling_ahead(project, ray_cluster, capsys):
    project.with_name("stopper.py").write_text("def stop(_, control, step): control.should_training_stop = step == 1")
    result = verbatim.train(project, ["callbacks=[stopper.py:stop]", "train.max_staleness=2"])
    assert [record["step"] for record in result.metrics + result.evaluations] == [1, 0, 1]
    assert json.loads((result.checkpoint / "manifest.json").read_text())["step"] == 1
    assert "stopped after step 1, as a callback asked" in capsys.readouterr().out
