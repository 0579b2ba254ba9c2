"""Several tasks in one run, and remembered difficulty."""

import shutil
from collections import Counter
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

import verbatim
from common.config.loading import load_config
from common.errors import InputError
from common.groups import GroupId, whose_turn
from common.store import RunStore
from tests.tiny import ROOT, WITH_TOOLS
from verbatim.inputs import read_inputs
from verbatim.runtime.difficulty import Difficulty
from verbatim.runtime.prompts import Prompts

FILES = ROOT / "tests" / "user_files"


def rows(word, count, **columns):
    return [{"prompt": f"{word} {index}", **columns} for index in range(count)]


@pytest.fixture
def settings(tmp_path, model_folder):
    solved = {"train": rows("easy", 30), "eval": rows("held", 2)}
    return {
        "model": {"name": str(model_folder())},
        "tasks": {
            "solved": {"weight": 3, "data": solved, "rewards": [lambda completions: [1] * len(completions)]},
            "open": {"data": {"train": rows("hard", 5, limit=128)}, "rewards": [f"{FILES}/rewards.py:low_ids"]},
        },
        "scoring": {"workers": 1},
        "rollout": {"engine": "torch", "group_size": 4, "max_tokens": 4},
        "train": {"steps": 4, "groups_per_step": 4, "lr": 1e-2},
        "metrics": {"port": None},
        "run": {"dir": tmp_path / "run", "checkpoint_every": 2},
    }


@pytest.mark.parametrize("weights", [[1], [3, 1], [0.1, 0.7, 0.2], [1000, 1, 1, 0.3]])
def test_each_task_keeps_to_its_share_and_skips_none_of_its_turns(weights):
    had = Counter()
    for position in range(1500):
        task, before = whose_turn(position, weights)
        assert before == had[task]
        had[task] += 1
        assert abs(had[task] - (position + 1) * weights[task] / sum(weights)) < 2


def test_each_task_goes_through_its_own_rows(settings):
    inputs = read_inputs(load_config(settings), ROOT, "train")
    prompts = Prompts(inputs.config, inputs.train, [])
    drawn = Counter(prompts.example(GroupId(step, slot)).prompt for step in range(1, 11) for slot in range(4))
    assert drawn == {f"easy {i}": 1 for i in range(30)} | {f"hard {i}": 2 for i in range(5)}
    assert all(len({prompts.example(GroupId(1, slot, n)).task for n in range(9)}) == 1 for slot in range(4))


def test_flat_prompts_are_drawn_less_until_they_differ_again(settings):
    inputs = read_inputs(load_config(settings), ROOT, "train")
    inputs.store.path.mkdir()
    prompts = Prompts(inputs.config, inputs.train, [], Difficulty(inputs.store, inputs.train, 0))

    def share_of_open(steps, flat_task):
        drawn = []
        for step in steps:
            drawn += (own := [prompts.example(GroupId(step, slot)) for slot in range(4)])
            reports = [SimpleNamespace(prompt_id=row.id, rewards=[0, row.task != flat_task]) for row in own]
            prompts.difficulty.note(step, reports)
        return sum(row.task == "open" for row in drawn[-400:]) / 400

    assert share_of_open(range(1, 120), "solved") == pytest.approx(0.25 / (0.25 + 0.75 * 0.05), abs=0.07)
    assert share_of_open(range(120, 400), None) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=x.csv", "in a mixture each task has its own"),
        ("tasks.open.rewards=[]", "tasks.open.rewards: `verbatim train` needs one"),
        ("tasks.open.wieght=2", "did you mean weight"),
        ("tasks.open.data.train=x.csv", "tasks.open.data.train: there is no file"),
        ("rewards=[{function: f1, name: low_ids}]", "tasks.open: two rewards are called 'low_ids'"),
    ],
)
def test_a_mistake_in_a_mixture_is_named(settings, override, message):
    with pytest.raises(InputError, match=message):
        load_config(settings, [override])


@pytest.mark.cluster
def test_a_mixture_has_its_own_rewards_tools_and_limits_and_resumes_exactly(ray_cluster, settings, tmp_path):
    (template := tmp_path / "template.jinja").write_text("{{ tools | tojson if tools }}" + WITH_TOOLS)
    settings["model"]["chat_template"] = template
    settings["tasks"]["open"] |= {"tools": [f"{FILES}/world.py:add"], "max_tokens": 6, "max_turns": 1}
    settings["tasks"]["open"]["data"]["chat"] = True
    settings["train"]["remember_difficulty"] = True
    result = verbatim.train(settings)
    archive, tokenizer = pq.read_table(result.dir / "trajectories").to_pylist(), verbatim.load_tokenizer(result.dir)
    for row in archive:
        is_open = row["task"] == "open"
        assert row["reward"] == (row["rewards/low_ids"] if is_open else 1)
        assert row["rewards/lambda" if is_open else "rewards/low_ids"] is None
        assert ("Adds." in tokenizer.decode(row["token_ids"])) == is_open
    longest = {task: max(sum(r["loss_mask"]) for r in archive if r["task"] == task) for task in settings["tasks"]}
    assert longest == {"solved": 4, "open": 6}
    first = result.metrics[0]
    assert (first["tasks/solved/share"], first["tasks/solved/reward"], first["rewards/lambda/mean"]) == (0.75, 1, 1)
    assert first["tasks/open/reward"] == first["rewards/low_ids/mean"]
    assert sum(step.get("tasks/open/share", 0) for step in result.metrics[1:]) / 3 > 0.4
    assert result.evaluations[-1]["eval_tasks/solved/reward"] == 1

    with pytest.raises(InputError, match="tasks read their prompts in different ways"):
        verbatim.audit(result.dir, data=template)

    shutil.rmtree(RunStore(result.dir).checkpoint(4))
    verbatim.train(settings)
    again = pq.read_table(result.dir / "trajectories").to_pylist()
    assert [(row["prompt_id"], row["token_ids"]) for row in again] == [
        (r["prompt_id"], r["token_ids"]) for r in archive
    ]
    assert [record["step"] for record in RunStore(result.dir).difficulty()] == [1, 2, 3, 4]
    with pytest.raises(InputError, match=r"other settings.\s+tasks.open.weight: was 1.0, is now 2.0\s+Choose"):
        verbatim.train(settings, ["tasks.open.weight=2", "tasks.solved.data.eval=null"])
