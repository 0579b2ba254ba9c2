"""A researcher's round: train, look at each reward, compare evaluations, export good episodes, and train on them."""

import json
import re
import shutil
from statistics import fmean
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import verbatim
from common.store import RunStore
from tests.conftest import make_project
from tests.test_released import RELEASED
from tests.tiny import write_rows
from verbatim.cli import app

# The tokenizer's first 94 IDs are ASCII, so an answer that `low_ids` gives 1 is whole characters.
SETTINGS = ["rewards=[rewards.py:low_ids, rewards.py:zero]", "rollout.max_tokens=2", "train.steps=2", "eval.show=1"]


def typed(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model_folder, ray_cluster):
    config = make_project(folder := tmp_path_factory.mktemp("round"), model_folder())
    for name, count in {"train": 6, "eval": 4}.items():
        rows = [{"prompt": f"hello {name} {n}", "limit": 94, "answer": f"gold {n}"} for n in range(count)]
        write_rows(folder / f"{name}.jsonl", rows)
    printed = typed("train", config, *SETTINGS)
    return SimpleNamespace(config=config, run=folder / "run", printed=printed)


def test_each_reward_is_shown_by_itself(trained, tmp_path):
    parts = r"\(low_ids 0\.\d+, zero 0\.000\)"
    assert re.search(rf"step 2/2  reward \S+ {parts}", trained.printed)
    assert re.search(rf"held-out reward after step 0: \S+ {parts} on 4 rows", trained.printed)
    assert "held-out zero: 0.000 after step 0, 0.000 after step 2" in trained.printed
    page = verbatim.report(trained.run, RELEASED / "grpo", out=tmp_path / "report.html").read_text()
    charts = dict(re.findall(r"<figcaption>([^<(]*?) ?[<(](.*?)</figure>", page, re.DOTALL))
    for title in ("Reward: low_ids", "Entropy", "Gradient norm", "Share cut off"):
        assert all(part in charts[title] for part in ('"line c0"', '"line c1"', "grpo</small>"))
    assert ('"dots c0"' in charts["Reward: zero"], '"line c1"' in charts["Reward: zero"]) == (True, False)


def test_every_held_out_sample_is_kept_and_read(trained):
    for record in RunStore(trained.run).evaluations():
        samples = verbatim.inspect(trained.run, held_out=True, step=record["step"], limit=0)
        assert (len(samples), len(record["examples"])) == (4 * 8, 1)
        assert fmean(sample.reward for sample in samples) == pytest.approx(record["eval_reward"])
        assert all(s.answer == f"gold {s.prompt_id}" and f"hello eval {s.prompt_id}" in s.prompt for s in samples)
    shown = typed("inspect", trained.run, "--held-out", "--text", "--limit", 1)
    assert ("step 2" in shown, "| hello eval 0" in shown, "answer | gold 0" in shown) == (True, True, True)
    assert "logprob" not in shown

    group = verbatim.inspect(trained.run, flat=False, limit=8)
    mean = fmean(episode.reward for episode in group)
    assert all((episode.advantage > 0) == (episode.reward > mean) for episode in group if episode.reward != mean)
    assert f"advantage {group[0].advantage:+.3f}" in typed("inspect", trained.run, "--no-flat", "--limit", 1)


@pytest.mark.cluster
def test_stored_evaluations_compare_as_eval_does(trained, capsys):
    result = verbatim.evaluate(trained.config, SETTINGS)
    assert re.search(r"zero \(95%\).*\n.*gain.*\n *pass@1 \(zero >= 1\) +0\.0%", capsys.readouterr().out)
    sampled = result.models[1]
    assert (sampled["pass@8"], sampled["rewards/low_ids/pass@8"] > 0) == (0, True)
    assert sampled["rewards/low_ids/gain_over_first_interval"] == sampled["gain_over_first_interval"] != [0, 0]
    for pair in [
        (f"{trained.run}@0", f"{trained.run}@2"),
        (f"{result.dir}@1", trained.run),
        (f"{trained.run}@0", result.dir),
    ]:
        _, found = verbatim.compare(*pair)
        assert {"gain_over_first_interval", "rewards/zero/mean_interval"} < found.keys()
        assert all(found[name] == pytest.approx(sampled[name]) for name in found.keys() - {"model"})
    assert "warning" not in capsys.readouterr().out


