"""Which changes a resume accepts, also once a later release has added settings."""

import json
from typing import get_args

import pytest

from common.config import Config
from common.errors import InputError
from common.store import RunStore
from tests.later_release import LaterConfig
from tests.tiny import models_of
from verbatim import identity
from verbatim.identity import FREE_SETTINGS


def identity_of(config, kind):
    return identity.identity_of(config, kind, models_of(config))


def write_marker(config, kind):
    RunStore(config.run.dir).write_identity(identity_of(config, kind))


def require_same_run(config, kind):
    identity.require_same_run(config, identity_of(config, kind))


def merged(values, changes):
    if not (isinstance(values, dict) and isinstance(changes, dict)):
        return changes
    return values | {key: merged(values.get(key), value) for key, value in changes.items()}


def reward(**values):
    return {"rewards": [{"function": "f1", **values}]}


TEACHER = {"teacher": {"name": "model"}}


@pytest.fixture
def plain(model_folder, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(model_folder())
    monkeypatch.chdir(tmp_path)
    values = {"model": {"name": "model"}, "data": {"train": {"dataset": "some/rows"}}, "run": {"dir": tmp_path}}
    return values | {"train": {"steps": 2, "lr": 0.1}} | reward()


@pytest.fixture
def resume(plain):
    """Starts a run with the first changes to the plain config, and resumes it with the second."""

    def run(first, second, release=Config):
        write_marker(Config.model_validate(merged(plain, first)), "train")
        require_same_run(release.model_validate(merged(plain, second)), "train")

    return run


@pytest.mark.parametrize("own", [{}, TEACHER, {"model": {"lora": None}}, {"rewards": []}, reward(options={"a": 1})])
def test_new_settings_with_their_defaults_change_nothing(resume, own):
    resume(own, own, LaterConfig)
    with pytest.raises(InputError, match=r"settings\.\n  train\.lr: was 0\.1, is now 0\.2\nChoose"):
        resume(own, own | {"train": {"lr": 0.2}}, LaterConfig)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": {"steps_per_batch": 2}}, "train.steps_per_batch: was 1, is now 2"),  # train.steps is free
        ({"replay": {"size": 5}}, "replay.size: was 4, is now 5"),
        ({"optional_replay": {}}, "optional_replay: was None, is now set"),
        ({"model": {"lora": {"dropout": 0.1}}}, "model.lora.dropout: was 0.0, is now 0.1"),
        ({"teacher": {"temperature": 2}}, "teacher.temperature: was 1.0, is now 2.0"),
        (reward(clip=None), "rewards.0.clip: was 5.0, is now None"),
    ],
)
def test_a_new_setting_with_another_value_is_a_change(resume, change, message):
    with pytest.raises(InputError, match=message):
        resume(TEACHER, merged(TEACHER, change), LaterConfig)


@pytest.mark.parametrize("release", [Config, LaterConfig])
@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"model": {"lora": None}}, "model.lora"),
        ({"model": {"template_options": {"think": False}}}, "model.template_options.think"),
        ({"model": {"template_options": {"think": None}}}, "model.template_options.think"),
        (reward(options={"strict": None}), "rewards.0.options.strict"),
        ({"rewards": ["f1", "exact_match"]}, "rewards.1.function"),
        ({"rewards": []}, "rewards.0.function"),
        (TEACHER, "teacher.name"),
    ],
)
def test_what_is_added_or_removed_is_a_change(resume, release, change, key):
    for first, second in [({}, change), (change, {})]:
        with pytest.raises(InputError, match=f"\n  {key}: was"):
            resume(first, second, release)


def test_free_settings_may_change_with_all_that_is_under_them(resume, tmp_path):
    free = {
        "data": {"eval": ["held-out.jsonl"]},
        "rollout": {"vllm": {"enforce_eager": True}},
        "train": {"steps": 9, "offload_optimizer": True},
        "metrics": {"wandb": {"project": "mine"}},
        "callbacks": ["watch.py:on_step"],
        **reward(max=3),
    }
    resume({}, free)
    resume(free, {})
    stored = json.loads((tmp_path / "run.json").read_text())["identity"]
    assert "train.lr" in stored
    assert not {"data.eval.files", "train.steps", "train.offload_optimizer"} & stored.keys()


@pytest.mark.parametrize("key", ["loss", "advantage"])
def test_a_function_of_one_s_own_may_move_but_not_be_swapped(resume, key):
    resume({"train": {key: "/old/mine.py:first"}}, {"train": {key: "/new/mine.py:first"}})
    resume({"train": {key: "<python>:first"}}, {"train": {key: "<python>:first"}})
    with pytest.raises(InputError, match=rf"train\.{key}: was 'mine\.py:first', is now 'mine\.py:second'"):
        resume({"train": {key: "/old/mine.py:first"}}, {"train": {key: "/old/mine.py:second"}})


def test_a_stored_setting_that_has_become_free_may_change(plain, monkeypatch):
    config = Config.model_validate(plain)
    write_marker(config, "train")
    faster = config.changed(train={"lr": 0.2})
    with pytest.raises(InputError, match=r"train\.lr"):
        require_same_run(faster, "train")
    monkeypatch.setattr("verbatim.identity.FREE_SETTINGS", (*FREE_SETTINGS, "train.lr"))
    require_same_run(faster, "train")


def test_a_resume_may_change_how_a_judge_is_reached_but_not_what_it_is_asked(resume):
    first = reward(function="judge", options={"base_url": "http://127.0.0.1:1", "model": "a"})
    moved = {"base_url": "http://127.0.0.1:2", "model": "a"}
    resume(first, reward(function="judge", options=moved, max_concurrency=4, retries=2, backoff_s=3))
    with pytest.raises(InputError, match=r"rewards\.0\.options\.model"):
        resume(first, reward(function="judge", options=moved | {"model": "b"}))


@pytest.mark.parametrize("name", FREE_SETTINGS)
def test_each_free_name_is_a_whole_setting(name):
    section, _, key = name.partition(".")
    kind = Config.model_fields[section].annotation
    assert not key or key.partition(".")[0] in (get_args(kind) or [kind])[0].model_fields
