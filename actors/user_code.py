"""Carries a user's function, with the local modules that it imports, to any node, and loads it there."""

import ast
import difflib
import importlib
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from common.errors import InputError

OUR_PACKAGES = ("common", "actors", "learner")


@dataclass(frozen=True)
class UserCode:
    source: str  # a file's path, or a module's name
    function: str
    root: Path  # where its imports are looked for
    files: dict[Path, bytes]  # relative to the root
    options: dict[str, Any] = field(default_factory=dict)  # more keywords for each call
    is_built_in: bool = False


class Host:
    """A process that runs users' code."""

    def __init__(self, gpus: str = "") -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus  # Ray would show an actor that reserves none all of the node's


def gather(reference: str, folder: Path) -> UserCode:
    """Reads `file.py:function` or `module:function` without running it. A module not in `folder` is installed."""
    source, _, function = reference.rpartition(":")
    root = Path(source).parent if source.endswith(".py") else folder
    pending = [Path(source)] if source.endswith(".py") else list(_files(root, source))
    files: dict[Path, bytes] = {}
    while pending:
        path = pending.pop()
        if (relative := path.relative_to(root)) in files:
            continue
        try:
            files[relative] = path.read_bytes()
            tree = ast.parse(files[relative], path)
        except OSError as error:
            raise InputError(f"{path}: cannot read the file: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{path}:{getattr(error, 'lineno', None) or 1}: not valid Python: {error}") from None
        for module in _imports(tree, relative.parent.parts):
            found = list(_files(root, module))
            if found and (name := module.partition(".")[0]) in OUR_PACKAGES:
                raise InputError(f"{found[0]} cannot be imported, as Verbatim has a package called {name}; rename it")
            pending += found
    return UserCode(source, function, root, files)


def _imports(tree: ast.AST, package: tuple[str, ...]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, [*parent, node.module, alias.name])) for alias in node.names)


def _files(root: Path, module: str) -> Iterator[Path]:
    for part in filter(None, module.split(".")):
        root = root / part
        yield from (path for path in (root.with_name(f"{part}.py"), root / "__init__.py") if path.is_file())


def load(code: UserCode, scratch: Path) -> Callable[..., Any]:
    """Imports from the user's own folder if this node has it unchanged, so that data files beside it are found."""
    root = code.root
    if not all((root / path).is_file() and (root / path).read_bytes() == text for path, text in code.files.items()):
        root = scratch / str(os.getpid()) / root.relative_to(root.anchor)  # no process imports what another writes
        for path, text in code.files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(text)
    if code.files and str(root) not in sys.path:
        sys.path.insert(0, str(root))
    try:
        is_file = code.source.endswith(".py")
        module = _import_file(root / Path(code.source).name) if is_file else importlib.import_module(code.source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{code.source}: importing it failed: {describe(error)}") from None
    if not callable(function := getattr(module, code.function, None)):
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(code.function, dir(module), 1))
        raise InputError(f"{code.source} has no function called {code.function}{hint}")
    return function


def _import_file(path: Path) -> Any:
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    name = path.stem
    while name in sys.modules:  # such as a user's `math.py`, or a second folder's `rewards.py`
        name += "_"
    spec = spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def finite(value: Any) -> float | None:
    """A reward that a user's code returned, if it is a finite number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    return None


def describe(error: BaseException) -> str:
    """An exception in one line, with the place where the user's code raised it or called what did."""
    ours = (str(Path(__file__).parent), "<")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = [frame for frame in frames if "/lib/python" not in frame.filename]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"
