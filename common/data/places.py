"""What a path, a folder, a glob or a hub name in `data.train` stands for."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath

from common.config import DataSource
from common.urls import Location, Url, expanded

SUFFIXES = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"
PACKED = ".zst", ".bz2", ".xz", ".lz4", ".zip"
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
SPLIT = re.compile(r"(train|test|eval|val|dev|heldout|holdout)(?:ing|id|idation|uation|set)?")
TOPICS = "dev", "testing"  # at the end of a name, as in web-dev
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # `datasets` writes these


def kind_of(path: Path) -> str:
    """Its suffix, less any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def resolved(source: DataSource, locate: Callable[[str], Path], split: str) -> DataSource:
    """With every file listed, or as a data set of the hub. It raises `ValueError` if there is nothing."""
    if source.dataset:
        return source.model_copy(update={"split": source.split or split})
    files: list[Location] = []
    for name in source.files:
        path = Url.parse(name) or locate(name)
        if isinstance(path, Url):
            files += _in_store(path, split)
        elif path.is_dir():
            files += _of_one_split(_in_folder(path), name, split)
        elif path.exists():
            files.append(path)
        elif re.search(r"[*?\[]", name):
            files += _of_one_split(_matching(path, name), name, split)
        elif source.files == [name] and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and _could_be_on_hub(path):
            return DataSource(dataset=name, split=split)
        else:
            raise ValueError(f"there is no file {path}")
    # A link keeps its name, which says what kind of file it is.
    return DataSource(files=list(dict.fromkeys(str(path.parent.resolve() / path.name) for path in files)))


def _in_store(place: Url, split: str) -> list[Url]:
    if place.is_file():
        return [place]
    parts = place.key.parts
    root = Url(PurePosixPath(*takewhile(lambda part: not re.search(r"[*?\[]", part), parts)))
    pattern = str(place.key.relative_to(root.key)) if root != place else "**/*"
    found = [Path(url.key.relative_to(root.key)) for url in sorted(root.files())]
    found = [path for path in found if _is_match(path, pattern) and _is_data(path) and "/." not in f"/{path}"]
    if not found:
        raise ValueError(f"there is no data file at {place}")
    return [root / path for path in _of_one_split(found, str(place), split)]


def _is_match(path: Path, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(str(path), pattern) or fnmatchcase(str(path), pattern.replace("**/", ""))
    return ("/" / path).match(f"/{pattern}")


def _could_be_on_hub(path: Path) -> bool:
    return kind_of(path) not in SUFFIXES and not path.parent.exists()


def _matching(path: Path, name: str) -> list[Path]:
    # The folders before the name that was given are no pattern, whatever they are called.
    start = str(path).removesuffix(str(expanded(name)))
    pattern = glob.escape(start) + str(path).removeprefix(start)
    if found := [Path(match) for match in sorted(glob.glob(pattern, recursive=True)) if _is_data(Path(match))]:  # noqa: PTH207
        return found
    raise ValueError(f"no data file matches {path}")


def _in_folder(folder: Path) -> list[Path]:
    found = [
        path for path in sorted(folder.rglob("*")) if _is_data(path) and "/." not in f"/{path.relative_to(folder)}"
    ]
    if not found:
        raise ValueError(f"{folder} has no file that ends in {', '.join(SUFFIXES)}")
    return found


def _of_one_split(found: list[Path], name: str, split: str) -> list[Path]:
    """A split's word counts if it begins or ends a name, or alone tells two apart. A file with none is to train."""
    shared = os.path.commonpath([path.parent for path in found])
    rivals = defaultdict[tuple[str, ...] | None, dict[str, Path]](dict)  # by their other words, and then by split
    for path in (path.relative_to(shared) for path in found):
        words, starts = _words(str(path)), [word for part in reversed(path.parts) for word in _words(part)[:1]]
        ends = [word for word in words[-1:] if word not in TOPICS]
        begun = next(filter(None, map(SPLIT.fullmatch, starts + ends)), None)
        if begun or split == "train":
            own = begun[1] if begun else split
            rivals[None][own] = rivals[words][own] = path
        for index, word in enumerate(words):
            if named := SPLIT.fullmatch(word):
                rivals[words[:index] + words[index + 1 :]][named[1]] = path
    for first, second, *_ in (splits.values() for splits in rivals.values() if len(splits) > 1):
        raise ValueError(
            f"{name} holds several splits, such as {first} and {second}, which would be mixed. "
            "List the files that you mean, or write a glob such as '*train*'"
        )
    return found


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in WORD.findall(name) if f".{word.lower()}" not in (*SUFFIXES, ".gz"))


def _is_data(path: Path) -> bool:
    """A packed shard counts, so that it is refused and not left out."""
    kind = kind_of(path.with_suffix("") if path.suffix.lower() in PACKED else path)
    return kind in SUFFIXES and path.name not in NOT_DATA and not path.is_dir()
