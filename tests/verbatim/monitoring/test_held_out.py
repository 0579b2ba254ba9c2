import shutil

import pytest
import yaml

import verbatim
from common.config.loading import load_config
from verbatim.inputs import read_inputs
from verbatim.monitoring.held_out import basis, comparable, fall

WEIGHTS = {"format": 1, "answer": 1, "length": -0.5}


def evaluation(step, form, answer, length=0.0, spread=0.4, rows=48):
    means = {"format": form, "answer": answer, "length": length}
    record = {"step": step, "rows": rows, "eval_reward": form + answer - length / 2, "eval_reward_std": spread}
    return record | {f"eval_rewards/{name}/mean": mean for name, mean in means.items()}


@pytest.mark.parametrize(
    ("now", "said"),
    [
        (evaluation(4, 0, 0.27), "from 1 after step 0 to 0.27, most of all in format (0.8 to 0)"),
        (evaluation(4, 0.8, 0.1, length=1), "most of all in length (0 to 1)"),
        (evaluation(4, 0.7, 0.2), None),
        (evaluation(4, 0.5, 0.2, rows=3), None),  # it may be chance
        (evaluation(4, 1, 0.5), None),
        (evaluation(4, 0, 0) | {"eval_reward": None}, None),
    ],
)
def test_a_clear_fall_is_told_with_the_reward_that_fell(now, said):
    warning = fall(evaluation(0, 0.8, 0.2), now, WEIGHTS)
    assert said in warning if said else warning is None


def test_the_basis_does_not_depend_on_the_order_of_a_set(project):
    def basis_with(allowed):
        rows = [{"prompt": "a", "limit": 1, "allowed": allowed}]
        settings = yaml.safe_load(project.read_text()) | {"data": {"train": rows, "eval": rows}, "rewards": [len]}
        return basis(read_inputs(load_config(settings), project.parent, "train"))

    assert list({0, 8}) != list({8, 0})
    assert basis_with({0, 8}) == basis_with({8, 0}) != basis_with({0})


def test_released_records_are_compared_by_their_rows():
    records = [{"rows": 4}, {"rows": 2}, {"rows": 2, "basis": "a"}, {"rows": 2, "basis": "b"}]
    assert comparable(records) == [records[1], records[3]]


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.cluster
def test_a_run_tells_of_a_fall_and_compares_only_like_with_like(project, tmp_path, capsys):
    falling = "def score(completion_ids, trainer_state, **_):\n"
    falling += "    return [1 / (1 + trainer_state.global_step) + ids[0] / 9999 for ids in completion_ids]"
    (tmp_path / "falling.py").write_text(falling)
    settings = ["rewards=[falling.py:score]", "eval.samples=1"]
    first = verbatim.train(project, [*settings, "train.steps=1"])
    assert "warning: held-out reward has fallen from 1.0" in capsys.readouterr().out
    assert first.evaluations[0]["eval_completions/frac_identical_groups"] is None

    verbatim.train(project, [*settings, "train.steps=2", "eval.max_rows=2"])
    shown = capsys.readouterr().out
    assert "not compared, as its rows or settings differ: the evaluation after step 0, 1" in shown
    assert "held-out reward: " not in shown
    assert "has fallen" not in shown
    page = verbatim.report(first.dir, out=tmp_path / "report.html").read_text()
    assert ("at step 2" in page, "at step 0" in page, "evaluations left out" in page) == (True, False, True)

    # A later stage outlives the checkpoint that it started from.
    later = [f"model.name={first.dir}", f"run.dir={tmp_path / 'later'}", "train.steps=1"]
    result = verbatim.train(project, later)
    shutil.rmtree(first.dir)
    assert len(verbatim.train(result.dir / "config.yaml", ["train.steps=2"]).metrics) == 2
    assert len(verbatim.train(project, [*later, "train.steps=2"]).metrics) == 2
    compared = verbatim.evaluate(result.dir / "config.yaml").models
    assert [model["model"] for model in compared] == [str(result.dir / n) for n in ("start", "checkpoints/step-000002")]
    assert compared[0]["reward"] == pytest.approx(result.evaluations[0]["eval_reward"])
