"""Reads CSV as spreadsheets save it. Every value stays text."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, NamedTuple

from common.errors import InputError

ROWS_BEFORE_HEADER = 20
DELIMITERS = ",;\t|"


class Layout(NamedTuple):
    skipped: int = 0  # lines above the header
    titles: Sequence[list[str]] = ()  # their cells
    delimiter: str = ","
    is_spaced: bool = False  # a space follows each delimiter


def read(text: str, path: Path, headings: Sequence[str], limit: int) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(limit)
    lines = StringIO(text.replace("\ufeff", ""))
    skipped, titles, delimiter, is_spaced = _layout(lines, path, headings)
    lines.seek(0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    names: list[str] = []
    line, is_first = skipped + 1, True
    try:
        for cells in reader:
            place, line = f"{path}:{line}", skipped + reader.line_num + 1
            plain = _plain(cells)
            if not any(plain) or (names and plain in titles):  # files that were joined repeat title and header
                continue
            if not names or (plain[0] in names and sorted(plain) == sorted(names)):
                names = _names(plain, place)
                continue
            if is_first and any(name in headings for name, cell in zip(names, plain, strict=False) if name == cell):
                raise InputError(f"{place}: this line and the one above both look like the header; delete the other")
            is_first = False
            yield place, _record(names, cells, place, delimiter, limit)
    except csv.Error as error:
        cause = f"this row is over the limit of {limit // 2**20} MiB, or " * ("limit" in str(error))
        raise InputError(
            f'{path}:{line}: {cause}a quote in it is not closed where its cell ends. Inside quotes, write " as ""'
        ) from None


def _layout(lines: StringIO, path: Path, headings: Sequence[str]) -> Layout:
    """The header has the best heading, as many cells as most rows, and more names than a title. The first such wins."""
    found: list[tuple[tuple[int, bool, int], Layout]] = []
    for delimiter in "\t" + DELIMITERS if ".tsv" in path.name.lower() else DELIMITERS:
        starts, rows = _first_rows(lines, delimiter, True)
        for index, plain in enumerate(map(_plain, rows[: ROWS_BEFORE_HEADER + 1])):
            best = min((headings.index(name) for name in plain if name in headings), default=len(headings))
            if best < len(headings) or not index:  # with no heading, the message will list what the first row has
                fits = len(plain) == mode(map(len, rows[index + 1 :] or rows[index:]))
                titles = list(map(_plain, rows[:index]))
                found.append(
                    ((-best, fits or best == len(headings), _width(plain)), Layout(starts[index], titles, delimiter))
                )
    if not found:
        return Layout()
    layout = max(found, key=lambda entry: entry[0])[1]
    rows = _first_rows(lines, layout.delimiter, False)[1][len(layout.titles) :]
    later = [cell for cells in rows if len(cells) == len(rows[0]) for cell in cells[1:] if cell]
    return layout._replace(is_spaced=bool(later) and all(cell.startswith(" ") for cell in later))


def _first_rows(lines: StringIO, delimiter: str, is_spaced: bool) -> tuple[list[int], list[list[str]]]:
    """Those that are not blank, and the number of lines above each."""
    lines.seek(0)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced)
    starts, rows, start = [], [], 0
    with suppress(csv.Error):  # reading the rows will name it
        for cells in reader:
            if "".join(cells).strip():
                starts.append(start)
                rows.append(cells)
            if len(rows) > 2 * ROWS_BEFORE_HEADER:
                break
            start = reader.line_num
    return starts, rows


def _plain(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _width(names: list[str]) -> int:
    """The first column may have no name, as pandas puts its index there."""
    return max(index for index, name in enumerate(names, 1) if name)


def _names(names: list[str], place: str) -> list[str]:
    if len(set(names) - {""}) < len(names) - names.count(""):
        twice = next(name for name in names if name and names.count(name) > 1)
        raise InputError(f"{place}: the header has {twice!r:.80} twice; keep one")
    return names


def _record(names: list[str], cells: list[str], place: str, delimiter: str, limit: int) -> dict[str, Any]:
    if len(cells) != len(names) or not names[-1]:
        width = _width(names)
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InputError(
                f"{place}: this row has {len(cells)} cell(s), and the header has {width}. "
                f"Put quotes round any cell that holds {delimiter!r} or a line break"
            )
    if sum(map(len, cells)) > limit:
        raise InputError(f"{place}: this row is over the limit of {limit // 2**20} MiB")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
