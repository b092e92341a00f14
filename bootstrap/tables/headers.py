"""Finds the lines of a CSV file that are neither its header nor rows, such as a title or a line of units.

Each is refused with a ValueError that shows it. A `frame` here is a piece of the file, with every column as text.
"""

import csv
import io
import re
from collections.abc import Iterable

import polars as pl

from ...model.data import values
from ..settings import TableSettings
from .spellings import FORMATTED_NUMBER

_JUDGED_ROWS = 500  # more would take longer in a wide table
_FEWEST_ROWS = 10  # with a value, to say what a column holds
_MOST_HEADERS = 3  # lines below the first that may be headers too, and so are not judged by
_SHOWN_CHARACTERS = 100  # of a line in an error


def as_written(cells: Iterable[str | None], separator: str) -> str:
    """A line for an error's message: quoted, cut short, and without the names that polars makes up."""
    line = separator.join(re.sub(r"_duplicated_\d+$", "", cell or "") for cell in cells)
    if len(line) > _SHOWN_CHARACTERS:
        line = line[: _SHOWN_CHARACTERS - 3] + "..."
    return repr(line)


def why_unreadable(data: bytes, separator: str, skip_rows: int, numbered: bool) -> str:
    """The message for `data` that polars could not read, which does not say why. If `numbered`, it numbers the line."""
    lines = io.StringIO(data.decode("utf-8-sig", "replace"), newline="").readlines()[skip_rows:]
    reader = csv.reader(lines, delimiter=separator, strict=True)
    fault = "a row has a stray quote"
    try:
        header = next(filter(None, reader), [])
        if long_row := next((row for row in reader if len(row) > len(header)), None):
            place = f"line {skip_rows + reader.line_num:,}" if numbered else "a line"
            fault = f"{place}, {as_written(long_row, separator)}, has more fields than the header, "
            fault += as_written(header, separator)
    except csv.Error:
        line = lines[reader.line_num - 1].rstrip()
        fault = f"a stray quote is in or above the line {as_written([line], '')}"
    return (
        f"{fault}. If the fields are not separated by {separator!r}, give --separator; "
        "if a title stands above the header, give --skip-rows"
    )


def refuse_separator_line(data: bytes, skip_rows: int) -> None:
    """Refuse a file that begins with a line such as sep=; which is meant for Excel, unless that is skipped."""
    line = re.match(rb'(?:\xef\xbb\xbf)?"?(sep=([ -~\t]))"?[,;\t]*\r?\n', data)
    if line and not skip_rows:
        separator = line[2].decode().replace("\t", "tab")
        raise ValueError(f"line 1, {line[1].decode()!r}, is no header; give --skip-rows 1 --separator {separator!r}")


def refuse_repeated_header(frame: pl.DataFrame, separator: str) -> None:
    """Refuse a row that equals the header, as joining files with `cat` leaves. It may have a byte order mark."""
    last = frame.columns[-1]
    for row in frame.filter(frame[last] == last).head(_JUDGED_ROWS).iter_rows():
        if list(row[1:]) == frame.columns[1:] and (row[0] or "").lstrip("\ufeff") == frame.columns[0]:
            raise ValueError(f"the header, {as_written(frame.columns, separator)}, is repeated among the rows")


def refuse_second_header(frame: pl.DataFrame, separator: str, settings: TableSettings) -> None:
    """Refuse a first row that is a line of units, types or further names."""
    if _has_odd_first_row(frame.head(_JUDGED_ROWS), values.MISSING_WORDS.union(settings.missing or ())):
        raise ValueError(
            f"line {settings.skip_rows + 2}, {as_written(frame.row(0), separator)}, is unlike the rows below it. "
            "If it holds units or a second header, delete it; if it is the header, and "
            f"{as_written(frame.columns, separator)} is a title, give --skip-rows"
        )


def _has_odd_first_row(frame: pl.DataFrame, missing: frozenset[str]) -> bool:
    """Whether the first row fits no column, and stands out in one of numbers or in two of recurring categories."""
    if len(frame) < _MOST_HEADERS + _FEWEST_ROWS:
        return False
    odd_among_numbers = 0
    odd_among_categories = 0
    for column in frame:
        cells = column.str.strip_chars()
        first = cells[0]
        if values.is_missing(first, missing):
            continue
        below = cells[_MOST_HEADERS:].drop_nulls()
        below = below.filter(~below.str.to_lowercase().is_in(missing))
        if len(below) < _FEWEST_ROWS:
            continue
        if (below == first).any():
            return False
        if _are_numbers(below):
            if _are_numbers(cells[:1]):
                return False
            odd_among_numbers += 1
        elif not below.is_unique().any():
            odd_among_categories += 1
    return odd_among_numbers >= 1 or odd_among_categories >= 2


def _are_numbers(cells: pl.Series) -> bool:
    """Whether each cell is a number, plain or formatted."""
    is_plain = cells.cast(pl.Float64, strict=False).is_not_null()
    return (is_plain | cells.str.contains(FORMATTED_NUMBER)).all()
