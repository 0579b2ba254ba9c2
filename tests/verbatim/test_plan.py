"""What start-up resolves and checks before any weights load."""

from dataclasses import replace

import pytest

from common.config.loading import load_config
from common.errors import InputError
from tests.conftest import make_project
from tests.tiny import assistant, user, write_rows
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console
from verbatim.plan import resolve
from verbatim.runtime.startup import require_shared_folder, supervised


@pytest.fixture(scope="module")
def read(tmp_path_factory, model_folder):
    """The model's context is 512 tokens, and each letter of a prompt is one."""
    config = make_project(tmp_path_factory.mktemp("plan"), model_folder())
    for name, lengths in {"train": (10, 12, 13), "eval": (11, 20)}.items():
        write_rows(config.with_name(f"{name}.jsonl"), [{"prompt": "x" * n, "limit": 1} for n in lengths])
    return lambda *overrides: read_inputs(load_config(config, ["data.chat=false", *overrides]), config.parent, "train")


@pytest.fixture(scope="module")
def supervisor(ray_cluster, read):
    with supervised(read(), False, Console()) as supervisor:
        yield supervisor


def test_rows_are_kept_up_to_the_limit_and_the_rest_are_counted(read, supervisor, capsys):
    plan = resolve(read("data.max_prompt_tokens=12"), supervisor)
    assert [len(row.prompt) for row in plan.train + plan.held_out] == plan.lengths == [10, 12, 11]
    assert (plan.longest.learner, plan.longest.engine) == (20, 20)
    shown = capsys.readouterr().out
    assert "skipped 1 of 3 prompts as over the limit of 12 tokens" in shown
    assert "eval.jsonl:2 has 20" in shown


def test_the_settings_of_evaluation_limit_only_held_out_rows(read, supervisor, capsys, monkeypatch):
    monkeypatch.setattr("verbatim.plan.ROWS_MEASURED_AT_ONCE", 2)
    plan = resolve(read("eval.max_tokens=500"), supervisor)
    assert [len(row.prompt) for row in plan.train + plan.held_out] == plan.lengths == [10, 12, 13, 11]
    assert (plan.longest.learner, plan.longest.engine) == (21, 511)
    assert "context less eval.max_tokens" in " ".join(capsys.readouterr().out.split())
    plan = resolve(read("rollout.max_tokens=500", "eval.max_tokens=8"), supervisor)
    assert plan.lengths == [10, 12, 11, 20]
    with pytest.raises(InputError, match=r"no room for a prompt .*eval\.max_tokens"):
        resolve(read("eval.max_tokens=512"), supervisor)


def test_what_the_model_does_not_see_is_told_at_start_up(read, supervisor, capsys):
    inputs = read()
    row = replace(inputs.train[0], columns={"system": "Reply in Dutch."})
    chat = replace(row, prompt=[user("a")], completion=[assistant("b"), user("c")])
    resolve(replace(inputs, train=[row], held_out=[chat]), supervisor)
    shown = " ".join(capsys.readouterr().out.split())
    assert "train.jsonl:1: the model does not see the column 'system'" in shown
    assert "the messages after the last answer that trains are left out" in shown


def test_a_folder_of_the_learners_own_is_refused(read, supervisor, monkeypatch):
    (folder := read().store.path).mkdir()
    require_shared_folder(supervisor)
    assert not list(folder.iterdir())
    wait = supervisor.wait

    def hide_the_marks(*arguments):
        """As if they were on another node's disk."""
        for mark in (marks := wait(*arguments)).values():
            mark.unlink()
        return marks

    monkeypatch.setattr(supervisor, "wait", hide_the_marks)
    with pytest.raises(InputError, match="put it on a shared volume"):
        require_shared_folder(supervisor)
