"""Python objects in place of files and names."""

import copy
import json
import subprocess
import sys
import threading
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset, DatasetDict

import verbatim
from actors.rewards.worker import Call, RewardWorker, TrainerState
from common.config.loading import load_config
from common.errors import InputError
from tests.tiny import ROOT
from verbatim.inputs import read_inputs
from verbatim.runtime import startup

ROWS = [{"prompt": [{"role": "user", "content": f"hello {index}"}], "limit": 128} for index in range(4)]


@pytest.fixture
def settings(tmp_path, model_folder):
    return {
        "model": {"name": str(model_folder())},
        "data": {"train": ROWS, "system": "Be brief."},
        "rewards": ["overlong"],
        "scoring": {"workers": 1},
        "rollout": {"engine": "torch", "group_size": 4, "max_tokens": 4},
        "train": {"steps": 2, "groups_per_step": 2, "lr": 1e-2},
        "metrics": {"port": None},
        "run": {"dir": tmp_path / "run", "checkpoint_every": 1},
    }


def inputs_of(settings, **changes):
    return read_inputs(load_config(settings | changes), ROOT, "train")


def score(settings, reward):
    (worker := RewardWorker.__new__(RewardWorker)).load(
        rewards := inputs_of(settings, rewards=[reward]).tasks[""].rewards, []
    )
    columns = {"completions": ["", "", ""], "completion_ids": [[1] * 2, [1] * 3, [1] * 4]}
    [outcome] = worker.score([Call(*rewards, columns, TrainerState(0, 1, 0))], 5)
    return [score.value for score in outcome.scores]


@pytest.mark.parametrize("kind", [list, Dataset.from_list, pa.Table.from_pylist, pd.DataFrame])
def test_every_kind_of_data_gives_the_same_rows_and_is_left_alone(settings, kind):
    before, inputs = copy.deepcopy(ROWS), inputs_of(settings, data=settings["data"] | {"train": kind(ROWS)})
    assert inputs.train == inputs_of(settings).train
    assert [row.prompt[1:] for row in inputs.train] == [row["prompt"] for row in before]
    assert before == ROWS


def test_a_data_sets_transform_is_applied(settings):
    data = Dataset.from_dict({"q": ["a", "b"]}).with_transform(lambda rows: {"prompt": [f"{q}?" for q in rows["q"]]})
    assert [row.prompt for row in inputs_of(settings, data={"train": data}).train] == ["a?", "b?"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DatasetDict(train=Dataset.from_list(ROWS)), "data.train: this has the splits train; choose one"),
        (iter(ROWS), "data.train: a stream has no known end"),
        ([*ROWS, "hello"], "data.train, row 5: a row must be a dict"),
        ([*ROWS, {"prompt": ""}], "row 5: the prompt is missing or empty"),
        (pd.DataFrame({"prompt": ["a", 1]}), "data.train: this table cannot be read"),
    ],
)
def test_unusable_data_is_refused_with_its_place(settings, data, message):
    with pytest.raises(InputError, match=message):
        inputs_of(settings, data={"train": data})


def test_functions_are_known_by_their_names(settings):
    def length(completion_ids, scale):
        return [scale * len(ids) for ids in completion_ids]

    rewards = [lambda **_: 0, lambda **_: 1, {"function": partial(length, scale=2), "weight": 3}]
    assert load_config(settings | {"rewards": rewards}).reward_weights == {"lambda": 1, "lambda_2": 1, "length": 3}
    assert score(settings, rewards[2]) == [4, 6, 8]


def test_a_callback_takes_no_other_functions_name_and_a_partial_keeps_its_source(settings):
    inputs = inputs_of({"callbacks": [lambda metrics: 0]} | settings, rewards=[partial(lambda completions: [12345])])
    assert list(inputs.config.reward_weights) == ["lambda"]
    assert any(b"12345" in text for path, text in inputs.code.items() if path.name == "lambda.object.py")
    with pytest.raises(InputError, match=r"functools.partial"):
        inputs_of(settings, rewards=[{"function": "f1", "options": {"inside": object()}}])


def test_what_cannot_be_sent_is_refused(settings):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"lambda cannot be sent to the workers: cannot pickle '_thread.lock'"):
        inputs_of(settings, rewards=[lambda completions: [lock.locked()]])


