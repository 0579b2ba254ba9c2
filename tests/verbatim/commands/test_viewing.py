import json
import os
import re
import shutil
from html import unescape

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import verbatim
from benchmarks.report import episodes_of, write_run
from common.groups import GroupId
from common.store import RunStore
from common.tokenizer.tokenizer import Tokenizer
from common.trajectory import Episode, Group, Turn, to_sequences, to_table
from tests.programs import call
from tests.tiny import freeze, make_config, make_row, write_rows, write_tokenizer
from verbatim.cli import app
from verbatim.commands.viewing.charts import curves

HOSTILE = "</script><img src=x onerror=\"document.title='owned'\">\x1b[2J\u202e[red]"


@pytest.fixture(scope="module")
def run(tmp_path_factory, model_folder):
    """Two steps, each with a flat group and one that has drift, a tag, half a character and hostile text."""
    folder = tmp_path_factory.mktemp("runs") / "<b>one"
    (folder / "trajectories").mkdir(parents=True)
    frozen = freeze(make_config(model_folder(), model={"tags": ["<mod>"]}).model)
    encode = Tokenizer(frozen).encode
    drifting = [*encode("<mod>"), *encode("a"), *encode("b"), *encode(" 你"), encode("好")[0]]
    answers = [[(encode("same"), 0.5), (encode("too"), 0.5)], [(drifting, 1.0), (encode(HOSTILE), 0.0), ([5], None)]]
    for step in (1, 2):
        tables = []
        for slot, group in enumerate(answers):
            episodes = tuple(
                Episode(
                    (make_row(encode("a long prompt"), ids, version=step - 1),), reward, reward_values={"r": reward}
                )
                for ids, reward in group
            )
            tables.append(to_table(Group(GroupId(step, slot), slot, episodes), frozen.fingerprint))
        pq.write_table(pa.concat_tables(tables), RunStore(folder).archive(step))
    write_tokenizer(frozen, folder)
    (folder / "run.json").write_text("{}")
    (folder / "config.yaml").write_text(json.dumps({"model": {"name": HOSTILE}, "train": {"loss": "dapo"}}))
    figures = {"reward_variance_within_groups": 0, "frac_reward_zero_std": 0.5, "time/learner": 1, "time/waiting": 2}
    gaps = {1: None, 2: 1e-6}
    steps = [{"step": n, "reward": -n, "sampling/sampling_logp_difference/mean": gaps[n], **figures} for n in gaps]
    write_rows(folder / "metrics.jsonl", steps)
    write_rows(folder / "eval.jsonl", [{"step": 0, "eval_reward": 0.25}, {"step": 2, "eval_reward": 0.75}])
    return folder


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        ({"limit": 3}, "2-0-0/0 2-0-0/1 2-1-0/0"),
        ({"step": "1:2", "flat": True}, "1-0-0/0 1-0-0/1 2-0-0/0 2-0-0/1"),
        ({"step": 1, "flat": False, "max_reward": 0.5}, "1-1-0/1"),
        ({"group": "1-1", "min_reward": 0}, "1-1-0/0 1-1-0/1"),
        ({"unscored": True, "limit": 0}, "2-1-0/2 1-1-0/2"),
        ({"drifted": True, "step": 2}, "2-1-0/0"),
    ],
)
def test_filters(run, wanted, found):
    assert " ".join(f"{e.group}/{e.episode}" for e in verbatim.inspect(run, **wanted)) == found


def test_the_terminal_marks_tokens_and_obeys_none(run):
    shown = CliRunner().invoke(app, ["inspect", str(run), "--group", "2-1"], catch_exceptions=False).output
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert '13 270 1 -1.000 1 "<mod>" tag' in lines
    assert '14 64 1 -1.000 1 "a" drift to [256]' in lines
    assert any('"\\xe5" drift to' in line for line in lines)
    assert any(line.endswith('"\\xa0" completes "你"') for line in lines)
    assert "\x1b" not in shown and "\u202e" not in shown and '"\\x1b"' in shown


@pytest.fixture
def branched(tmp_path, frozen):
    """An agent's episode of five turns in three branches. The first has two turns, and so has the second."""
    encode, turns = Tokenizer(frozen).encode, []
    for context, said in [("Q:", "1"), ("Q:1 R:", "2"), ("Q:1 S:", "3"), ("Q:1 S:3 T:", "4"), ("Q:1 S:3 U:", "5")]:
        columns = {"logprobs": np.float32([-1]), "policy_versions": np.int32([0])}
        turns.append(Turn(encode(context), encode(said), columns))
    transcript = json.dumps({"breaks": [None, None, "a tool's reply changed", None, HOSTILE]})
    extras = {"agent_error": f"{'a frame ' * 80}\nKeyError: 'x'"}
    group = Group(GroupId(1, 0), 0, (Episode(to_sequences(turns), extras=extras, transcript=transcript),))
    (store := RunStore(tmp_path / "branched")).write_identity({})
    store.write_archive(1, to_table(group, frozen.fingerprint))
    write_tokenizer(frozen, store.path)
    return store.path


