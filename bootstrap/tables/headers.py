"""Lines of a CSV file that are neither its header nor rows. Each is refused, and shown."""

import csv
import io
import re
from collections.abc import Iterable

import polars as pl

from ...model.data import values
from ..settings import TableSettings
from .spellings import DRESSED_NUMBER

_JUDGED_ROWS, _FEWEST_ROWS = 500, 10
_MOST_HEADERS = 3  # lines below the first


def as_written(cells: Iterable[str | None], separator: str) -> str:
    """A line, without the names that polars makes up."""
    line = separator.join(re.sub(r"_duplicated_\d+$", "", cell or "") for cell in cells)
    return repr(line if len(line) <= 100 else line[:97] + "...")


def uneven_line(data: bytes, separator: str, skip_rows: int, numbered: bool) -> str:
    """Why polars could not read `data`, which it does not say."""
    lines = io.StringIO(data.decode("utf-8-sig", "replace"), newline="").readlines()[skip_rows:]
    reader, found = csv.reader(lines, delimiter=separator, strict=True), "a row has a stray quote"
    try:
        header = next(filter(None, reader), [])
        if long := next((row for row in reader if len(row) > len(header)), None):
            place = f"line {skip_rows + reader.line_num:,}" if numbered else "a line"
            found = f"{place}, {as_written(long, separator)}, has more fields than the header, "
            found += as_written(header, separator)
    except csv.Error:
        found = f"a stray quote is in or above the line {as_written([lines[reader.line_num - 1].rstrip()], '')}"
    return (
        f"{found}. If the fields are not separated by {separator!r}, give --separator; "
        "if a title stands above the header, give --skip-rows"
    )


def refuse_separator_line(data: bytes, skip_rows: int) -> None:
    if not skip_rows and (line := re.match(rb'(?:\xef\xbb\xbf)?"?(sep=([ -~\t]))"?[,;\t]*\r?\n', data)):
        separator = line[2].decode().replace("\t", "tab")
        raise ValueError(f"line 1, {line[1].decode()!r}, is no header; give --skip-rows 1 --separator {separator!r}")


def refuse_repeated_header(frame: pl.DataFrame, separator: str) -> None:
    """As joining files with `cat` leaves."""
    last = frame.columns[-1]
    for row in frame.filter(frame[last] == last).head(_JUDGED_ROWS).iter_rows():
        if list(row[1:]) == frame.columns[1:] and (row[0] or "").lstrip("\ufeff") == frame.columns[0]:
            raise ValueError(f"the header, {as_written(frame.columns, separator)}, is repeated among the rows")


def refuse_second_header(frame: pl.DataFrame, separator: str, settings: TableSettings) -> None:
    """A line of units, types or further names fits none of the columns that hold numbers or a few names."""
    if len(frame) < _MOST_HEADERS + _FEWEST_ROWS:
        return
    missing, strays = values.MISSING_WORDS.union(settings.missing or ()), 0
    for column in frame.head(_JUDGED_ROWS):
        cells = column.str.strip_chars()
        if values.is_missing(first := cells[0], missing):
            continue
        below = cells[_MOST_HEADERS:].drop_nulls()
        if len(below := below.filter(~below.str.to_lowercase().is_in(missing))) < _FEWEST_ROWS:
            continue
        if (below == first).any():
            return
        if _are_numbers(below):
            if _are_numbers(cells[:1]):
                return
            strays += 2
        else:
            strays += not below.is_unique().any()
    if strays >= 2:
        raise ValueError(
            f"line {settings.skip_rows + 2}, {as_written(frame.row(0), separator)}, is unlike the rows below it. "
            "If it holds units or a second header, delete it; if it is the header, and "
            f"{as_written(frame.columns, separator)} is a title, give --skip-rows"
        )


def _are_numbers(cells: pl.Series) -> bool:
    return (cells.cast(pl.Float64, strict=False).is_not_null() | cells.str.contains(DRESSED_NUMBER)).all()
