"""Reads a config from YAML and `key=value` overrides, and says where each mistake is."""

import difflib
import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NoReturn, get_args

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from common.config import PYTHON, Config, DataSource, RunKind, TaskConfig, TrainConfig
from common.config import yaml_file as config_yaml
from common.config.objects import named
from common.config.yaml_file import Key, dotted
from common.data.places import resolved
from common.errors import InputError
from common.store import RunStore
from common.urls import Url, expanded

OTHER_SAMPLERS = {"min_p", "repetition_penalty"}
OF_SAMPLES = "advantage", "minibatches", "ratio_mask", "remember_difficulty"  # keys of `train`
# What TRL and verl call the keys that users are likeliest to bring. docs/migrating.md has more.
ELSEWHERE = {
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "total_training_steps": "train.steps",
    "train_batch_size": "train.groups_per_step",
    "beta": "train.kl_coef",
    "loss_type": "train.loss",
    "num_generations": "rollout.group_size",
    "max_completion_length": "rollout.max_tokens",
    "max_response_length": "rollout.max_tokens",
    "max_prompt_length": "data.max_prompt_tokens",
    "train_files": "data.train",
    "val_files": "data.eval",
    "model_name_or_path": "model.name",
    "output_dir": "run.dir",
}


def load_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), kind: RunKind | None = "train"
) -> Config:
    """The config, valid for the command and with absolute paths. A mapping's are relative to the current folder."""
    objects: dict[str, Any] = {}
    if isinstance(source, Mapping):
        raw, places = named(source, objects), dict[Key, str]({(): "config"})
    else:
        raw, places = config_yaml.read(Url.parse(source) or Path(source))
    folder = folder_of(source)
    overridden = [_override(raw, text, places) for text in overrides]
    raw = {name: value for name, value in raw.items() if value is not None}  # a heading with nothing under it
    if kind == "eval":
        _stand_in_for_training(raw, places)
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise InputError("\n".join(_explain(fault, places) for fault in error.errors())) from None

    def refuse(key: Key, fault: object) -> NoReturn:
        raise InputError(f"{_place(key, places)}: {dotted(key)}: {fault}") from None

    for key, fault in _faults_for(kind or config.implied_kind, config):
        refuse(key, fault)

    def locate(key: Key, path: str | Path) -> Path:
        # The shell completes a path from the current folder, so an override is looked for there first.
        path = expanded(path)
        typed = any(key[: len(prefix)] == prefix for prefix in overridden)
        is_here = typed and (path.exists() or glob.glob(str(path), recursive=True))  # noqa: PTH207
        return (path if is_here else folder / path).absolute()

    def require(key: Key, path: str | Path) -> str:
        if Url.parse(path):
            refuse(key, "code and templates are not read from object storage; name a local file")
        if not (found := locate(key, path)).is_file():
            refuse(key, f"there is no file {found}")
        return str(found.parent.resolve() / found.name)  # a link keeps its name, which says what kind of file it is

    def require_object(key: Key, name: str) -> None:
        if name.startswith(PYTHON) and name not in objects:
            refuse(key, "this was given from Python, and a run stores only its name. Run that script, or name a file")

    def code(key: Key, reference: str) -> str:
        require_object(key, reference)
        module, _, name = reference.rpartition(":")
        return f"{require(key, module)}:{name}" if module.endswith(".py") else reference

    def model(key: Key, name: str) -> str:
        # An earlier stage's `run.dir` was relative to the current folder, so it is looked for there as well.
        url = Url.parse(name)
        for path in [url] if url else [locate(key, name), Path(name)]:
            if key == ("model", "name") and (store := RunStore(config.run.dir)).stands_in_for(path):
                return str(store.start.resolve())
            if path.is_dir():
                return str(path.resolve())
        if not could_be_on_hub(name):
            refuse(key, f"there is no folder {url or locate(key, name)}")
        return name

    def data(key: Key, source: DataSource) -> dict[str, Any]:
        require_object(key, source.dataset or "")
        try:
            return resolved(source, partial(locate, key), "train" if key[-1] == "train" else "test").model_dump()
        except (ValueError, OSError) as error:
            refuse(key, error)

    def task(key: Key, settings: Config | TaskConfig, own: dict[str, Any]) -> None:
        if settings.data and settings.data.eval:
            own["data"]["eval"] = data((*key, "data", "eval"), settings.data.eval)
        if settings.data:
            place = (*key, "data", "train")
            own["data"]["train"] = own["data"]["eval"] if kind == "eval" else data(place, settings.data.train)
            trained, held_out = (set((own["data"].get(name) or {}).get("files", ())) for name in ("train", "eval"))
            if trained != held_out and (both := trained & held_out):  # naming the same for both is no accident
                refuse(place, f"it takes in {min(both)}, which data.eval holds out; leave it out of one")
        for index, reward in enumerate(own.get("rewards", [])):
            reward["function"] = code(place := (*key, "rewards", index), reward["function"])
            if reward["function"] == "reward_model" and isinstance(name := reward.get("options", {}).get("model"), str):
                reward["options"]["model"] = model((*place, "options", "model"), name)
        for index, tool in enumerate(settings.tools):
            if isinstance(tool, str):
                own["tools"][index] = code((*key, "tools", index), tool)
            elif tool.command:
                own["tools"][index]["cwd"] = locate((*key, "tools", index, "cwd"), tool.cwd) if tool.cwd else folder
        if factories := {name: code((*key, "environment"), given) for name, given in settings.environments.items()}:
            own["environment"] = factories.get("", factories)
        if (agent := settings.agent) and agent.function:
            own["agent"]["function"] = code((*key, "agent"), agent.function)
        elif agent:
            own["agent"]["cwd"] = locate((*key, "agent", "cwd"), agent.cwd) if agent.cwd else folder

    task((), config, values := config.model_dump(exclude_unset=True))
    for name, settings in config.tasks.items():
        task(("tasks", name), settings, values["tasks"][name])
    finders = {"name": model, "base": model, "chat_template": require, "response_template": require}
    for section, (name, find) in product(("model", "teacher"), finders.items()):
        if (values.get(section) or {}).get(name):
            values[section][name] = find((section, name), values[section][name])
    if config.eval.models:
        values["eval"]["models"] = [model(("eval", "models", i), name) for i, name in enumerate(config.eval.models)]
    for name in values["train"].keys() & {"loss", "advantage"}:
        values["train"][name] = code(("train", name), values["train"][name])
    values["callbacks"] = [code(("callbacks", index), given) for index, given in enumerate(config.callbacks)]
    if config.run.fork:  # like `run.dir`, it is relative to the current folder
        values["run"]["fork"] = config.run.fork.resolve()
    (config := Config.model_validate(values)).objects.update(objects)
    return config


