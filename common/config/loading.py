"""Reads a config from YAML and `key=value` overrides, and says where each mistake is."""

import difflib
import glob
import json
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NoReturn, get_args

from pydantic import BaseModel, ValidationError

from common.config import Config, DataSource, RunKind
from common.config import yaml_file as config_yaml
from common.config.yaml_file import Key, dotted
from common.data.places import resolved
from common.errors import InputError
from common.files import expanded
from common.store import RunStore

TRUNCATING_SAMPLERS = {"top_p", "top_k", "min_p", "repetition_penalty"}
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
    if isinstance(source, Mapping):
        raw, places, folder = deepcopy(dict(source)), dict[Key, str]({(): "config"}), Path.cwd()
    else:
        (raw, places), folder = config_yaml.read(Path(source)), Path(source).absolute().parent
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
        if not (found := locate(key, path)).is_file():
            refuse(key, f"there is no file {found}")
        return str(found.parent.resolve() / found.name)  # a link keeps its name, which says what kind of file it is

    def code(key: Key, reference: str) -> str:
        module, _, name = reference.rpartition(":")
        return f"{require(key, module)}:{name}" if module.endswith(".py") else reference

    def model(key: Key, name: str) -> str:
        # An earlier stage's `run.dir` was relative to the current folder, so it is looked for there as well.
        for path in (locate(key, name), Path(name)):
            if key == ("model", "name") and (store := RunStore(expanded(config.run.dir))).stands_in_for(path):
                return str(store.start.resolve())
            if path.is_dir():
                return str(path.resolve())
        if not could_be_on_hub(name):
            refuse(key, f"there is no folder {locate(key, name)}")
        return name

    def data(key: Key, source: DataSource) -> dict[str, Any]:
        try:
            return resolved(source, partial(locate, key), "train" if key[1] == "train" else "test").model_dump()
        except (ValueError, OSError) as error:
            refuse(key, error)

    values = config.model_dump(exclude_unset=True)
    if config.data.eval:
        values["data"]["eval"] = data(("data", "eval"), config.data.eval)
    values["data"]["train"] = values["data"]["eval"] if kind == "eval" else data(("data", "train"), config.data.train)
    if config.data.eval:
        trained, held_out = (set(values["data"][name]["files"]) for name in ("train", "eval"))
        if trained != held_out and (both := trained & held_out):  # naming the same for both is no accident
            refuse(("data", "train"), f"it takes in {min(both)}, which data.eval holds out; leave it out of one")
    finders = {"name": model, "base": model, "chat_template": require, "response_template": require}
    for section, (name, find) in product(("model", "teacher"), finders.items()):
        if (values.get(section) or {}).get(name):
            values[section][name] = find((section, name), values[section][name])
    if config.eval.models:
        values["eval"]["models"] = [model(("eval", "models", i), name) for i, name in enumerate(config.eval.models)]
    for index, reward in enumerate(values.get("rewards", [])):
        reward["function"] = code(("rewards", index), reward["function"])
        if reward["function"] == "reward_model" and isinstance(given := reward.get("options", {}).get("model"), str):
            reward["options"]["model"] = model(("rewards", index, "options", "model"), given)
    values["tools"] = [code(("tools", index), tool) for index, tool in enumerate(config.tools)]
    if environments := {name: code(("environment",), factory) for name, factory in config.environments.items()}:
        values["environment"] = environments.get("", environments)
    values["run"]["dir"] = expanded(config.run.dir)
    return Config.model_validate(values)


def _faults_for(command: RunKind, config: Config) -> Iterator[tuple[Key, str]]:
    if command == "distill" and not config.teacher:
        yield ("teacher",), "`verbatim distill` needs one, such as teacher: {name: MODEL}"
    if command in ("train", "sft") and config.teacher:
        yield ("teacher",), f"`verbatim {command}` uses none; run `verbatim distill`, or add teacher=null"
    if command in ("train", "eval") and not (config.reward_weights or config.teacher):
        other = "; to train on written answers, use `verbatim sft`" if command == "train" else ""
        yield ("rewards",), f"`verbatim {command}` needs one, or an environment{other}"
    if command == "sft" and config.rewards:
        remedy = "For GRPO use `verbatim train`; for SFT on this config's data, add rewards=[] and another run.dir"
        yield ("rewards",), f"`verbatim sft` uses none. {remedy}"
    if command in ("train", "distill") and config.reward_weights and config.rollout.group_size == 1:
        yield ("rollout", "group_size"), "rewards are compared within a group, so it must be at least 2"
    for index, reward in enumerate(config.rewards):
        if reward.max_concurrency and reward.max_concurrency < config.rollout.actors:
            yield (
                ("rewards", index, "max_concurrency"),
                "rollout actors share it, so it must be at least rollout.actors",
            )
    if command == "distill" and config.train.max_refills and not config.reward_weights:
        yield ("train", "max_refills"), "it replaces groups whose rewards are equal, and this run has no rewards"


def could_be_on_hub(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") < 2


def _stand_in_for_training(raw: dict[str, Any], places: dict[Key, str]) -> None:
    """An evaluation reads no training settings or data, so they may be missing."""
    raw["train"] = {"steps": 1, "lr": 1}
    if isinstance(data := raw.get("data"), dict):
        if not data.get("eval"):
            raise InputError(f"{_place(('data', 'eval'), places)}: data.eval: name the file of rows to evaluate on")
        data["train"] = data["eval"]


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
        case "extra_forbidden" if key[0] == "rollout" and key[-1] in TRUNCATING_SAMPLERS:
            cause = (
                "not allowed in training: the learner scores the whole distribution, so tokens sampled from a "
                "changed one would bias the gradient. Use rollout.temperature; evaluation has eval.top_p and eval.top_k"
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
            cause = f"expected text, not {fault['input']!r:.80}; put a number in quotes"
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
    section: type[BaseModel] = Config
    for name in key:
        if isinstance(name, str):
            kind: Any = section.model_fields[name].annotation
            section = (get_args(kind) or [kind])[0]  # unwraps `X | None` and `list[X]`
    return list(getattr(section, "model_fields", []))


def _place(key: Key, places: dict[Key, str]) -> str:
    return places[key] if key in places else _place(key[:-1], places)
