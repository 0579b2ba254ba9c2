"""What a release stored still resumes, merges and reads. See tests/released/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import verbatim
from common.config.loading import load_config
from common.errors import InputError
from common.store import RunStore
from tests.later_release import LaterConfig
from tests.tiny import ANSWER, TAGS
from verbatim.identity import flattened, resumed_step
from verbatim.inputs import read_inputs

RELEASED = Path(__file__).with_name("released") / "31b3a3d"
WRITTEN_IN = "/tmp/verbatim-example"
COMMANDS = {"sft": "sft", "grpo": "train", "distill": "distill"}
MEASURED = "time/", "memory/", "step_time", "sampled_tokens_per_second", "sampling/"  # they differ between two tries


@pytest.fixture
def home(tmp_path):
    """A copy, with the paths in each config.yaml brought up to date as a user who moved it would."""
    home = shutil.copytree(RELEASED, tmp_path / "moved")
    for path in home.glob("*/config.yaml"):
        path.write_text(path.read_text().replace(WRITTEN_IN, str(home)))
    return home


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr("common.config.loading.Config", LaterConfig)


def moved_base(home, run):
    """The adapter that GRPO started from names its base's old place."""
    return [f"model.base={home / 'base'}"] if run == "grpo" else []


def weights(run, step):
    [path] = RunStore(run).checkpoint(step).glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(path).items())])


def assert_same_figures(found, released):
    """Every figure that the release gave is still there, with the same value."""
    figures = dict(flattened(found))
    for name, value in flattened(released):
        assert name in figures
        if name.endswith("frac_identical_groups") and figures[name] is None:  # with one sample, the release said 1
            assert value == 1
            continue
        assert name.startswith(MEASURED) or figures[name] == pytest.approx(value, abs=1e-4), name


@pytest.mark.parametrize("run", COMMANDS)
def test_a_run_resumes_after_settings_were_added_and_takes_the_release_s_own_step(
    home, run, ray_cluster, later_release
):
    shutil.rmtree(RunStore(home / run).checkpoint(3))
    result = getattr(verbatim, COMMANDS[run])(home / run / "config.yaml", moved_base(home, run))
    assert yaml.safe_load((home / run / "config.yaml").read_text())["train"]["steps_per_batch"] == 1
    *kept, last = RunStore(RELEASED / run).metrics()
    assert result.metrics[:-1] == kept
    assert_same_figures(result.metrics[-1], last)
    # The optimiser's state and the KL term's reference were read too, or the update would be another.
    before, expected = weights(RELEASED / run, 2), weights(RELEASED / run, 3)
    assert (weights(home / run, 3) - expected).norm() < 0.01 * (expected - before).norm()


@pytest.mark.parametrize("run", COMMANDS)
def test_a_stored_config_keeps_every_value_and_is_the_same_run(home, run):
    path = home / run / "config.yaml"
    config = load_config(path, [*moved_base(home, run), "train.steps=4"], COMMANDS[run])
    assert resumed_step(read_inputs(config, path.parent, COMMANDS[run])) == 3
    stored, loaded = yaml.safe_load(path.read_text()), load_config(path, [], COMMANDS[run]).model_dump(mode="json")
    for old, new in [(stored | {"rewards": None}, loaded), *zip(stored["rewards"], loaded["rewards"], strict=True)]:
        assert [item for item in flattened(old) if item not in flattened(new | {"rewards": None})] == []


@pytest.mark.parametrize("run", COMMANDS)
def test_a_run_is_refused_if_a_new_setting_has_another_value(home, run, later_release):
    with pytest.raises(InputError, match=r"settings\.\n  train\.steps_per_batch: was 1, is now 2\nChoose"):
        getattr(verbatim, COMMANDS[run])(
            home / run / "config.yaml", [*moved_base(home, run), "train.steps_per_batch=2"]
        )


@pytest.mark.parametrize("run", COMMANDS)
def test_a_merged_checkpoint_gives_the_logprobs_that_the_release_recorded(home, run):
    """The third step was sampled from the second checkpoint. SFT samples nothing, but GRPO's first step is its last."""
    sampler, step, checkpoint = ("grpo", 1, 3) if run == "sft" else (run, 3, 2)
    base = None if run == "distill" else home / "base"
    merged = verbatim.merge(RunStore(home / run).checkpoint(checkpoint), home / "merged", base=base).dir
    model = AutoModelForCausalLM.from_pretrained(merged)
    episodes = verbatim.inspect(home / sampler, step=step, limit=0)
    assert len(episodes) == 8
    for [row] in (episode.rows for episode in episodes):
        logprobs = model(torch.tensor([[token.id for token in row]])).logits[0].detach().log_softmax(-1)
        found = [float(logprobs[place - 1, token.id]) for place, token in enumerate(row) if token.mask]
        assert found == pytest.approx([token.logprob for token in row if token.mask], abs=1e-4)
    assert AutoTokenizer.from_pretrained(merged).get_vocab() == verbatim.load_tokenizer(home / run).get_vocab()


def test_tags_and_a_teacher_s_scores_are_read(home):
    for source in (home / "sft", home / "grpo", RunStore(home / "grpo").checkpoint(3)):
        tokenizer = verbatim.load_tokenizer(source)
        assert tokenizer.decode(tokenizer.encode(ANSWER), skip_special_tokens=True) == ANSWER
        assert [len(tokenizer.encode(tag)) for tag in TAGS] == [1] * 4
    [row] = verbatim.inspect(home / "sft", limit=1)[0].rows
    assert "".join(token.text for token in row if token.mask) == f"{ANSWER}<|im_end|>"
    assert [token.text for token in row if token.is_tag] == TAGS
    rewards = [episode.rewards["low_ids"] for episode in verbatim.inspect(home / "grpo", step=3, limit=0)]
    assert sum(rewards) / 8 == pytest.approx(RunStore(home / "grpo").metrics()[-1]["reward"])
    [row] = verbatim.inspect(home / "distill", limit=1)[0].rows
    scores = [token.teacher_logprob for token in row if token.chunk == 1]
    assert scores
    assert max(scores) < 0


def test_one_report_shows_them_all(home):
    page = verbatim.report(*(home / run for run in COMMANDS), out=home / "report.html").read_text()
    for text in ("train.kl_coef", "teacher.name", "4.102 at step 3", "0.199 at step 3"):
        assert text in page


def test_an_evaluation_is_repeated_beside_the_stored_one(home, ray_cluster):
    run, stored = home / "grpo", RELEASED / "grpo" / "evals" / "001"
    overrides = [*moved_base(home, "grpo"), "eval.samples=2", "eval.temperature=1", f"eval.models=[{run}]"]
    result = verbatim.evaluate(run / "config.yaml", overrides)
    assert result.dir == run / "evals" / "002"

    def read(folder):
        summary = json.loads((folder / "summary.json").read_text().replace(WRITTEN_IN, str(home)))
        rows = map(json.loads, (folder / "rows.jsonl").read_text().replace(WRITTEN_IN, str(home)).splitlines())
        return summary, [row for row in rows if row["model"] == str(RunStore(run).checkpoint(3))]

    (summary, rows), (old_summary, old_rows) = read(result.dir), read(stored)
    assert summary.keys() >= old_summary.keys()
    assert len(old_rows) == 8
    assert [{key: row[key] for key in old_rows[0]} for row in rows] == old_rows
    first, second = old_summary["models"]
    assert_same_figures(summary["models"][0], {key: second[key] for key in first})  # less what compares the two
