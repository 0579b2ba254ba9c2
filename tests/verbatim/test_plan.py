"""What start-up resolves and checks before any weights load."""

import pytest

from common.config.loading import load_config
from common.errors import InputError
from tests.conftest import make_project
from tests.tiny import write_rows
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


@pytest.mark.parametrize(
    ("setting", "longest"), [("data.max_prompt_tokens=12", (20, 20)), ("eval.max_tokens=500", (20, 512))]
)
def test_rows_are_kept_up_to_the_limit_and_the_rest_are_counted(read, supervisor, capsys, setting, longest):
    plan = resolve(read(setting), supervisor)
    assert [len(row.prompt) for row in plan.train + plan.held_out] == plan.lengths == [10, 12, 11]
    assert (plan.longest.learner, plan.longest.engine) == longest
    shown = capsys.readouterr().out
    assert "skipped 1 of 3 prompts as over the limit of 12 tokens" in shown
    assert "eval.jsonl:2 has 20" in shown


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
