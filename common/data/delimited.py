"""Reads CSV as spreadsheets save it. Every value stays text."""

import csv
from collections.abc import Collection, Iterator
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

from common.errors import InputError

LINES_BEFORE_HEADER = 20
DELIMITERS = ",;\t|"


def read(text: str, path: Path, headings: Collection[str], limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(limit)
    lines = StringIO(text.replace("\ufeff", ""))
    skipped, delimiter, is_spaced = _find_header(list(islice(lines, LINES_BEFORE_HEADER + 1)), path, headings)
    lines.seek(0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    line = skipped + 1
    try:
        for cells in reader:
            place, line = f"{path}:{line}", skipped + reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not names:
                header, names = cells, _names(cells, place)
            elif cells != header:  # files that were joined repeat it
                yield place, _record(names, cells, place, delimiter, limit)
    except csv.Error as error:
        cause = f"this row is over the limit of {limit // 2**20} MiB, or " * ("limit" in str(error))
        raise InputError(
            f'{path}:{line}: {cause}a quote in it is not closed where its cell ends. Inside quotes, write " as ""'
        ) from None


def _find_header(lines: list[str], path: Path, headings: Collection[str]) -> tuple[int, str, bool]:
    """The lines above it, its delimiter, and whether a space follows that. A title has fewer cells than it."""
    found = []
    for index, line in enumerate(lines):
        for delimiter in "\t" + DELIMITERS if ".tsv" in path.name.lower() else DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().lower() for cell in cells if cell.strip()]
            rank = not set(headings).isdisjoint(names), len(names)
            found.append((rank, index, delimiter, f"{delimiter} " in line.rstrip()))
    if not any(has_heading for (has_heading, _), *_ in found):  # the message will list what the first line has
        first = next((index for index, line in enumerate(lines) if line.strip()), 0)
        found = [entry for entry in found if entry[1] == first]
    return max(found, key=lambda entry: entry[0])[1:] if found else (0, ",", False)


def _names(cells: list[str], place: str) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    if len(set(names) - {""}) < len(names) - names.count(""):
        twice = next(name for name in names if name and names.count(name) > 1)
        raise InputError(f"{place}: the header has {twice!r:.80} twice; keep one")
    return names


def _record(names: list[str], cells: list[str], place: str, delimiter: str, limit: int) -> dict[str, Any]:
    # The first column may have no name, as pandas puts its index there.
    if len(cells) != len(names) or not names[-1]:
        width = max(index for index, name in enumerate(names, 1) if name)
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{place}: this row has {len(cells)} cell(s), and the header has {width}. "
                f"Put quotes round any cell that holds {delimiter!r} or a line break"
            )
    if sum(map(len, cells)) > limit:
        raise InputError(f"{place}: this row is over the limit of {limit // 2**20} MiB")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