def test_only_the_same_rows_are_compared(trained, tmp_path):
    released = RELEASED / "grpo" / "evals" / "001"
    _, gain = verbatim.compare(f"{released}@1", released)
    assert gain["gain_over_first_interval"] == pytest.approx([0, 0.125])  # as its summary.json says
    for names, message in [
        ((trained.run, released), "not measured on the same rows: they have 4 and 4"),
        ((trained.run,), "at least two"),
        ((trained.run, f"{trained.run}@1"), "no evaluation after step 1; it has 0, 2"),
        ((released, f"{released}@0"), "no model 0; it has 1 to 2"),
        ((RELEASED / "grpo", released), "has kept no held-out samples"),
    ]:
        with pytest.raises(verbatim.InputError, match=message):
            verbatim.compare(*names)

    other = shutil.copytree(trained.run, tmp_path / "other")
    (other / "config.yaml").write_text((other / "config.yaml").read_text().replace("weight: 1.0", "weight: 2.0"))
    write_rows(other / "eval.jsonl", [{"step": 2, "basis": "another"}])
    shown = typed("compare", trained.run, other)
    assert ("how it was sampled" in shown, "their weights" in shown) == (True, True)
    table = RunStore(other).read_archive(2, is_held_out=True)
    table = table.drop_columns("answer").append_column("answer", [["new"] * len(table)])
    RunStore(other).write_archive(2, table, is_held_out=True)
    with pytest.raises(verbatim.InputError, match="same rows"):
        verbatim.compare(trained.run, other)


@pytest.mark.cluster
def test_a_mixture_shows_each_task_and_passes_each_at_its_own_mark(trained, tmp_path, capsys):
    data = {name: str(trained.config.with_name(f"{name}.jsonl")) for name in ("train", "eval")}
    tasks = {
        "low": {"data": data, "rewards": ["rewards.py:low_ids"]},
        "easy": {"data": data, "rewards": [{"function": "rewards.py:constant", "max": 0.1}]},
    }
    settings = [*SETTINGS, "data=null", "rewards=[]", f"tasks={json.dumps(tasks)}", f"run.dir={tmp_path / 'run'}"]
    run = verbatim.train(trained.config, [*settings, "train.steps=1"]).dir
    assert re.search(r"step 1/1 .*constant 0\.100.*task easy 0\.100", capsys.readouterr().out)
    assert {e.task for e in verbatim.inspect(run, held_out=True, limit=0)} == {"low", "easy"}
    [sampled] = verbatim.evaluate(trained.config, [*settings, f"eval.models=[{run}]"]).models
    assert (sampled["tasks/easy/pass@1"], sampled["rewards/constant/pass@1"]) == (1, 1)
    assert sampled["pass@1"] == pytest.approx((1 + sampled["rewards/low_ids/pass@1"]) / 2)
    _, found = verbatim.compare(f"{run}@0", run)
    assert found["tasks/low/reward_interval"] == pytest.approx(sampled["rewards/low_ids/mean_interval"])
    assert found["tasks/easy/gain_over_first"] == 0 != found["tasks/low/gain_over_first"]
    assert "Reward: task easy" in verbatim.report(run, out=tmp_path / "report.html").read_text()


def test_sft_trains_on_the_exported_episodes(trained, tmp_path):
    out = tmp_path / "good.jsonl"
    shown = typed("export", trained.run, out, "--min", "low_ids=1", "--max", "zero=0", "--keep", "truncated")
    good = {(e.prompt, f"{e.completion}<|im_end|>") for e in verbatim.inspect(trained.run, min_reward=1, limit=0)}
    assert f"wrote {len(good)} row(s)" in shown
    assert json.loads(out.read_text().splitlines()[0])["prompt"][0]["role"] == "user"

    settings = [f"data.train={out}", "data.eval=null", "rewards=[]", f"run.dir={tmp_path / 'sft'}", "train.steps=1"]
    result = verbatim.sft(trained.config, [*settings, f"train.groups_per_step={len(good)}"])
    taught = verbatim.inspect(result.dir, limit=0)
    assert {(e.prompt, "".join(token.text for token in e.rows[0] if token.mask)) for e in taught} == good
    with pytest.raises(verbatim.InputError, match="REWARD=NUMBER"):
        typed("export", trained.run, tmp_path / "more.jsonl", "--min", "low_ids")
