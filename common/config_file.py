"""Reads a config from YAML and `key=value` overrides, and says where each mistake is."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from common.config import Command, Config
from common.errors import InputError

Key = tuple[str | int, ...]

TRUNCATING_SAMPLERS = {"top_p", "top_k", "min_p", "repetition_penalty"}


class Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-5` is a number, while `no`, `007` and `2026-01-01` are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for tag, pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z"), None)


def load_config(
    source: str | Path | Mapping[str, Any], overrides: Sequence[str] = (), command: Command | None = "train"
) -> Config:
    """The config, valid for the command and with absolute paths. A mapping's are relative to the current folder."""
    if isinstance(source, Mapping):
        raw, places, folder = deepcopy(dict(source)), dict[Key, str]({(): "config"}), Path.cwd()
    else:
        (raw, places), folder = _read(Path(source)), Path(source).absolute().parent
    overridden = [_override(raw, text, places) for text in overrides]
    if command == "eval":
        _stand_in_for_training(raw, places)
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise InputError("\n".join(_explain(fault, places) for fault in error.errors())) from None
    for key, fault in _faults_for(command, config):
        raise InputError(f"{_place(key, places)}: {_dotted(key)}: {fault}")

    def locate(key: Key, path: str | Path) -> Path:
        # The shell completes a path from the current folder, so an override is looked for there first.
        path = Path(path).expanduser()
        typed = any(key[: len(prefix)] == prefix for prefix in overridden)
        return (path if typed and path.exists() else folder / path).absolute()

    def require(key: Key, path: str | Path) -> str:
        if not (found := locate(key, path)).is_file():
            raise InputError(f"{_place(key, places)}: {_dotted(key)}: there is no file {found}")
        return str(found.parent.resolve() / found.name)  # a link keeps its name, which says what kind of file it is

    def code(key: Key, reference: str) -> str:
        module, _, name = reference.rpartition(":")
        return f"{require(key, module)}:{name}" if module.endswith(".py") else reference

    def model(key: Key, name: str) -> str:
        # An earlier stage's `run.dir` was relative to the current folder, so it is looked for there as well.
        for path in (locate(key, name), Path(name)):
            if path.is_dir():
                return str(path.resolve())
        if not could_be_on_hub(name):
            raise InputError(f"{_place(key, places)}: {_dotted(key)}: there is no folder {locate(key, name)}")
        return name

    values = config.model_dump(exclude_unset=True)
    for section, name in [
        ("data", "eval"),
        ("data", "train"),
        ("model", "chat_template"),
        ("model", "response_template"),
        ("teacher", "chat_template"),
    ]:
        if (values.get(section) or {}).get(name) is not None:
            key = ("data", "eval") if (command, name) == ("eval", "train") else (section, name)
            values[section][name] = require(key, values[section][name])
    for section, name in product(("model", "teacher"), ("name", "base")):
        if (values.get(section) or {}).get(name):
            values[section][name] = model((section, name), values[section][name])
    if config.eval.models:
        values["eval"]["models"] = [model(("eval", "models", i), name) for i, name in enumerate(config.eval.models)]
    for index, reward in enumerate(values.get("rewards", [])):
        reward["function"] = code(("rewards", index), reward["function"])
    values["tools"] = [code(("tools", index), tool) for index, tool in enumerate(config.tools)]
    if environments := {name: code(("environment",), factory) for name, factory in config.environments.items()}:
        values["environment"] = environments.get("", environments)
    values["run"]["dir"] = config.run.dir.expanduser()
    return Config.model_validate(values)


def _faults_for(command: Command | None, config: Config) -> Iterator[tuple[Key, str]]:
    command = command or config.command
    if command == "distill" and not config.teacher:
        yield ("teacher",), "`verbatim distill` needs one, such as teacher: {name: MODEL}"
    if command in ("train", "sft") and config.teacher:
        yield ("teacher",), f"`verbatim {command}` uses none; run `verbatim distill`, or add teacher=null"
    if command in ("train", "eval") and config.command == "sft":
        other = "; to train on written answers, use `verbatim sft`" if command == "train" else ""
        yield ("rewards",), f"`verbatim {command}` needs one, or an environment{other}"
    if command == "sft" and config.rewards:
        yield (
            ("rewards",),
            "`verbatim sft` uses none. For GRPO use `verbatim train`; for SFT on this config's data, add rewards=[] "
            "and another run.dir",
        )
    if command in ("train", "distill") and config.reward_weights and config.rollout.group_size == 1:
        yield ("rollout", "group_size"), "rewards are compared within a group, so it must be at least 2"
    if command == "distill" and config.train.max_refills and not config.reward_weights:
        yield ("train", "max_refills"), "it replaces groups whose rewards are equal, and this run has no rewards"


