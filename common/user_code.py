"""Carries a user's function, with the local modules that it imports, to any node, and loads it there."""

import ast
import ctypes
import difflib
import importlib
import inspect
import math
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from common.errors import InputError

OUR_PACKAGES = ("common", "actors", "learner")
HOME = Path(__file__).parent.parent  # of those


@dataclass(frozen=True)
class UserCode:
    source: str  # a file's path, or a module's name
    function: str
    root: Path  # where its imports are looked for
    files: dict[Path, bytes]  # relative to the root
    options: dict[str, Any] = field(default_factory=dict)  # more keywords for each call
    is_built_in: bool = False
    imports_itself: bool = False  # through its local modules, so that it needs its own name
    pickled: bytes = b""  # an object from the user's own process, which is never stored
    needs: tuple["UserCode", ...] = ()  # the local modules that this object refers to

    @property
    def texts(self) -> dict[Path, bytes]:
        """What the run keeps a copy of."""
        return {code.root / path: text for code in (self, *self.needs) for path, text in code.files.items()}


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
    imported: set[Path] = set()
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
            if root == HOME and module.partition(".")[0] in (*OUR_PACKAGES, "verbatim"):  # a script in our checkout
                continue
            if found and (name := module.partition(".")[0]) in OUR_PACKAGES:
                raise InputError(f"{found[0]} cannot be imported, as Verbatim has a package called {name}; rename it")
            pending += found
            imported.update(found if path != Path(source) else [])
    return UserCode(source, function, root, files, imports_itself=Path(source) in imported)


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


class _Gathered(SourceFileLoader):
    """Imports the bytes that start-up read, under the file's own path, so that data files beside it are found."""

    modules: ClassVar[dict[str, tuple[Path, bytes]]] = {}

    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if name not in cls.modules:
            return None
        return spec_from_file_location(name, path := str(cls.modules[name][0]), loader=cls(name, path))

    def get_data(self, path: str) -> bytes:
        return self.modules[self.name][1] if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> NoReturn:
        raise OSError("cached bytecode may be that of another version")


def _offer(code: UserCode) -> None:
    """Makes the local modules importable, whatever has become of their files."""
    if _Gathered not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Gathered)
    if code.files and str(code.root) not in sys.path:  # for an import whose name is computed
        sys.path.insert(0, str(code.root))
    packages = {folder / "__init__.py": b"" for path in code.files for folder in path.parents[:-1]}
    for path, text in (packages | code.files).items():
        if code.root / path == Path(code.source) and not code.imports_itself:
            continue
        name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
        first, first_text = _Gathered.modules.setdefault(name, (code.root / path, text))
        if first != code.root / path and (text != first_text or b"__file__" in text):
            raise InputError(f"{first} and {code.root / path} would both be imported as {name}; rename one")


def load(code: UserCode) -> Callable[..., Any]:
    if code.pickled:
        for needed in code.needs:
            _offer(needed)
        try:
            return pickle.loads(code.pickled)
        except Exception as error:
            raise InputError(f"{code.function} cannot be loaded in a worker: {describe(error)}") from None
    _offer(code)
    try:
        module = importlib.import_module(_name_of(code) if code.source.endswith(".py") else code.source)
    except (Exception, SystemExit) as error:
        raise InputError(f"{code.source}: importing it failed: {describe(error)}") from None
    if not callable(function := getattr(module, code.function, None)):
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(code.function, dir(module), 1))
        raise InputError(f"{code.source} has no function called {code.function}{hint}")
    return function


def _name_of(code: UserCode) -> str:
    """The file's own, unless that is taken: it may be a user's `math.py`, or a second folder's `rewards.py`."""
    path = Path(code.source)
    name, entry = path.stem.replace(".", "_"), (path, code.files[Path(path.name)])
    while getattr(sys.modules.get(name), "__file__", None) != str(path):
        if name not in sys.modules and _Gathered.modules.setdefault(name, entry) == entry:
            break
        name += "_"
    return name


def keywords_of(function: Callable[..., Any], offered: Iterable[str]) -> list[str]:
    """Those that it takes after its first argument. It raises `TypeError` if it cannot be called with them."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a function that is written in C may have none
        return []
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    keywords = [name for name in offered if takes_any or name in signature.parameters]
    signature.bind(None, **dict.fromkeys(keywords))
    return keywords


def interrupt(thread: int) -> None:
    """Python code stops at this exception, but a call that sleeps or is in C may not."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))


def finite(value: Any) -> float | None:
    """A reward that a user's code returned, if it is a finite number."""
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    return None


def describe(error: BaseException) -> str:
    """An exception in one line, with the place where the user's code raised it or called what did."""
    ours = (*(f"{HOME / name}/" for name in OUR_PACKAGES), "<frozen", "<string")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    frames = [frame for frame in frames if "/lib/python" not in frame.filename]
    place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {str(error)[:300]}{place}"
