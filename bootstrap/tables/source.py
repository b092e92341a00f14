"""Where a table comes from: files, or an object in memory. It can be read again and again, piece by piece."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from ...model.errors import DeepGBMError
from ..settings import TableSettings
from . import locations, objects
from .captured import METADATA_KEY, Captured
from .files import read_file
from .pandas_frames import from_pandas, has_plain_numbers, is_pandas, is_pandas_column
from .table import Table

TableSource = str | os.PathLike[str] | pl.DataFrame | list[dict[str, Any]] | dict[str, Any]
_FEWEST_ROWS = 50_000  # in a piece


def read_table(source: TableSource, settings: TableSettings, names: Iterable[str] = ()) -> Table:
    return Table.join(list(TableReader(source, settings, names).pieces()))


class TableReader:
    def __init__(self, source: TableSource, settings: TableSettings, names: Iterable[str] = ()) -> None:
        """A column that differs from one of `names` only by the spaces around it gets that name."""
        self.settings, self._source, self._names = settings, source, {name.strip(): name for name in names}
        self._paths = locations.find_files(Path(source)) if isinstance(source, str | os.PathLike) else []
        formats = set(map(locations.file_format, self._paths))
        self._delimited = bool(formats) and formats <= {"csv", "tsv"}
        sparse = "json" in formats or isinstance(source, list) or bool(self.captured)
        self._blank = Table(
            pl.DataFrame(),
            typed=formats <= {"parquet"} and not sparse,
            sparse=sparse,
            decimal_comma=settings.decimal_comma and self._delimited,
            amounts=settings.amounts,
            missing=settings.missing,
        )

    @cached_property
    def captured(self) -> Captured | None:
        """If the table is the very file that a capture wrote."""
        if len(self._paths) != 1 or locations.file_format(self._paths[0]) != "parquet":
            return None
        try:
            return msgspec.json.decode(pl.read_parquet_metadata(self._paths[0])[METADATA_KEY], type=Captured)
        except (KeyError, OSError, msgspec.DecodeError, pl.exceptions.PolarsError):
            return None  # reading its rows names any fault

    def pieces(self) -> Iterator[Table]:
        """At least one."""
        frames, held, first = [], 0, 0
        for frame in self._frames():
            if held >= _FEWEST_ROWS:
                yield self._table(frames, first)
                frames, held, first = [], 0, first + held
            frames.append(frame)
            held += frame.height
        yield self._table(frames, first)

    def _table(self, frames: list[pl.DataFrame], first: int) -> Table:
        frame = objects.stacked(frames)
        spaced = {
            bare: name for bare, name in self._names.items() if bare in frame.columns and name not in frame.columns
        }
        return replace(self._blank, frame=frame.rename(spaced), places=np.arange(first, first + frame.height))

    def _frames(self) -> Iterator[pl.DataFrame]:
        if isinstance(source := self._source, str | os.PathLike):
            yield from self._frames_of_files(Path(source))
        elif isinstance(source, list):
            if not source or not all(isinstance(row, dict) for row in source):
                raise DeepGBMError("a table that is a list needs a dictionary for each row, and at least one")
            yield from objects.frames_of_objects(source)
        else:
            frame = self._unnested(_frame_of(source))
            yield from frame.iter_slices(2**18) if len(frame) else [frame]

    def _unnested(self, frame: pl.DataFrame) -> pl.DataFrame:
        frame, has_map = objects.unnest(frame, has_json=is_pandas(self._source))
        if has_map:  # as in JSON, a key that no row has is a missing value
            self._blank = replace(self._blank, sparse=True)
        return frame

    def _frames_of_files(self, source: Path) -> Iterator[pl.DataFrame]:
        partitions, names = locations.partition_values(source, self._paths), None
        for number, path in enumerate(self._paths):
            for frame in read_file(path, self.settings):
                frame = _without_empty_rows(frame) if self._delimited else frame
                own_names = set(frame.columns).union(() if partitions is None else partitions.columns)
                frame = self._unnested(frame) if locations.file_format(path) == "parquet" else frame
                if partitions is not None:
                    own = (c.gather(np.full(frame.height, number)) for c in partitions if c.name not in frame.columns)
                    frame = frame.with_columns(own)
                names = own_names if names is None else names
                if locations.file_format(path) != "json" and (odd := own_names ^ names):
                    raise DeepGBMError(f"{path} and {self._paths[0]} have different columns, such as {min(odd)!r}")
                lists = self.captured.lists if self.captured else ()
                yield frame.with_columns(pl.DataFrame({"json": frame[name]}).to_struct(name) for name in lists)


def _frame_of(source: Any) -> pl.DataFrame:
    try:
        if isinstance(source, dict):
            source = {str(name): _column_of(str(name), given) for name, given in source.items()}
        return from_pandas(source) if is_pandas(source) else pl.DataFrame(source, strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DeepGBMError(f"cannot make a table of this {type(source).__name__}: {error}") from None


def _column_of(name: str, given: Any) -> Any:
    if is_pandas_column(given) and not has_plain_numbers(given):
        given = given.tolist()
    if not isinstance(given, list) or any(isinstance(v, dict | list | tuple | set | np.ndarray) for v in given):
        return given
    return objects.typed_column(name, given)


def _without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    filled = pl.Series([False] * frame.height, dtype=pl.Boolean)
    for column in frame.get_columns():
        if column.dtype == pl.String and not filled.all():
            filled |= column.str.strip_chars().ne("").fill_null(False)
    return frame.filter(filled)
