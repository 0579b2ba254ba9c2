"""Whole runs whose rows, environments and agents have images."""

import json
import re

import pyarrow.parquet as pq
import pytest
import yaml

import verbatim
from common.errors import InputError
from common.images import ImageFile
from tests.actors.test_engines import GAP
from tests.conftest import make_project
from tests.seeing import noise
from tests.tiny import write_rows
from verbatim.commands.viewing import terminal

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("ray_cluster")]

SMALL = ["train.steps=2", "train.groups_per_step=2", "rollout.group_size=3", "rollout.max_tokens=4", "eval.samples=2"]
SMALL += ["rewards=[looking.py:widths]"]


@pytest.fixture
def pictured(tmp_path, seeing_folder):
    config = make_project(tmp_path, seeing_folder("qwen3_vl"))
    rows = [{"prompt": "what?", "completion": "that", "image": f"{width}.png"} for width in (16, 32, 48)]
    for seed, row in enumerate(rows):
        noise(seed, int(row["image"][:2])).save(tmp_path / row["image"])
    write_rows(tmp_path / "train.jsonl", rows)
    write_rows(tmp_path / "eval.jsonl", [rows[0], {"prompt": "and without?", "completion": "this"}])
    return config


def largest_gap(result):
    return max(step["sampling/sampling_logp_difference/max"] or 0 for step in result.metrics)


def test_sft_then_grpo_then_evaluation_and_what_they_show(pictured, tmp_path, capsys, monkeypatch):
    taught = verbatim.sft(pictured, [*SMALL, "rewards=[]", "train.steps=30", f"run.dir={tmp_path / 'sft'}"])
    assert taught.metrics[-1]["loss"] < taught.metrics[0]["loss"] / 2
    settings = [*SMALL, f"model.name={taught.dir}", "rollout.max_tokens=6", "rollout.temperature=0.2", "train.lr=1e-4"]
    settings += ["guard.dead_signal=warn"]  # it has learned its answer by heart, which can be exported
    result = verbatim.train(pictured, settings)
    assert largest_gap(result) < GAP and all(step["trained_tokens"] for step in result.metrics)

    table = pq.read_table(result.dir / "trajectories/step-000001.parquet")
    assert "pixels" not in table.column_names
    assert [len(files or ()) for files in table["image_files"].to_pylist()] == [1, 0, 0] * 2
    for episode in verbatim.inspect(result.dir, limit=0):
        [image] = episode.images
        assert ImageFile.of(image.url).read() == (tmp_path / f"{episode.extras['width']}.png").read_bytes()
        assert f"<|vision_start|>{image.mark}<|vision_end|>what?" in episode.prompt
    held_out = verbatim.inspect(result.dir, held_out=True)
    assert [len(episode.images) for episode in held_out] == [1, 1, 0, 0]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    terminal.show(held_out, False, True)
    shown = capsys.readouterr().out
    assert f"{held_out[0].images[0].mark} 16 x 24, 6 tokens" in shown and shown.count("\u2580") == 16 * 12
    page = verbatim.report(result.dir, out=tmp_path / "report.html").read_text()
    assert len(json.loads(re.search('id="images">(.*?)</script>', page)[1])) == 3

    exported = verbatim.export(result.dir, tmp_path / "rows.jsonl")
    assert exported.rows and exported.path.read_text().count("data:image/png") == exported.rows
    assert verbatim.evaluate(pictured, [*settings, f"eval.models=[{result.dir}]"]).models[0]["rows"] == 2
    noise(9).save(tmp_path / "32.png")
    with pytest.raises(InputError, match=r"data\.images: was"):
        verbatim.train(pictured, settings)


def test_a_run_whose_images_go_missing_says_so_and_keeps_its_steps(pictured, tmp_path):
    config = yaml.safe_load(pictured.read_text())
    config["data"] = {"train": str(tmp_path / "train.jsonl"), "chat": True}
    config |= {"rewards": [], "callbacks": [lambda metrics: [path.unlink() for path in tmp_path.glob("*.png")]]}
    with pytest.raises(InputError, match=r"there is no image .*\.png"):
        verbatim.sft(config)
    assert (tmp_path / "run/checkpoints/step-000001/manifest.json").exists()


def test_an_environment_answers_with_images(pictured):
    settings = ["environment=looking.py:Mirror", "episode={max_turns: 2, max_reply_tokens: 12, max_tokens: 200}"]
    result = verbatim.train(pictured, [*SMALL, *settings, "data.eval=null", "train.steps=1"])
    assert 0 < largest_gap(result) < GAP
    for episode in verbatim.inspect(result.dir, limit=0):
        own, red, turned = episode.images
        assert (red.size, turned.size, len(episode.rows)) == ((16, 16), own.size[::-1], 1)
        assert f"Turned:<|vision_start|>{turned.mark}<|vision_end|>xxxxx\n[cut" in episode.completion


def test_an_agent_sends_images_and_no_url_of_its_is_fetched(pictured):
    result = verbatim.train(pictured, [*SMALL, "agent=looking.py:agent", "data.eval=null", "train.steps=1"])
    assert 0 < largest_gap(result) < GAP
    for episode in verbatim.inspect(result.dir, limit=0):
        assert (episode.rewards["agent"], episode.images[1].size, len(episode.rows)) == (1, (16, 40), 1)