def test_a_factory_is_called_with_its_options_and_overlong_equals_trls(settings):
    factory = "trl.rewards:get_soft_overlong_punishment"
    theirs = score(settings, {"function": factory, "options": {"max_completion_len": 4, "soft_punish_cache": 2}})
    assert theirs == score(settings, {"function": "overlong", "options": {"buffer": 2}}) == [0, -0.5, -1]
    with pytest.raises(InputError, match=r"option 'max_len'.*Its options: max_completion_len, soft_punish_cache"):
        score(settings, {"function": factory, "options": {"max_len": 4}})
    with pytest.raises(InputError, match="making it from its options failed: ZeroDivisionError"):
        score(settings, {"function": lambda size: 1 / size, "options": {"size": 0}})


def test_a_scripts_local_modules_travel_with_its_closure(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "inner.py").write_text("FACTOR = 7\n")
    (folder / "outer.py").write_text("import inner\ndef scaled(x): return inner.FACTOR * x\n")
    (folder / "script.py").write_text(
        "import pickle, sys; from pathlib import Path; from outer import scaled\n"
        "import inner; inner.FACTOR += 1\n"
        "from verbatim.sending import CodeFinder\n"
        "code = CodeFinder(Path(), {'<python>:f': lambda: scaled(6)})('<python>:f')\n"
        "sys.stdout.buffer.write(pickle.dumps(code))\n"
    )
    run = partial(subprocess.run, env={"PYTHONPATH": str(ROOT)}, capture_output=True, check=True)
    sent = run([sys.executable, folder / "script.py"]).stdout
    folder.rename(tmp_path / "gone")
    worker = "import pickle, sys; from common import user_code; print(user_code.load(pickle.load(sys.stdin.buffer))())"
    assert run([sys.executable, "-c", worker], input=sent).stdout == b"48\n"


def test_a_wrong_loss_is_refused_before_the_model_loads(ray_cluster, settings, monkeypatch):
    monkeypatch.setattr(startup, "load_models", lambda *_: pytest.fail("it was loaded"))
    settings["train"]["loss"] = lambda logprobs, advantages: 0
    with pytest.raises(InputError, match=r"train.loss: TypeError"):
        verbatim.train(settings)


@pytest.mark.cluster
def test_a_run_of_objects_trains_and_resumes(ray_cluster, settings):
    seen, cell = [], {"__name__": "__main__", "verbatim": verbatim}
    exec(  # as a notebook defines them, with no file
        "class Again(verbatim.Environment):\n"
        "    def step(self, text): return verbatim.Step('Again.', len(text) / 10)\n"
        "def loss(tokens):\n"
        "    tokens.log('one', 1)\n"
        "    return -tokens.ratio * tokens.advantages\n",
        cell,
    )
    settings["train"] |= {"loss": cell["loss"], "advantage": lambda rewards, turn_rewards: turn_rewards}
    settings |= {
        "data": {"train": Dataset.from_list(ROWS)},
        "rewards": [lambda completion_ids, limit: [float(ids[0] < limit[0]) for ids in completion_ids]],
        "environment": cell["Again"],
        "episode": {"max_turns": 2},
        "callbacks": [lambda metrics, **_: seen.append(metrics["step"])],
    }
    verbatim.train(settings, ["train.steps=1"])
    result = verbatim.train(settings)
    assert seen == [1, 2]
    assert [(step["loss/one"], step["episodes/turns"]) for step in result.metrics] == [(1, 2)] * 2
    for row in pa.parquet.read_table(result.dir / "trajectories").to_pylist():
        turns = json.loads(row["turn_rewards"])
        assert row["rewards/environment"] == pytest.approx(sum(turns))
        low, high = sorted([turns[0], turns[1] + row["rewards/lambda"]])
        assert low - 1e-6 <= row["advantage"] <= high + 1e-6

    with pytest.raises(InputError, match=r"data.train: was .*content"):
        verbatim.train(settings | {"data": {"train": ROWS[1:]}})
    with pytest.raises(InputError, match="this was given from Python"):
        verbatim.train(result.dir / "config.yaml")