def folder_of(source: str | Path | Mapping[str, Any]) -> Path:
    """What a config's relative paths start from."""
    return Path.cwd() if isinstance(source, Mapping) or Url.parse(source) else Path(source).absolute().parent


def _faults_for(command: RunKind, config: Config) -> Iterator[tuple[Key, str]]:
    if command == "distill" and not config.teacher:
        yield ("teacher",), "`verbatim distill` needs one, such as teacher: {name: MODEL}"
    if command in ("train", "sft") and config.teacher:
        yield ("teacher",), f"`verbatim {command}` uses none; run `verbatim distill`, or add teacher=null"
    for name, task in config.all_tasks.items():
        key: Key = ("tasks", name, "rewards") if name else ("rewards",)
        if command in ("train", "eval") and not (task.reward_weights or config.teacher):
            other = "; to train on written answers, use `verbatim sft`" if command == "train" else ""
            yield key, f"`verbatim {command}` needs one, an environment or an agent{other}"
        if command == "sft" and task.rewards:
            emptied = "rewards=[]" if config.rewards else f"{dotted(key)}=[]"
            remedy = f"For GRPO use `verbatim train`; for SFT on this config's data, add {emptied} and another run.dir"
            yield key, f"`verbatim sft` uses none. {remedy}"
        if command == "sft" and task.agent:
            yield (*key[:-1], "agent"), "`verbatim sft` samples nothing, so it would never run; add agent=null"
        for index, reward in enumerate(task.rewards):
            try:
                to_jsonable_python(reward.options)
            except ValueError as error:
                yield (*key, index, "options"), f"{error}; bind an object to the function with functools.partial"
            if reward.max_concurrency and reward.max_concurrency < config.rollout.actors:
                fault = "rollout actors share it, so it must be at least rollout.actors"
                yield (*key, index, "max_concurrency"), fault
    for name in OF_SAMPLES if command == "sft" else ():
        if getattr(config.train, name) != TrainConfig.model_fields[name].default:
            yield ("train", name), "`verbatim sft` samples nothing, so this would have no effect"
    if config.teacher and config.train.loss == "score_centering":
        yield ("train", "loss"), "score_centering cannot be used with a teacher"
    if command in ("train", "distill") and config.expects_rewards and config.rollout.group_size == 1:
        yield ("rollout", "group_size"), "rewards are compared within a group, so it must be at least 2"
    if command == "sft" and ":" in config.train.loss:
        yield ("train", "loss"), "`verbatim sft` always raises the likelihood of the written answers"
    for name in ("max_refills", "remember_difficulty") if command == "distill" and not config.reward_weights else ():
        if getattr(config.train, name):
            yield ("train", name), "it replaces groups whose rewards are equal, and this run has no rewards"


