import subprocess
import sys
from pathlib import Path

import pytest

from common.config.loading import load_config
from common.errors import InputError
from tests.tiny import ROOT


def test_paths_are_relative_to_the_config_but_the_runs_folder_is_not(project):
    config = load_config(project, ["run.dir=runs/a"])
    assert config.data.train.files == [str(project.parent / "train.jsonl")]
    assert config.rewards[0].function == f"{project.parent / 'rewards.py'}:low_ids"
    assert config.run.dir == Path("runs/a")


def test_an_overridden_path_is_looked_for_in_the_current_folder_first(project, tmp_path, monkeypatch):
    (here := tmp_path / "here").mkdir()
    (here / "train.jsonl").touch()
    monkeypatch.chdir(here)
    config = load_config(project, ["data.train=train.jsonl", "data.eval=eval.jsonl"])
    assert config.data.train.files + config.data.eval.files == [f"{here}/train.jsonl", f"{project.parent}/eval.jsonl"]


def test_a_linked_file_keeps_its_name(project):
    (project.parent / "linked.jsonl").symlink_to((project.parent / "eval.jsonl").rename(project.parent / "blob"))
    assert load_config(project, ["data.eval=linked.jsonl"]).data.eval.files[0].endswith("/linked.jsonl")


def test_overrides_are_yaml_with_no_surprises(project):
    config = load_config(project, ["train.lr=1e-5", "model.lora=null", "rollout.stop=[no, 007]", "guard.probe_every=3"])
    assert (config.train.lr, config.model.lora, config.guard.probe_every) == (1e-5, None, 3)
    assert config.rollout.stop == ["no", "007"]
    config = load_config(project, ["data.system=Say # first", "model.template_options={n: 1_000}", "run.dir=~nobody-0"])
    assert (config.data.system, config.model.template_options) == ("Say # first", {"n": 1000})
    assert config.run.dir.name == "~nobody-0"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "train.step: unknown key; did you mean steps"),
        ("model.lora.r=3", "model.lora.r: unknown key; use rank, alpha, targets"),
        ("rollout.min_p=0.1", "biases the gradient"),
        ("rollout.temperature=0", "greater than or equal to 0.01"),
        ("rollout.group_size=1", "must be at least 2"),
        ("rollout.min_actors=2", "at most rollout.actors, which is 1"),
        ("rollout={actors: 2, min_actors: 1, weight_transfer: nccl}", "no actor can join later"),
        ("train.steps=true", "train.steps: expected a number"),
        ("train.loss=ppo", "use dapo, grpo"),
        ("train.max_staleness=-1", "greater than or equal to 0"),
        ("train=3", "expected a section"),
        ("train.steps", "key=value"),
        ("model.lora=", "write model.lora=null"),
        ("data.train=[train.jsonl, eval.jsonl]", "which data.eval holds out"),
        ("--train.steps=2", "no dashes"),
        ("model.name=./gone", "there is no folder"),
        ("train.steps.x=1", "not a section"),
        ("data.train=gone.jsonl", "there is no file"),
        ("rewards=[rewards.py]", "names no function"),
        ("rewards=[a.py:f, b.py:f]", "two rewards are called 'f'"),
    ],
)
def test_a_bad_override_is_named_with_its_cause(project, override, message):
    with pytest.raises(InputError, match=message) as caught:
        load_config(project, [override])
    assert override in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  name: a\n  nmae: b\n", r"c.yaml:3: model.nmae: unknown key; did you mean name"),
        ("train:\n  lr: 1\n  lr: 2\n", r"c.yaml:3: train.lr is set twice, first at .*c.yaml:2"),
        ("\ntrain: {steps: 1}\n", r"c.yaml:2: train.lr: this key is required"),
        ("a: 1\nb: [\n", r"c.yaml:3: not valid YAML"),
        ("a: {b: 1\nc: 2\n", "mapping that starts on line 1"),
        ("a: !!python/object/apply:os.getcwd []\n", r"c.yaml:1: a: a config has no use for the tag"),
        ("a: !!bool maybe", "not valid YAML"),
        ("model:\n  lora:\n", "c.yaml:2: model.lora: write {} for LoRA's defaults, or null"),
        ("a: 1\n# \u00e9", "c.yaml:2: this line is not valid UTF-8"),
        ("", "a config is a mapping"),
        ("a:\n\tb: 1\n", "c.yaml:2: .*Indent with spaces"),
        ("rollout: {num_generations: 4}", "here it is called rollout.group_size"),
        ("train: {seed: 4}", "did you mean run.seed"),
        ("train.lr: 1", "put each key under its section"),
        ("model: {revision: 1.10}", "model.revision: expected text, not 1.1; put a number in quotes"),
        ("model:\n  template_options: {think: no}", "c.yaml:2: model.template_options.think: write true, false"),
        pytest.param("#" * 70_000, "at most 64 KiB", id="large"),
        pytest.param("a: " + "[" * 40 + "]" * 40, "at most 32 deep", id="deep"),
        pytest.param("a: &a [*a]", "at most 32 deep", id="circular"),
        pytest.param(
            "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28)), "aliases", id="aliases"
        ),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text, "cp1252")
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda path: path.stem)
def test_recipes_are_valid(recipe, project):
    data = [f"data.{name}={project.parent / name}.jsonl" for name in ("train", "eval")]
    config = load_config(recipe, [*data, "model.name=any"], None)
    assert (config.implied_kind == "sft") == recipe.stem.endswith("sft")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.tensor_parallel=2"], "need vLLM"),
        (["rollout.engine=vllm", "rollout.weight_transfer=nccl"], "needs model.lora: null"),
        (["train.ranks=2", "resources.learner.gpus=0.5"], "needs a whole GPU"),
    ],
)
def test_settings_that_exclude_each_other(project, overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(project, overrides)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_as_windows_saves_it(project, encoding):
    saved = project.with_name("saved.yaml")
    saved.write_bytes(("# \u00e9\n---\n" + project.read_text() + "\nguard:\n").replace("\n", "\r\n").encode(encoding))
    assert load_config(saved) == load_config(project)


def test_the_settings_page_is_what_the_code_says():
    page = subprocess.run([sys.executable, ROOT / "scripts/settings-page"], capture_output=True, text=True, check=True)
    assert page.stdout == (ROOT / "docs/settings.md").read_text(), "run scripts/settings-page > docs/settings.md"


def command(*arguments, cwd=ROOT, flags=()):
    program = [sys.executable, *flags, "-m", "verbatim", *arguments]
    return subprocess.run(program, cwd=cwd, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["train", "gone.yaml"], 2)])
def test_help_and_config_errors_import_nothing_heavy(arguments, status):
    result = command(*arguments, flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "ray", "transformers", "pyarrow"}
    assert "Traceback" not in result.stderr


def test_a_users_module_that_hides_ours_is_reported(tmp_path):
    (tmp_path / "common.py").touch()
    result = command("train", "config.yaml", cwd=tmp_path)
    assert result.returncode == 2
    assert "common.py hides Verbatim's own package" in result.stderr