def test_each_branch_says_what_it_shares_and_why_it_began(run, branched, tmp_path):
    def shown(*options):
        return CliRunner().invoke(app, ["inspect", str(branched), *options], catch_exceptions=False).output

    assert json.loads(shown("--json"))["branches"] == [
        {"number": 1, "parent": None, "shared": 0, "cause": None},
        {"number": 2, "parent": 1, "shared": 4, "cause": "a tool's reply changed"},
        {"number": 3, "parent": 2, "shared": 8, "cause": HOSTILE},
    ]
    second = "branch 2, which shares its first 4 tokens with branch 1: a tool's reply changed"
    assert f"branch 1\nprompt | Q:\n  text | 1 R:2\n{second}\nprompt | S:\n  text | 3 T:4\n" in shown("--text")
    assert f"{second}\n  text | 3 T:4\n    at " in shown() and "| KeyError: 'x'" in shown() and "\x1b" not in shown()
    assert not any(episode.branches for episode in verbatim.inspect(run))

    [whole] = episodes_of(page := verbatim.report(branched, out=tmp_path / "a.html"))
    assert whole["branches"][:2] == ["branch 1", second] and "<img" not in page.read_text()
    [cut] = episodes_of(verbatim.report(branched, out=page, tokens=8))
    assert cut["branches"] == whole["branches"][::2]


def test_a_curve_breaks_where_a_step_has_no_value():
    steps = [{"step": step, "reward": None if step == 3 else 1} for step in range(1, 7)]
    assert [len(mark.points) for mark in curves([(steps, [])])[0].marks] == [2, 3]


def test_mistakes_are_named_and_no_file_is_lost(run, tmp_path):
    for wanted, message in [({"step": 9}, "it has 1 to 2"), ({"step": "x"}, "5:10"), ({"group": "3"}, "STEP-SLOT")]:
        with pytest.raises(verbatim.InputError, match=message):
            verbatim.inspect(run, **wanted)
    with pytest.raises(verbatim.InputError, match="not a run's folder"):
        verbatim.report(tmp_path)
    with pytest.raises(verbatim.InputError, match="not a report"):
        verbatim.report(run, out=run / "metrics.jsonl")
    pages = [verbatim.report(run, out=tmp_path / "a.html", tokens=tokens).read_text() for tokens in (0, 1000)]
    assert len(pages[0]) < len(pages[1])
    assert "<img" not in pages[1] and "<b>one" not in pages[1] and not re.search("https?:", pages[1])


@pytest.mark.parametrize(
    ("steps", "episodes", "rows", "length"),
    [(3, 2, 1, 50_000), (30, 2, 40, 500), (13, 4, 1, 240), (1, 600, 1, 6)],
    ids=["long", "many rows", "near a step's share", "short"],
)
def test_the_page_keeps_to_its_budget(tmp_path, frozen, steps, episodes, rows, length):
    write_run(tmp_path, frozen, steps, episodes, rows, length)
    for budget in (5, 3000):
        shown = episodes_of(verbatim.report(tmp_path, out=tmp_path / "a.html", tokens=budget))
        sizes = [sum(map(len, episode["rows"])) for episode in shown]
        assert 0.8 * budget <= sum(sizes) <= budget
        assert len({episode["step"] for episode in shown}) == min(steps, 12, budget)
        for size, episode in zip(sizes, shown, strict=True):
            assert size + episode.get("left_out", {"tokens": 0})["tokens"] == rows * length


def test_an_episode_that_is_cut_shows_its_ends_as_they_are_in_the_whole(tmp_path, frozen):
    write_run(tmp_path, frozen, 1, 1, 3, 400)
    [whole] = episodes_of(verbatim.report(tmp_path, out=tmp_path / "a.html"))
    first, second, third = whole["rows"]
    for half in range(100, 110):
        [cut] = episodes_of(verbatim.report(tmp_path, out=tmp_path / "a.html", tokens=2 * (400 + half)))
        assert cut["rows"] == [first, second[:half], second[-half:], third]
        assert cut["left_out"] == {"after_rows": 2, "tokens": 400 - 2 * half}


@pytest.mark.tools
def test_the_page_in_chromium(run, branched, tmp_path):
    other = shutil.copytree(run, tmp_path / "two")
    (other / "config.yaml").write_text("train: {loss: gspo}")
    page = verbatim.report(run, other, out=tmp_path / "report.html")

    def view(choice):
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={tmp_path / 'profile'}"]
        result = call("chromium", *flags, "--enable-logging=stderr", "--dump-dom", f"{page.as_uri()}#{choice}")
        assert "CONSOLE" not in result.stderr  # where a script's error, or anything that the policy blocked, would show
        return result.stdout, re.findall("<article.*?</article>", result.stdout, re.DOTALL)

    whole, articles = view("")
    assert len(articles) == 5
    assert "<title>&lt;b&gt;one, two" in whole and "<img" not in whole
    assert "<td>dapo</td><td>gspo</td>" in whole and "0.250 at step 0 \u2192 0.750 at step 2" in whole
    assert whole.count("<figure>") == 6 and whole.count('class="line c1"') == 4
    assert HOSTILE.partition("\x1b")[0] + "\\u{1b}" in unescape(re.sub("<[^>]*>", "", articles[3]))
    [drifted] = view("run=1&step=1&only=drift&text=ab+%E4%BD%A0")[1]
    assert "group 1-1-0" in drifted and drifted.count("own drift") == 3 and "own tag" in drifted
    assert [re.search(r"reward (\S+)", a)[1] for a in view("only=varied&order=worst")[1]] == ["0.000", "1.000", "none"]
    verbatim.report(run, out=page, tokens=12)
    [cut] = view("")[1]
    assert re.search(r'"tokens">.*"facts">… \d+ tokens are left out here.*"tokens">', cut, re.DOTALL)
    verbatim.report(branched, out=page, tokens=8)
    [cut] = view("")[1]
    assert re.search(r"KeyError.*>branch 1<.*left out here.*>branch 3, which shares its first 8 ", cut, re.DOTALL)
    assert "<img" not in cut