def could_be_on_hub(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") < 2 and not Url.parse(name)


def _stand_in_for_training(raw: dict[str, Any], places: dict[Key, str]) -> None:
    """An evaluation reads no training settings or data, so they may be missing."""
    raw |= {"train": {"steps": 1, "lr": 1}, "callbacks": []}
    tasks = raw["tasks"] if isinstance(raw.get("tasks"), dict) and raw["tasks"] else {"": raw}
    for name, task in list(tasks.items()):
        if isinstance(task, dict) and isinstance(data := task.get("data"), dict):
            data["train"] = data.get("eval")
            if not data["train"]:
                del tasks[name]
    if not tasks:
        raise InputError(f"{_place(('data', 'eval'), places)}: data.eval: name the file of rows to evaluate on")


def _override(raw: dict[str, Any], text: str, places: dict[Key, str]) -> Key:
    names, equals, value = text.partition("=")
    key = tuple(names.split("."))
    if not (equals and all(key)) or text.startswith("-"):
        raise InputError(f"override {text!r}: write it as key=value with no dashes, such as train.steps=10")
    section = raw
    for depth, name in enumerate(key[:-1], 1):
        if section.get(name) is None:
            section[name] = {}
            places[key[:depth]] = f"override {text!r}"
        section = section[name]
        if not isinstance(section, dict):
            raise InputError(f"override {text!r}: {dotted(key[:depth])} is not a section; set the whole of it")
    if not value.strip():
        raise InputError(f"override {text!r}: it has no value; to unset the key, write {names}=null")
    if "#" in value and value.lstrip()[0] not in "\"'[{":  # YAML would take the rest for a comment
        value = json.dumps(value, ensure_ascii=False)
    section[key[-1]], _ = config_yaml.parse(value.encode(errors="replace"), key, lambda _: f"override {text!r:.200}")
    for replaced in [known for known in places if known[: len(key)] == key]:
        del places[replaced]
    places[key] = f"override {text!r}"
    return key


def _explain(fault: Mapping[str, Any], places: dict[Key, str]) -> str:
    key: Key = fault["loc"]
    match fault["type"]:
        case "extra_forbidden" if key[0] == "rollout" and key[-1] in OTHER_SAMPLERS:
            cause = (
                "not allowed in training: the learner would score another distribution than was sampled, which "
                "biases the gradient. Use rollout.temperature, rollout.top_p or rollout.top_k"
            )
        case "extra_forbidden":
            cause = f"unknown key; {_instead(key)}"
        case "missing":
            cause = "this key is required"
        case kind if kind.endswith("_type") and fault["input"] is None:
            cause = "this key has no value"
        case "value_error":
            cause = str(fault["ctx"]["error"])
        case "model_type":
            cause = f"expected a section with the keys {', '.join(_keys(key))}, not {fault['input']!r:.80}"
        case "path_type" | "string_type":
            advice = "; put a number in quotes" if isinstance(fault["input"], int | float) else ""
            cause = f"expected text, not {fault['input']!r:.80}{advice}"
        case _:
            cause = f"{fault['msg'][0].lower()}{fault['msg'][1:]} (got {fault['input']!r:.80})"
    return ": ".join(filter(None, [_place(key, places), dotted(key), cause]))


def _instead(key: Key) -> str:
    name, known = str(key[-1]).lower(), _keys(key[:-1])
    if "." in name and name.partition(".")[0] in known:
        return "in a file, put each key under its section, as in train: {lr: 1.0e-5}"
    if name in ELSEWHERE:
        return f"here it is called {ELSEWHERE[name]}"
    close = difflib.get_close_matches(name, known, n=1)
    close = close or [f"{section}.{name}" for section in Config.model_fields if name in _keys((section,))]
    return f"did you mean {' or '.join(close)}?" if close else f"use {', '.join(known)}"


def _keys(key: Key) -> list[str]:
    section: Any = Config
    if key[:1] == ("tasks",):
        section, key = TaskConfig, key[2:]
    for name in key:
        if isinstance(name, str):
            section = section.model_fields[name].annotation
            while get_args(section):  # unwraps `X | None` and `list[X]`
                section = get_args(section)[0]
    return list(getattr(section, "model_fields", []))


def _place(key: Key, places: dict[Key, str]) -> str:
    return places[key] if key in places else _place(key[:-1], places)
