"""What a path, a folder, a glob or a hub name in `data.train` stands for."""

import glob
import re
from collections.abc import Callable
from pathlib import Path

from common.config import DataSource

SUFFIXES = ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # `datasets` writes these


def kind_of(path: Path) -> str:
    """Its suffix, less any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def resolved(source: DataSource, locate: Callable[[str], Path], split: str) -> DataSource:
    """With every file listed, or as a data set of the hub. It raises `ValueError` if there is nothing."""
    if source.dataset:
        return source.model_copy(update={"split": source.split or split})
    files: list[Path] = []
    for name in source.files:
        path = locate(name)
        if path.is_dir():
            files += _in_folder(path)
        elif path.exists():
            files.append(path)
        elif re.search(r"[*?\[]", name):
            files += _matching(path, name)
        elif source.files == [name] and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and _could_be_on_hub(path):
            return DataSource(dataset=name, split=split)
        else:
            raise ValueError(f"there is no file {path}")
    # A link keeps its name, which says what kind of file it is.
    return DataSource(files=list(dict.fromkeys(str(path.parent.resolve() / path.name) for path in files)))


def _could_be_on_hub(path: Path) -> bool:
    return kind_of(path) not in SUFFIXES and not path.parent.exists()


def _matching(path: Path, name: str) -> list[Path]:
    # The folders before the name that was given are no pattern, whatever they are called.
    start = str(path).removesuffix(str(Path(name).expanduser()))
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
    splits = {
        name: path
        for path in found
        for name in re.findall(
            r"(?<![a-z])(train|test|eval|val|dev)(?:ing|id|idation)?(?![a-z])", str(path.relative_to(folder)).lower()
        )[:1]
    }
    if len(splits) > 1:
        first, second, *_ = (path.relative_to(folder) for path in splits.values())
        raise ValueError(
            f"{folder} holds several splits, such as {first} and {second}, which would be mixed. "
            "Name one file, its folder, or a glob such as 'train*'"
        )
    return found


def _is_data(path: Path) -> bool:
    return kind_of(path) in SUFFIXES and path.name not in NOT_DATA and not path.is_dir()
