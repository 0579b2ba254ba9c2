"""Reads CSV as spreadsheets save it. Every value stays text."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import StringIO
from itertools import islice
from pathlib import Path

from common.errors import InputError

ROWS_BEFORE_HEADER = 20
DELIMITERS = ",;\t|"
SKIP = "Set data.skip_lines to the number of lines above the header"
TOTALS = {"total", "totals", "subtotal", "grand total"}


def read(
    text: str, path: Path, headings: Sequence[str], skip_lines: int | None, limit: int
) -> Iterator[tuple[str, dict[str, str | None]]]:
    """The header is the row that has one of the `headings`. Where that is not one row, `skip_lines` says which."""
    csv.field_size_limit(limit)
    lines = StringIO(text.replace("\ufeff", ""))
    skipped, delimiter = _find_header(lines, path, headings, skip_lines)
    first_rows = _first_rows(lines, delimiter, 0, False)
    titles = [_plain(cells) for start, cells in first_rows.items() if start < skipped]
    below = [cells for start, cells in first_rows.items() if start >= skipped]
    later = [cell for cells in below if len(cells) == len(below[0]) for cell in cells[1:] if cell]
    is_spaced = bool(later) and all(cell.startswith(" ") for cell in later)  # a space follows each delimiter
    lines.seek(0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    names: list[str] = []
    line, title, last = skipped + 1, "", ("", header)
    try:
        for cells in reader:
            place, line = f"{path}:{line}", skipped + reader.line_num + 1
            if not (plain := _plain(cells)):
                continue
            is_like_header = not names or (plain[0] in names and sorted(plain) == sorted(names))
            if is_like_header and (
                not names or title or cells[: len(plain)] == header
            ):  # files that were joined repeat it
                header, names, title = cells[: len(plain)], _names(plain, place), ""
            elif plain in titles:
                title = title or place
            elif is_like_header and skip_lines != skipped:
                raise InputError(
                    f"{place}: this line has the header's names in another order or spelling. If it begins another "
                    f"table, put that in a file of its own. If it is a row, set data.skip_lines: {skipped}"
                )
            elif title:
                break
            else:
                last = place, plain
                yield place, _record(names, cells, place, delimiter, limit)
    except csv.Error as error:
        cause = f"this row is over the limit of {limit // 2**20} MiB, or " if "limit" in str(error) else ""
        raise InputError(
            f'{path}:{line}: {cause}a quote in it is not closed where its cell ends. Inside quotes, write " as ""'
        ) from None
    if title:
        raise InputError(f"{title}: this line repeats the title. Delete it, or if it is a row, delete the title")
    if _is_total(last[1]):
        raise InputError(f"{last[0]}: this last row looks like a sheet's total. Delete it, or move it up to keep it")


def _is_total(cells: list[str]) -> bool:
    """The word, and after it only figures."""
    label, *others = list(filter(None, cells)) or [""]
    return label.rstrip(": ") in TOTALS and not any(map(str.isalpha, "".join(others)))


def _find_header(lines: StringIO, path: Path, headings: Sequence[str], skip_lines: int | None) -> tuple[int, str]:
    """The lines above it, and its delimiter. With no heading anywhere, a message will list what the first row has."""
    delimiters = "\t" + DELIMITERS if ".tsv" in path.name.lower() else DELIMITERS
    named: dict[frozenset[str], tuple[int, str]] = {}  # by their cells, as files that were joined repeat the header
    for delimiter in delimiters:
        for start, cells in _first_rows(lines, delimiter, 0, True).items():
            if not (names := frozenset(_plain(cells))).isdisjoint(headings):
                named.setdefault(names, (start, delimiter))
    if named and (skip_lines is None or len({start for start, _ in named.values()}) == 1):
        names, (first, delimiter) = min(named.items(), key=lambda entry: entry[1][0])
        as_sure = headings[: 1 + min(headings.index(name) for name in names if name in headings)]
        if rivals := [start for other, (start, _) in named.items() if start > first and other & set(as_sure)]:
            raise InputError(
                f"{path}:{min(rivals) + 1}: this line and line {first + 1} both look like the header. {SKIP}"
            )
        return first, delimiter
    rows = {d: next(iter(_first_rows(lines, d, skip_lines or 0, True).values()), []) for d in delimiters}
    return skip_lines or 0, max(rows, key=lambda d: (not set(_plain(rows[d])).isdisjoint(headings), len(rows[d])))


def _first_rows(lines: StringIO, delimiter: str, skipped: int, is_spaced: bool) -> dict[int, list[str]]:
    """Those that are not blank, by the number of lines above each."""
    lines.seek(0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=is_spaced)
    rows, start = dict[int, list[str]](), skipped
    with suppress(csv.Error):  # reading the rows will name it
        while len(rows) <= ROWS_BEFORE_HEADER and (cells := next(reader, None)) is not None:
            if "".join(cells).strip():
                rows[start] = cells
            start = skipped + reader.line_num
    return rows


def _plain(cells: list[str]) -> list[str]:
    """Without the empty cells with which a spreadsheet pads a row."""
    plain = [cell.strip().lower() for cell in cells]
    while plain and not plain[-1]:
        plain.pop()
    return plain


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _names(names: list[str], place: str) -> list[str]:
    if twice := repeated(filter(None, names)):
        raise InputError(f"{place}: the header has {twice!r:.80} twice; keep one")
    return names


def _record(names: list[str], cells: list[str], place: str, delimiter: str, limit: int) -> dict[str, str | None]:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise InputError(
            f"{place}: this row has {len(cells)} cell(s), and the header has {len(names)}. "
            f"Put quotes round any cell that holds {delimiter!r} or a line break. Or is the header wrong? {SKIP}"
        )
    if sum(map(len, cells)) > limit:
        raise InputError(f"{place}: this row is over the limit of {limit // 2**20} MiB")
    return {name: cell or None for name, cell in zip(names, cells, strict=False) if name}
