"""Parses a config's YAML within stated limits, and keeps the line of each key."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import yaml

from common.errors import InputError
from common.urls import Location, local

Key = tuple[str | int, ...]

MAX_BYTES = 64 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 50_000  # with each alias counted as what it stands for
PASSED_ON = {"template_options", "options", "vllm"}  # these have no types by which to tell a word from a switch
AMBIGUOUS = {"yes", "no", "on", "off", "none"}
TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float", "str", "seq", "map")}


class Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-5` is a number, while `no`, `007` and `2026-01-01` are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for tag, pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?|[-+]?\.inf",
    "merge": r"<<",
}.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(rf"({pattern})\Z"), None)


def read(path: Location) -> tuple[dict[str, Any], dict[Key, str]]:
    """The values, and the place of each key."""
    try:
        with local(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the config: {error.strerror}") from None
    raw, lines = parse(content, (), lambda line: f"{path}:{line}" if line else str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a mapping with the keys model, data, rewards, train and run")
    return raw, {(): str(path)} | lines


def parse(content: bytes, key: Key, place: Callable[[int], str]) -> tuple[Any, dict[Key, str]]:
    """`place` words a line's number, or 0."""
    if len(content) > MAX_BYTES:
        raise InputError(f"{place(0)}: a config may have at most {MAX_BYTES // 2**10} KiB; is this a data file?")
    places: dict[Key, str] = {}
    try:
        loader = Loader(_text(content, place))
        if not (root := loader.get_single_node()):
            return None, {}
        for count, (own, line, node) in enumerate(_walk(root, key, root.start_mark.line + 1)):
            if count > MAX_VALUES or len(own) > MAX_DEPTH:
                raise RecursionError
            if own in places:
                raise InputError(f"{place(line)}: {dotted(own)} is set twice, first at {places[own]}; keep one")
            is_bare = isinstance(node, yaml.ScalarNode) and not node.style
            if is_bare and node.value.lower() in AMBIGUOUS and PASSED_ON & set(own[:-1]):
                raise InputError(
                    f"{place(line)}: {dotted(own)}: write true, false or null, or put {node.value} in quotes"
                )
            if is_bare and own == ("model", "lora") and not node.value:
                raise InputError(f"{place(line)}: model.lora: write {{}} for LoRA's defaults, or null for all weights")
            if node.tag not in TAGS:
                raise InputError(f"{place(line)}: {dotted(own)}: a config has no use for the tag {node.tag!r:.80}")
            places[own] = place(line)
        return loader.construct_document(root), {own: where for own, where in places.items() if own != key}
    except RecursionError:
        limits = f"nested at most {MAX_DEPTH} deep, and have {MAX_VALUES:,} values once its aliases are expanded"
        raise InputError(f"{place(0)}: a config may be {limits}") from None
    except yaml.MarkedYAMLError as error:
        began = f" that starts on line {error.context_mark.line + 1}" if error.context_mark else ""
        cause = f"{error.context}{began}, {error.problem}" if error.context else error.problem
        advice = ". The file has no-break spaces; type plain ones" if "\xa0".encode() in content else ""
        advice = ". Indent with spaces" if "'\\t'" in str(cause) else advice
        raise InputError(
            f"{place(error.problem_mark.line + 1 if error.problem_mark else 0)}: not valid YAML: {cause}{advice}"
        ) from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # a tag, as in !!int a, raises any
        raise InputError(f"{place(0)}: not valid YAML: {str(error).splitlines()[0]}") from None


def _text(content: bytes, place: Callable[[int], str]) -> str:
    try:
        return content.decode(encoding := json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{place(line)}: this line is not valid UTF-8; save the config as that") from None


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def _walk(node: yaml.Node, key: Key, line: int) -> Iterator[tuple[Key, int, yaml.Node]]:
    yield key, line, node
    if isinstance(node, yaml.MappingNode):
        for name, child in node.value:
            label = name.value if isinstance(name, yaml.ScalarNode) else "?"
            yield from _walk(child, (*key, label), name.start_mark.line + 1)
    elif isinstance(node, yaml.SequenceNode):
        for index, child in enumerate(node.value):
            yield from _walk(child, (*key, index), child.start_mark.line + 1)
