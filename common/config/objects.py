"""Where a config names a file or a function, a mapping may hold the thing itself. The settings then have its name."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from common.config import PYTHON
from common.errors import InputError
from common.urls import Url

TASK = r"(tasks\.[^.]*\.)?"
CODE = re.compile(
    rf"{TASK}(rewards\.\d+(\.function)?|tools\.\d+|environment(\..*)?|agent(\.function)?)"
    r"|callbacks\.\d+|train\.(loss|advantage)"
)
LISTS_OF_CODE = re.compile(rf"{TASK}(rewards|tools)|callbacks")
DATA = re.compile(rf"{TASK}data\.(train|eval)")


def named(value: Any, objects: dict[str, Any], key: str = "") -> Any:
    """A copy of the mapping with a name in each object's place. `objects` gets them, by those names."""
    if callable(value) and LISTS_OF_CODE.fullmatch(key):
        value = [value]
    if callable(value) and CODE.fullmatch(key):
        return _keep_function(value, objects, key)
    if DATA.fullmatch(key) and (rows := _rows(value, key)) is not None:
        objects[name := PYTHON + _fingerprint(rows, key)] = rows
        return {"dataset": name}
    if isinstance(value, Mapping):
        return {name: named(own, objects, f"{key}.{name}".lstrip(".")) for name, own in value.items()}
    if type(value) in (list, tuple):
        return [named(own, objects, f"{key}.{index}") for index, own in enumerate(value)]
    return str(value) if isinstance(value, Url) else value


def unwrapped(function: Any) -> Any:
    return unwrapped(function.func) if isinstance(function, partial) else function


def spelt(value: Any) -> object:
    """For JSON that is hashed, and so must be the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return value.tolist() if hasattr(value, "tolist") else re.sub(r" at 0x\w+", "", repr(value))


def _keep_function(function: Any, objects: dict[str, Any], key: str) -> str:
    inner = function if hasattr(function, "__name__") else unwrapped(function)
    name = re.sub(r"^(?=\d|$)", "_", re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__)))
    if key.startswith("callbacks"):  # a resume may change them, so they must not take another's name
        name = f"callback_{name}"
    reference, number = PYTHON + name, 1
    while objects.setdefault(reference, function) != function:
        if key.split(".")[-2:-1] == ["tools"]:  # the model calls it by its name
            raise InputError(f"{key}: another function of this config is also called {name}; rename one")
        number += 1
        reference = f"{PYTHON}{name}_{number}"
    return reference


def _rows(value: Any, key: str) -> list[Any] | None:
    """None if it is not data, but says where data is."""
    if isinstance(value, list | tuple):
        return list(value) if any(isinstance(row, Mapping) for row in value) else None
    if (kind := type(value).__name__) in ("DatasetDict", "IterableDatasetDict"):
        raise InputError(f"{key}: this has the splits {', '.join(map(str, value))}; choose one, as in data['train']")
    if kind == "IterableDataset" or hasattr(value, "__next__"):
        raise InputError(f"{key}: a stream has no known end; take the rows that you want, as in list(data.take(10000))")
    if hasattr(value, "with_format"):  # the custom format is a user's transform, and the others give tensors
        return list(value if value.format["type"] == "custom" else _undecoded(value.with_format(None)))
    if not hasattr(value, "__arrow_c_stream__"):
        return None
    import pyarrow as pa  # here, as a mistake in a config should not wait for it

    try:
        table = pa.table(value)
        if len(set(table.column_names)) < table.num_columns:
            raise ValueError("two columns have the same name")
        return table.to_pylist(maps_as_pydicts="strict")
    except (pa.ArrowException, ValueError, KeyError) as error:
        raise InputError(f"{key}: this table cannot be read ({error}); give a list of dicts") from None


def _undecoded(dataset: Any) -> Any:
    """Its images stay files, which are far smaller than their pixels."""
    from datasets import Image, List

    for name, feature in dataset.features.items():
        if isinstance(getattr(feature, "feature", feature), Image):
            plain = Image(decode=False)
            dataset = dataset.cast_column(name, plain if isinstance(feature, Image) else List(plain))
    return dataset


def _fingerprint(rows: list[Any], key: str) -> str:
    """Of their content, which a resume compares."""
    found, encode = hashlib.sha256(), json.JSONEncoder(default=spelt).encode
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, Mapping) and all(isinstance(name, str) for name in row)):
            raise InputError(f'{key}, row {number}: a row must be a dict such as {{"prompt": "..."}}, not {row!r:.80}')
        try:
            found.update(encode(dict(row)).encode())
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{key}, row {number}: {error}") from None
    return found.hexdigest()[:16]
