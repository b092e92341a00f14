"""Finds a table's files and reads each into a frame."""

import glob
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...model.data.json_objects import flatten, parse_object
from ...model.errors import DeepGBMError
from ..settings import TableSettings

FORMATS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
}
MAX_COLUMNS = 10_000
JSON = pl.Struct({"json": pl.String})  # no other struct is left in a frame, as `unnest` spreads them out
_OBJECTS_PER_CHUNK = 20_000
_NOT_UTF8 = "the text is not UTF-8; save it as UTF-8"
_UNEVEN_ROWS = (
    "a row has more fields than the header, or a stray quote. If the fields are not separated by {!r}, "
    "give --separator; if a title stands above the header, give --skip-rows"
)


def file_format(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def find_files(source: Path) -> list[Path]:
    """The file itself, or the tables in a folder or a glob, with part-2 before part-10."""
    if source.is_dir():
        # Spark and its like keep their bookkeeping under names that start with . or _
        found = [p for p in source.rglob("*") if not any(n[0] in "._" for n in p.relative_to(source).parts)]
        found = [path for path in found if file_format(path) and path.suffix.lower() != ".txt"]
    elif source.exists():
        return [source]
    else:
        found = [Path(name) for name in glob.glob(str(source), recursive=True)]  # noqa: PTH207
    if not (files := [path for path in found if path.is_file()]):
        raise DeepGBMError(f"there is no CSV, TSV, Parquet or JSON Lines table at {source}")
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)))


def read_file(path: Path, settings: TableSettings) -> pl.DataFrame:
    """Parquet keeps its types. Every column of the other formats is text, so that nothing is rounded."""
    try:
        match file_format(path):
            case "parquet":
                return unnest(pl.read_parquet(path, glob=False, hive_partitioning=False))
            case "json":
                return frame_of_objects(_json_lines(path))
            case "csv":
                return _read_delimited(path, settings.separator or ",", settings.skip_rows)
            case "tsv":
                return _read_delimited(path, settings.separator or "\t", settings.skip_rows)
        raise ValueError(f"its name must end in one of {', '.join(FORMATS)}, with or without .gz")
    except pl.exceptions.NoDataError:
        raise DeepGBMError(f"cannot read {path}: it is empty") from None
    except (OSError, EOFError, ValueError, zlib.error, pl.exceptions.PolarsError) as error:
        raise DeepGBMError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _read_delimited(path: Path, separator: str, skip_rows: int) -> pl.DataFrame:
    def read(**options: Any) -> pl.DataFrame:
        return pl.read_csv(path, separator=separator, skip_lines=skip_rows, infer_schema=False, glob=False, **options)

    try:
        frame = read()
    except pl.exceptions.ComputeError as error:
        not_utf8 = "utf-8" in str(error).lower()
        raise ValueError(_NOT_UTF8 if not_utf8 else _UNEVEN_ROWS.format(separator)) from None
    # polars takes any header without complaint.
    for name in frame.columns:
        if "\ufffd" in name or "\0" in name:
            raise ValueError(_NOT_UTF8)
        if "\r" in name.replace("\r\n", ""):
            raise ValueError("its lines end in CR alone; save it with LF or CRLF line ends")
        if (twin := re.fullmatch(r"(.+)_duplicated_\d+", name)) and twin[1] in frame.columns:
            raise ValueError(f"two columns are named {twin[1]!r}")
    if frame.width == 1:
        raise ValueError(
            f"it has one column, {frame.columns[0][:60]!r}. If the fields are not separated by {separator!r}, "
            "give --separator"
        )
    # A header without a name is a saved row index or a trailing separator.
    return frame.drop(name for name in frame.columns if re.fullmatch(r"(_duplicated_\d+)?", name))


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield parse_object(line)
            except ValueError as error:
                raise ValueError(f"line {number}: {error}. JSON Lines has one object on each line") from None


def frame_of_objects(objects: Iterable[dict[str, Any]]) -> pl.DataFrame:
    """A column that holds a list anywhere keeps its values as JSON, which `raw_values` gives back."""
    flat, chunks = map(flatten, objects), []
    while chunk := list(itertools.islice(flat, _OBJECTS_PER_CHUNK)):
        names = dict.fromkeys(itertools.chain.from_iterable(chunk))
        check_width(len(names))
        chunks.append(pl.DataFrame([_column(name, [fields.get(name) for fields in chunk]) for name in names]))
    return pl.concat(with_lists_alike(chunks), how="diagonal") if chunks else pl.DataFrame()


def _column(name: str, raw: list[Any]) -> pl.Series:
    if not {list, tuple, set, frozenset, np.ndarray}.isdisjoint(map(type, raw)):
        return _as_json(name, raw)
    texts = [None if value is None else str(value) for value in raw]
    try:
        return pl.Series(name, texts, pl.String)
    except UnicodeEncodeError:  # a message that was cut within an emoji ends in half a surrogate pair
        return pl.Series(name, [text and re.sub("[\ud800-\udfff]", "\ufffd", text) for text in texts], pl.String)


def _as_json(name: str, raw: list[Any]) -> pl.Series:
    return pl.DataFrame({"json": list(map(json.JSONEncoder(default=_plain).encode, raw))}).to_struct(name)


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)  # NumPy's scalars and arrays have it


def with_lists_alike(frames: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """A column that is JSON in one of the frames becomes that in all."""
    names = {name for frame in frames for name, dtype in frame.schema.items() if dtype == JSON}
    return [
        frame.with_columns(_as_json(c.name, c.to_list()) for c in frame if c.name in names and c.dtype != JSON)
        for frame in frames
    ]


def raw_values(column: pl.Series) -> list[Any]:
    """A column's values as an event would carry them."""
    if column.dtype != JSON:
        return column.to_list()
    return [text and json.loads(text) for text in column.struct.field("json").to_list()]


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise DeepGBMError(f"the table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}")


def unnest(frame: pl.DataFrame) -> pl.DataFrame:
    """Give the fields of struct columns their dotted names."""

    def leaves(column: pl.Series) -> list[pl.Series]:
        if column.dtype != pl.Struct:
            return [column]
        fields = column.struct.unnest().get_columns()
        return [leaf for field in fields for leaf in leaves(field.alias(f"{column.name}.{field.name}"))]

    return pl.DataFrame([leaf for column in frame.get_columns() for leaf in leaves(column)])
