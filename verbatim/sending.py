"""Prepares a user's function for the workers, whether a config names its file or holds the object."""

import inspect
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from common import user_code
from common.config.objects import unwrapped
from common.errors import InputError
from common.user_code import OUR_PACKAGES, UserCode
from verbatim.monitoring.console import Console


@dataclass(frozen=True)
class CodeFinder:
    folder: Path  # the config's
    objects: dict[str, Any]

    def __call__(self, reference: str) -> UserCode:
        if reference not in self.objects:
            return user_code.gather(reference, self.folder)
        source, _, name = reference.rpartition(":")
        data, modules = _pickled(function := self.objects[reference], name)
        needs = tuple(filter(None, map(_if_local, sorted(modules))))
        try:
            with _by_value(path for code in needs for path in code.texts):  # the script may have set their variables
                data = _pickled(function, name)[0] if needs else data
        except InputError:
            Console().warn(f"the modules of {name} cannot be copied, so workers import them without your changes")
        function, text = unwrapped(function), {}
        with suppress(OSError, TypeError):  # so that a resume can tell that it has changed
            defined = function if inspect.isroutine(function) or inspect.isclass(function) else type(function)
            text[Path(f"{name}.object.py")] = inspect.getsource(defined).encode()
        return UserCode(source, name, self.folder, text, pickled=data, needs=needs)

    def here(self, reference: str) -> Any:
        """For a function that runs in this process, and so keeps its state."""
        return self.objects[reference] if reference in self.objects else user_code.load(self(reference))


def _pickled(function: Any, name: str) -> tuple[bytes, set[str]]:
    """With the modules that it refers to by name. What a script or a notebook defines goes by value."""
    from ray import cloudpickle

    modules = set()

    class Pickler(cloudpickle.CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if isinstance(value, ModuleType):
                modules.add(value.__name__)
            elif isinstance(value, FunctionType | type) and reduced is NotImplemented:
                modules.add(str(value.__module__))
            return reduced

    try:
        Pickler(data := io.BytesIO()).dump(function)
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to the workers: {error}. Have it make such things as locks, files and clients on "
            "its first call, or name it as file.py:function"
        ) from None
    return data.getvalue(), modules


@contextmanager
def _by_value(files: Iterable[Path]) -> Iterator[None]:
    from ray import cloudpickle

    paths = set(map(str, files))
    loaded = {module for module in list(sys.modules.values()) if isinstance(module, ModuleType)}
    modules = [module for module in loaded if vars(module).get("__file__") in paths and module.__name__ in sys.modules]
    with ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _if_local(name: str) -> UserCode | None:
    """The files of a module that is not installed, and so may be missing on other nodes."""
    path, parts = Path(getattr(sys.modules.get(name), "__file__", None) or ""), name.split(".")
    is_installed = parts[0] in sys.stdlib_module_names or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    if path.suffix != ".py" or is_installed or parts[0] in (*OUR_PACKAGES, "verbatim", "__main__"):
        return None
    return user_code.gather(f"{name}:", path.parents[len(parts) - (path.stem != "__init__")])
