"""Reads one file of a table, piece by piece, so that a long one need not fit in memory.

It may be Parquet, JSON Lines, or delimited text (CSV or TSV). A fault in it is raised as a ValueError, and `read_file`
adds the file's name.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl

from ...model.data.json_objects import parse_object
from ...model.errors import DeepGBMError
from ..settings import TableSettings
from . import headers
from .locations import FORMATS, file_format
from .objects import check_width, frames_of_objects

# The size of a piece. Larger ones are read sooner, and take more memory.
_TEXT_BYTES = 2**24
_PARQUET_CELLS = 2**22
_PARQUET_ROWS = 2**18
_QUOTED_AFTER_SPACES = r'^ +"(.*)" *$'
_NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"


def read_file(path: Path, settings: TableSettings) -> Iterator[pl.DataFrame]:
    """The file's pieces. Parquet keeps its types. Any other column is text, so that nothing is rounded."""
    try:
        match file_format(path):
            case "parquet":
                yield from _read_parquet(path)
            case "json":
                yield from frames_of_objects(_json_lines(path))
            case "csv":
                yield from _read_delimited(path, settings.separator or ",", settings)
            case "tsv":
                yield from _read_delimited(path, settings.separator or "\t", settings)
            case _:
                raise ValueError(f"its name must end in one of {', '.join(FORMATS)}, with or without .gz")
    except pl.exceptions.NoDataError:
        raise DeepGBMError(f"cannot read {path}: it is empty") from None
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
    ) as error:
        raise DeepGBMError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _opened(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _read_parquet(path: Path) -> Iterator[pl.DataFrame]:
    """The file's pieces, at least one. Each is a query, since one for the whole file would keep all of it mapped."""
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    width = len(scan.collect_schema())
    check_width(width)
    piece_rows = min(_PARQUET_ROWS, _PARQUET_CELLS // max(width, 1))
    rows = scan.select(pl.len()).collect().item()
    for start in range(0, max(rows, 1), piece_rows):
        yield scan.slice(start, piece_rows).collect()


def _read_delimited(path: Path, separator: str, settings: TableSettings) -> Iterator[pl.DataFrame]:
    """The pieces of a CSV or TSV file. The first one's header is checked, and then put before each later piece."""
    with _opened(path) as file:
        data = _whole_rows(file)
        headers.refuse_separator_line(data, settings.skip_rows)
        frame = _parse(data, separator, settings.skip_rows, is_first=True)
        _check_header(frame.columns, separator)
        headers.refuse_second_header(frame, separator, settings)
        header = frame.clear().write_csv(separator=separator).encode()
        yield _trimmed(frame)
        while data := _whole_rows(file):
            yield _trimmed(_parse(header + data, separator, skip_rows=0, is_first=False))


def _whole_rows(file: IO[bytes] | gzip.GzipFile) -> bytes:
    """The file's next piece, which stops at the end of a line that is not within quotes. Empty at the file's end."""
    parts = [file.read(_TEXT_BYTES) + file.readline()]
    quotes = parts[0].count(b'"')
    while quotes % 2:
        line = file.readline()
        if not line:
            break
        parts.append(line)
        quotes += line.count(b'"')
    return b"".join(parts)


def _parse(data: bytes, separator: str, skip_rows: int, is_first: bool) -> pl.DataFrame:
    """A piece that has a header, as columns of text. Only in the first piece can an error give a line's number."""
    try:
        frame = pl.read_csv(data, separator=separator, skip_lines=skip_rows, infer_schema=False)
    except pl.exceptions.ComputeError as error:
        if "utf-8" in str(error).lower() or b"\0" in data[:100]:  # UTF-16 is full of zero bytes
            raise ValueError(_NOT_UTF8) from None
        raise ValueError(headers.why_unreadable(data, separator, skip_rows, numbered=is_first)) from None
    if frame.width > 1:
        headers.refuse_repeated_header(frame, separator)
    return frame


def _check_header(names: list[str], separator: str) -> None:
    """Refuse a header that shows the file to be misread, or that repeats a name. polars takes any without complaint."""
    check_width(len(names))
    for name in names:
        if "\ufffd" in name or "\0" in name:
            raise ValueError(_NOT_UTF8)
        if "\r" in name.replace("\r\n", ""):
            raise ValueError("its lines end in CR alone; save it with LF or CRLF line ends")
        twin = re.fullmatch(r"(.+)_duplicated_\d+", name)  # as polars renames a repeated name
        if twin and twin[1] in names:
            raise ValueError(
                f"two columns are named {twin[1]!r} in the header, {headers.as_written(names, separator)}. "
                "If the header is a line below that, give --skip-rows"
            )
    if len(names) == 1 and names != ["prediction"]:  # which is what `deepgbm predict` may print
        raise ValueError(
            f"it has one column, {names[0][:60]!r}. If the fields are not separated by {separator!r}, give --separator"
        )


def _trimmed(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame without the spaces beside its separators, if its header has any and its names stay distinct.

    After a space, polars takes quotes for a part of the value, so those go too.
    """
    if all(name == name.strip() for name in frame.columns):
        return frame
    names = [re.sub(_QUOTED_AFTER_SPACES, r"\1", name).strip() for name in frame.columns]
    if len(set(names)) < len(names):
        return frame
    columns = (column.str.replace(_QUOTED_AFTER_SPACES, "$1").str.strip_chars(" ") for column in frame.get_columns())
    return pl.DataFrame([column.alias(name) for column, name in zip(columns, names, strict=True)])


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """The object on each line that is not blank."""
    with _opened(path) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield parse_object(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}. JSON Lines has one object on each line") from None
