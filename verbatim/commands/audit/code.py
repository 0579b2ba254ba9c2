"""Finds the places in a user's Python files where decoding erases special tokens. It runs none of them."""

import ast
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from common.errors import InputError

OPTION = "skip_special_tokens"


@dataclass(frozen=True)
class Hit:
    place: str
    what: str


def scan(root: Path) -> tuple[list[Hit], list[str]]:
    """The hits, and the files that could not be read with the reason for each."""
    paths = [root] if root.is_file() else list(_python_files(root))
    if not paths:
        raise InputError(f"--code: there is no Python file in {root}")
    hits, unread = [], []
    for path in paths:
        try:
            hits += scan_source(path.read_bytes(), str(path))
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            unread.append(f"{path}: {error}")
    return hits, unread


def scan_source(source: bytes, name: str) -> list[Hit]:
    with warnings.catch_warnings(action="ignore"):  # of the user's escapes, which are not our business
        nodes = list(ast.walk(ast.parse(source, name)))
    samplers = {"SamplingParams"} | {n.asname for n in nodes if isinstance(n, ast.alias) and n.name == "SamplingParams"}
    found = sorted((getattr(node, "lineno", 0), what) for node in nodes if (what := _fault(node, samplers)))
    return [Hit(f"{name}:{line}", what) for line, what in found]


def _fault(node: ast.AST, samplers: set[str | None]) -> str | None:
    match node:
        case ast.keyword(arg=name, value=ast.Constant(value=True)) if name == OPTION:
            return f"{OPTION}=True"
        case ast.Dict(keys=keys, values=values):
            pairs = [(getattr(key, "value", None), value) for key, value in zip(keys, values, strict=True)]
            if any(key == OPTION and _is(value, True) for key, value in pairs):
                return f"{OPTION}=True"
        case ast.Assign(targets=targets, value=ast.Constant(value=True)):
            if any(re.search(rf"{OPTION}('\])?$", ast.unparse(target)) for target in targets):
                return f"{OPTION}=True"
        case ast.Call(func=ast.Attribute(attr="decode" | "batch_decode"), args=[_, ast.Constant(value=True), *_]):
            return f"{OPTION}=True, as the second argument"
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in samplers:
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            if OPTION not in given and not _is(given.get("detokenize"), False):
                return f"a SamplingParams that leaves {OPTION} on" + (
                    ", unless its ** turns it off" if None in given else ""
                )
    return None


def _is(node: ast.expr | None, value: bool) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def _python_files(root: Path) -> Iterator[Path]:
    for folder, children, names in os.walk(root):
        # Installed packages are not the user's code.
        children[:] = sorted(
            name
            for name in children
            if not (name.startswith(".") or name == "site-packages" or Path(folder, name, "pyvenv.cfg").exists())
        )
        yield from (path for name in sorted(names) if name.endswith(".py") and (path := Path(folder, name)).is_file())
