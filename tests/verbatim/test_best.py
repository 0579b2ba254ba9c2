"""The best checkpoint and early stopping: on the scripted loop, and then in a whole run."""

import json
import math

import pytest

import verbatim
from common.config.loading import load_config
from common.errors import InputError
from common.store import RunStore
from tests.verbatim.test_loop import Script
from verbatim.best import Best
from verbatim.inputs import read_inputs
from verbatim.monitoring.console import Console
from verbatim.monitoring.metrics import KL


class Scored(Script):
    """It is evaluated after every step, and `scores` has each step's figure, from step 0 on."""

    def __init__(self, folder, scores, metric="eval_reward", basis="first", **settings):
        sections = {"train": {"steps": len(scores) - 1}, "run": {"keep_checkpoints": 1}, "data": {"eval": "rows.jsonl"}}
        super().__init__(folder, eval={"every": 1, "best": "reward"} | settings, **sections)
        self.scores, self.metric, self.basis = scores, metric, basis

    def evaluate(self, step):
        return {"rows": 1, "basis": self.basis, self.metric: self.scores[step]}

    def announced(self, capsys):
        Best(self.config).announce(Console())
        return capsys.readouterr().out


def test_the_best_is_saved_never_pruned_and_named(tmp_path, capsys):
    script = Scored(tmp_path, [0, 1, 3, 3, None, math.nan, 2]).run()
    assert [event for event in script.events if event.startswith("save")] == ["save 1", "save 2", "save 6"]
    assert (script.store.checkpoint_steps(), script.store.best) == ([2, 6], script.store.checkpoint(2))
    assert json.loads((tmp_path / "best.json").read_text()) == {"step": 2, "metric": "eval_reward", "value": 3}
    assert f"best: {script.store.checkpoint(2)} (eval_reward 3 after step 2)" in script.announced(capsys)


@pytest.mark.parametrize("best", ["reward", None])
def test_a_resume_keeps_it_even_without_the_setting(tmp_path, best):
    Scored(tmp_path, [0, 3, 1]).run()
    store = Scored(tmp_path, [0, 3, 1, 2], best=best).run().store
    assert (store.checkpoint_steps(), store.best) == ([1, 3], store.checkpoint(1))


@pytest.mark.parametrize(
    ("name", "metric", "step"),
    [
        ("reward", "eval_reward", 1),
        ("-reward", "eval_reward", 2),
        ("loss", "eval_loss", 2),
        ("-eval_loss", "eval_loss", 2),
        (KL, f"eval_{KL}", 2),
        ("eval_rewards/kl/mean", "eval_rewards/kl/mean", 1),
        ("eval_glossary_terms", "eval_glossary_terms", 1),
    ],
)
def test_which_way_is_better(tmp_path, name, metric, step):
    store = Scored(tmp_path, [2, 3, 1, 2], metric, best=name).run().store
    assert store.best == store.checkpoint(step)


def test_patience_counts_evaluations_in_a_row_and_across_a_resume(tmp_path, capsys):
    scores = [0, 2, 1, 3, 1, 3, 4]
    Scored(tmp_path, scores[:5], patience=2).run()
    stopped = Scored(tmp_path, scores, patience=2).run()
    assert (stopped.logged()[-1], stopped.store.checkpoint_steps(), stopped.events[-1]) == (5, [3, 5], "finish")
    assert "stopped after step 5, as eval_reward has not improved in 2 evaluation(s)" in capsys.readouterr().out
    assert Scored(tmp_path, scores, patience=2).run().events == ["finish"]
    assert Scored(tmp_path, scores, patience=3).run().store.checkpoint_steps() == [6]


def test_evaluations_of_other_rows_are_not_compared(tmp_path):
    Scored(tmp_path, [0, 9, 1]).run()
    store = Scored(tmp_path, [0, 9, 1, 2, 1], basis="second", patience=2).run().store
    assert (store.checkpoint_steps(), store.best) == ([3, 4], store.checkpoint(3))


def test_it_says_when_nothing_beat_the_start(tmp_path, capsys):
    script = Scored(tmp_path, [2, 1, 2]).run()
    assert "best: the start, on which no checkpoint has improved" in script.announced(capsys)
    assert script.store.best is None
    script.store.start.mkdir()
    assert script.store.best == script.store.start


def test_it_says_when_it_was_set_too_late_to_keep_the_best(tmp_path, capsys):
    Scored(tmp_path, [0, 9, 1], best=None).run()
    script = Scored(tmp_path, [0, 9, 1, 2, 1]).run()
    assert script.store.best == script.store.checkpoint(3)
    assert "9 after step 1 was the best evaluation, but this run has no checkpoint" in script.announced(capsys)


def test_a_metric_that_the_first_evaluation_lacks_is_refused_before_any_step(tmp_path):
    script = Scored(tmp_path, [0, 1], best="eval_rewrad")
    with pytest.raises(InputError, match="has no 'eval_rewrad'; it has eval_reward"):
        script.run()
    assert script.events == []


@pytest.fixture
def answers(project):
    """The overrides for SFT, whose held-out answer is not the one that it learns."""
    for name, answer in {"train": "aaaaaaaa", "eval": "aaaz"}.items():
        project.with_name(f"{name}.jsonl").write_text(json.dumps({"prompt": "hello", "completion": answer}) + "\n")
    return ["rewards=[]"]


@pytest.mark.parametrize(("kind", "name"), [("train", "lowids"), ("train", "loss"), ("sft", "eval_reward")])
def test_a_name_that_cannot_be_measured_is_refused_at_once(project, answers, kind, name):
    with pytest.raises(InputError, match=f"measures no '{name}'; use {'loss' if kind == 'sft' else 'reward, low_ids'}"):
        getattr(verbatim, kind)(project, [f"eval.best={name}", *(answers if kind == "sft" else [])])
    assert not project.with_name("run").exists()


def test_a_reward_is_named_by_its_own_name(project):
    inputs = read_inputs(load_config(project, ["eval.best=low_ids"]), project.parent, "train")
    (best := Best(inputs.config)).require_possible(inputs)
    inputs.store.path.mkdir()
    for step, (total, own) in enumerate([(0, 0), (1, 2), (2, 1)]):
        inputs.store.record_evaluation({"step": step, "eval_reward": total, "eval_rewards/low_ids/mean": own})
        inputs.store.checkpoint(step).mkdir(parents=True)
    assert [best.is_at(step) for step in (1, 2)] == [True, False]


@pytest.mark.cluster
def test_sft_stops_when_it_overfits_and_only_its_fork_goes_on(project, answers, ray_cluster, capsys):
    settings = [*answers, "train.steps=40", "eval={every: 1, best: loss, patience: 2}", "run.keep_checkpoints=1"]
    result = verbatim.sft(project, settings)
    losses, store = [record["eval_loss"] for record in result.evaluations], RunStore(result.dir)
    step = losses.index(min(losses))
    assert 0 < step < 38
    assert (store.checkpoint_steps(), store.best) == ([step, step + 2], store.checkpoint(step))
    assert f"best: {store.best}" in capsys.readouterr().out

    assert verbatim.sft(project, settings).metrics == result.metrics
    printed = capsys.readouterr().out
    assert f"stopped early after step {step + 2}" in printed
    assert "starting Ray" not in printed

    fork = verbatim.sft(project, [*settings, f"run.fork={result.dir}", f"run.dir={project.with_name('fork')}"])
    assert len(fork.metrics) >= step + 4
