"""Reads one file, piece by piece."""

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

_TEXT_BYTES, _PARQUET_CELLS = 2**24, 2**22  # in a piece
_NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"


def read_file(path: Path, settings: TableSettings) -> Iterator[pl.DataFrame]:
    """Parquet keeps its types. Every column of the other formats is text, so that nothing is rounded."""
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
    """A query for each piece, since one for the whole file would keep all of it mapped."""
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    check_width(width := len(scan.collect_schema()))
    size, rows = min(2**18, _PARQUET_CELLS // max(width, 1)), scan.select(pl.len()).collect().item()
    return (scan.slice(start, size).collect() for start in range(0, max(rows, 1), size))


def _read_delimited(path: Path, separator: str, settings: TableSettings) -> Iterator[pl.DataFrame]:
    with _opened(path) as file:
        headers.refuse_separator_line(rows := _whole_rows(file), settings.skip_rows)
        frame = _parse(rows, separator, settings.skip_rows, first=True)
        _check_header(frame.columns, separator)
        headers.refuse_second_header(frame, separator, settings)
        header = frame.clear().write_csv(separator=separator).encode()
        yield _trimmed(frame)
        while rows := _whole_rows(file):
            yield _trimmed(_parse(header + rows, separator, 0))


def _whole_rows(file: IO[bytes] | gzip.GzipFile) -> bytes:
    """It stops at the end of a line that is not within quotes."""
    pieces = [file.read(_TEXT_BYTES) + file.readline()]
    quotes = pieces[0].count(b'"')
    while quotes % 2 and (line := file.readline()):
        pieces.append(line)
        quotes += line.count(b'"')
    return b"".join(pieces)


def _parse(data: bytes, separator: str, skip_rows: int, first: bool = False) -> pl.DataFrame:
    try:
        frame = pl.read_csv(data, separator=separator, skip_lines=skip_rows, infer_schema=False)
    except pl.exceptions.ComputeError as error:
        undecoded = "utf-8" in str(error).lower() or b"\0" in data[:100]
        raise ValueError(_NOT_UTF8 if undecoded else headers.uneven_line(data, separator, skip_rows, first)) from None
    if frame.width > 1:
        headers.refuse_repeated_header(frame, separator)
    return frame


def _check_header(names: list[str], separator: str) -> None:
    """polars takes any header without complaint."""
    check_width(len(names))
    for name in names:
        if "\ufffd" in name or "\0" in name:
            raise ValueError(_NOT_UTF8)
        if "\r" in name.replace("\r\n", ""):
            raise ValueError("its lines end in CR alone; save it with LF or CRLF line ends")
        if (twin := re.fullmatch(r"(.+)_duplicated_\d+", name)) and twin[1] in names:
            raise ValueError(
                f"two columns are named {twin[1]!r} in the header, {headers.as_written(names, separator)}. "
                "If the header is a line below that, give --skip-rows"
            )
    if len(names) == 1 and names != ["prediction"]:  # which is what `deepgbm predict` may print
        raise ValueError(
            f"it has one column, {names[0][:60]!r}. If the fields are not separated by {separator!r}, give --separator"
        )


def _trimmed(frame: pl.DataFrame) -> pl.DataFrame:
    """Spaces beside a separator are no part of a name. After one, polars takes a quote for a part of the value."""
    if all(name == name.strip() for name in frame.columns):
        return frame
    names = [re.sub(r'^ +"(.*)" *$', r"\1", name).strip() for name in frame.columns]
    if len(set(names)) < len(names):
        return frame
    columns = (column.str.replace(r'^ +"(.*)" *$', "$1").str.strip_chars(" ") for column in frame.get_columns())
    return pl.DataFrame([column.alias(name) for column, name in zip(columns, names, strict=True)])


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with _opened(path) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield parse_object(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}. JSON Lines has one object on each line") from None