def could_be_on_hub(name: str) -> bool:
    return not name.startswith((".", "/", "~")) and name.count("/") < 2


def _stand_in_for_training(raw: dict[str, Any], places: dict[Key, str]) -> None:
    """An evaluation reads no training settings or data, so they may be missing."""
    raw["train"] = {"steps": 1, "lr": 1}
    if isinstance(data := raw.get("data"), dict):
        if not isinstance(data.get("eval"), str | Path):
            raise InputError(f"{_place(('data', 'eval'), places)}: data.eval: name the file of rows to evaluate on")
        data["train"] = data["eval"]


def _read(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    try:
        content = path.read_bytes()
        raw = yaml.load(content, Loader)
        root = yaml.compose(content, Loader)
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        began = f" that starts on line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"{error.context}{began}, {error.problem}" if error.context else error.problem
        raise InputError(f"{path}{line}: not valid YAML: {cause}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML in UTF-8: {error}") from None
    if not (root and isinstance(raw, dict)):
        raise InputError(f"{path}: a config is a mapping with the keys model, data, rewards, train and run")
    places: dict[Key, str] = {(): str(path)}
    for key, number in _lines(root, (), set()):
        if key in places:
            raise InputError(f"{path}:{number}: {_dotted(key)} is set twice, first at {places[key]}; keep one")
        places[key] = f"{path}:{number}"
    return raw, places


def _lines(node: yaml.Node, key: Key, seen: set[int]) -> Iterator[tuple[Key, int]]:
    if id(node) in seen:  # an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            yield (*key, name.value), name.start_mark.line + 1
            yield from _lines(child, (*key, name.value), seen)
    elif isinstance(node, yaml.SequenceNode):
        for index, child in enumerate(node.value):
            yield (*key, index), child.start_mark.line + 1
            yield from _lines(child, (*key, index), seen)


def _override(raw: dict[str, Any], text: str, places: dict[Key, str]) -> Key:
    dotted, equals, value = text.partition("=")
    key = tuple(dotted.split("."))
    if not (equals and all(key)) or text.startswith("-"):
        raise InputError(f"override {text!r}: write it as key=value with no dashes, such as train.steps=10")
    section = raw
    for depth, name in enumerate(key[:-1], 1):
        if section.get(name) is None:
            section[name] = {}
            places[key[:depth]] = f"override {text!r}"
        section = section[name]
        if not isinstance(section, dict):
            raise InputError(f"override {text!r}: {_dotted(key[:depth])} is not a section; set the whole of it")
    try:
        section[key[-1]] = yaml.load(value, Loader)
    except (yaml.YAMLError, ValueError):
        raise InputError(f"override {text!r}: the value is not valid YAML; put text in quotes") from None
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
            known = _keys(key[:-1])
            close = difflib.get_close_matches(str(key[-1]).lower(), known, n=1)
            cause = f"unknown key; did you mean {close[0]}?" if close else f"unknown key; use {', '.join(known)}"
        case "missing":
            cause = "this key is required"
        case "value_error":
            cause = str(fault["ctx"]["error"])
        case "model_type":
            cause = f"expected a section with the keys {', '.join(_keys(key))}, not {fault['input']!r:.80}"
        case "path_type":
            cause = f"expected a path, not {fault['input']!r:.80}; put a number in quotes"
        case _:
            cause = f"{fault['msg'][0].lower()}{fault['msg'][1:]} (got {fault['input']!r:.80})"
    return ": ".join(filter(None, [_place(key, places), _dotted(key), cause]))


def _keys(key: Key) -> list[str]:
    section: type[BaseModel] = Config
    for name in key:
        if isinstance(name, str):
            kind: Any = section.model_fields[name].annotation
            section = (get_args(kind) or [kind])[0]  # unwraps `X | None` and `list[X]`
    return list(section.model_fields)


def _place(key: Key, places: dict[Key, str]) -> str:
    return places[key] if key in places else _place(key[:-1], places)


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
