"""Does what the README and the tutorial tell a reader to do, on a small random model, and follows every link.

A block is a file if the sentence before it ends in that file's name and a colon. Any other must be shell or Python.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

import verbatim
from common.config.loading import load_config
from tests.tiny import ROOT
from verbatim.cli import app

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
TRAINING = "train", "sft", "distill"
# A random model earns no reward, which would stop a run.
BRIEFLY = ["train.steps=2", "guard.dead_signal=warn", "scoring.workers=1", "metrics.port=null"]
NOT_RUN = {
    "scripts/setup && source .venv/bin/activate": "it installs",
    "scripts/setup vllm": "it installs",
    "scripts/test": "it runs this test",
    "verbatim doctor": "it starts a Ray of its own, and has its own tests",
    "verbatim train config.yaml train.ranks=8 rollout.actors=2 rollout.tensor_parallel=4": "it needs 16 GPUs",
}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None

    @property
    def commands(self):
        lines = self.text.splitlines() if self.language == "sh" else []
        return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def blocks_of(page):
    text = (ROOT / page).read_text()
    found = []
    for match in FENCE.finditer(text):
        name = re.search(r"`([\w.]+\.\w+)`:\s*\Z", text[: match.start()])
        found.append(Block(match[1], match[2], name and name[1]))
    assert 2 * len(found) == len(re.findall(r"^\s*(```|~~~)", text, re.MULTILINE)), f"{page}: a block was missed"
    return found


class Reader:
    """Works in the current folder, and keeps what each command printed."""

    def __init__(self, model):
        self._model = str(model)
        self.printed = {}

    def follow(self, blocks):
        for block in blocks:
            if block.file:
                Path(block.file).write_text(block.text.replace(MODEL, self._model))
            elif block.language == "python":
                exec(block.text, {})
            else:
                assert block.language == "sh", f"this block is neither a file nor code to run:\n{block.text}"
                for command in block.commands:
                    self._type(command)

    def _type(self, command):
        program, *arguments = shlex.split(command)
        if program != "verbatim":
            assert command in NOT_RUN, f"run `{command}`, or say in NOT_RUN why it cannot be"
            assert (ROOT / program).is_file()
            return
        name, config = arguments[0], None
        if name in (*TRAINING, "eval", "check"):  # as it is written, before our overrides can hide a mistake
            overrides = [argument for argument in arguments[2:] if "=" in argument]
            config = load_config(arguments[1], overrides, None if name == "check" else name)
        if command in NOT_RUN:
            arguments.append("--help")
        elif config:
            arguments += BRIEFLY
        elif name == "init":
            arguments += ["--model", self._model]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
        self.printed[command] = result.output
        if name in TRAINING and command not in NOT_RUN:
            steps = [json.loads(line) for line in (config.run.dir / "metrics.jsonl").read_text().splitlines()]
            assert len(steps) == 2
            assert not any(step.get("frac_unscored") for step in steps), f"a reward failed:\n{result.output}"


@pytest.fixture
def reader(ray_cluster, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader(model_folder())


def reward_of(name, answers, **columns):
    """A random model never gives a right answer, so a run alone cannot show that one is rewarded."""
    exec(Path("rewards.py").read_text(), functions := {})
    completions = [[{"role": "assistant", "content": answer}] for answer in answers]
    return functions[name](completions=completions, **{key: [value] * len(answers) for key, value in columns.items()})


def test_the_readme(reader):
    reader.follow(block for block in blocks_of("docs/tags.md") if block.file)  # the README sends its reader for these
    reader.follow(blocks_of("README.md"))

    assert Path("report.html").exists()
    assert reward_of("mentions_answer", ["It is Lima.", "Oslo"], answer="Lima") == [1, 0]
    assert "<answer>" in verbatim.load_tokenizer("runs/merged").get_added_vocab()


@pytest.mark.cluster
def test_the_tutorial(reader):
    reader.follow(blocks_of("docs/tutorial.md"))

    answers = ["Billing.", "Ask billing", "shipping", "billing or shipping", ""]
    assert reward_of("right_team", answers, team="billing") == [1, 0.75, 0, 0, 0]
    printed = {command.split()[1]: output for command, output in reader.printed.items()}
    assert all(re.search(rf"^{part} ", printed["check"], re.MULTILINE) for part in ("data", "tokens", "rewards"))
    assert re.search(r"reward .* flat .* length .* cut .* gap ", printed["train"])
    assert "gain over model 1" in printed["eval"]
    assert "episode 0" in printed["inspect"]


@pytest.mark.cluster
def test_the_manual_s_agent(reader):
    reader.follow(block for block in blocks_of("docs/agents.md") if block.file)
    Path("train.jsonl").write_text('{"prompt": "Name a letter.", "answer": "a"}')
    [step] = verbatim.train("config.yaml", [*BRIEFLY, "train.steps=1", "train.groups_per_step=2"]).metrics
    assert (step["episodes/rows"], step["episodes/frac_spliced"], step["frac_unscored"]) == (1, 1, 0)
    assert step["episodes/turns"] > 1


def test_every_excuse_is_for_a_command_that_is_there():
    pages = "README.md", "docs/tutorial.md"
    assert set(NOT_RUN) <= {command for page in pages for block in blocks_of(page) for command in block.commands}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_the_configs_in_the_manual_have_valid_keys(page):
    rest = {"model": {"name": MODEL}, "data": {"train": "x.csv"}, "train": {"steps": 1, "lr": 1}, "run": {"dir": "x"}}
    for language, text in FENCE.findall(page.read_text()):
        if language == "yaml":
            own = yaml.safe_load(text)
            # The files are looked for only once every key has passed.
            with pytest.raises(verbatim.InputError, match="there is no file"):
                load_config(rest | ({"data": None} if "tasks" in own else {}) | own, kind=None)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_leads_somewhere():
    folders = [folder for folder in ROOT.iterdir() if folder.is_dir() and folder.name[0] != "."]
    broken = []
    for page in [*ROOT.glob("*.md"), *(page for folder in folders for page in folder.rglob("*.md"))]:
        if page.relative_to(ROOT).parts[0] in ("runs", "demo", "build", "dist"):  # what git ignores
            continue
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken
