"""Where a table comes from: files, or an object in memory. It can be read again and again, piece by piece."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...model.data.derivations import Derivations, Renamed
from ...model.errors import DeepGBMError
from ..settings import TableSettings
from . import locations, objects
from .captured import Captured
from .files import read_file
from .pandas_frames import from_pandas, has_plain_numbers, is_pandas, is_pandas_column
from .table import Table

_FEWEST_ROWS = 50_000  # in a piece: small files are gathered into pieces, as each piece has a fixed cost
_MAX_FRAME_ROWS = 2**18  # in a piece of a frame, as in one of a Parquet file


@dataclass(frozen=True)
class DerivedSource:
    """A table that is to be read with derived columns."""

    source: "TableSource"
    derivations: Derivations
    renamed: Renamed = ()


TableSource = str | os.PathLike[str] | pl.DataFrame | list[dict[str, Any]] | dict[str, Any] | DerivedSource


def as_table(rows: Any) -> Any:
    """`rows`, or a list of one if it is a dictionary of one row's values. One with only lists or arrays has columns."""
    if not isinstance(rows, Mapping):
        return rows
    has_columns = all(isinstance(value, list) or np.ndim(value) for value in rows.values())
    return rows if has_columns else [dict(rows)]


def read_table(source: TableSource, settings: TableSettings, names: Iterable[str] = ()) -> Table:
    return Table.join(list(TableReader(source, settings, names).pieces()))


class TableReader:
    def __init__(self, source: TableSource, settings: TableSettings, names: Iterable[str] = ()) -> None:
        """A column that differs from one of `names` only by the spaces around it gets that name."""
        self._wanted = source if isinstance(source, DerivedSource) else DerivedSource(source, ())
        self._source = self._wanted.source
        self.settings = settings
        self._names = {name.strip(): name for name in names}
        self._paths = locations.find_files(Path(self._source)) if isinstance(self._source, str | os.PathLike) else []
        formats = set(map(locations.file_format, self._paths))
        self._delimited = bool(formats) and formats <= {"csv", "tsv"}
        sparse = "json" in formats or isinstance(self._source, list) or bool(self.captured)
        already_derived = self._derived_by_capture()
        self._blank = Table(  # each piece is this, with rows
            pl.DataFrame(),
            typed=formats <= {"parquet"} and not sparse,
            sparse=sparse,
            decimal_comma=settings.decimal_comma and self._delimited,
            amounts=settings.amounts,
            missing=settings.missing,
            derived=already_derived or (),
            has_unlisted_derivations=already_derived is None,
        )

    @cached_property
    def captured(self) -> Captured | None:
        """What `capture` says of the table, if that is the very file that it wrote."""
        return _capture_in(self._paths[0]) if len(self._paths) == 1 else None

    @property
    def already_derived(self) -> Derivations:
        """The derivations that a capture has applied to the rows."""
        return self._blank.derived

    def _derived_by_capture(self) -> Derivations | None:
        """The derivations that the files have been through, or None if a capture does not say. All must agree."""
        if len(self._paths) <= 1:
            return self.captured.derived if self.captured else ()
        first = _capture_in(self._paths[0])
        if not first:
            return ()
        for path in self._paths[1:]:
            other = _capture_in(path)
            if other and None not in (other.derived, first.derived) and other.derived != first.derived:
                raise DeepGBMError(f"{path} and {self._paths[0]} were captured with different --derive; give one kind")
        return first.derived

    def pieces(self) -> Iterator[Table]:
        """The table from its first row to its last, in at least one piece."""
        frames: list[pl.DataFrame] = []
        held_rows = 0
        first_row = 0
        for frame in self._frames():
            if held_rows >= _FEWEST_ROWS:
                yield self._piece(frames, first_row)
                first_row += held_rows
                frames = []
                held_rows = 0
            frames.append(frame)
            held_rows += frame.height
        yield self._piece(frames, first_row)

    def _piece(self, frames: list[pl.DataFrame], first_row: int) -> Table:
        """One piece of `frames`, with the names and the derived columns that were asked for."""
        frame = objects.stacked(frames)
        spaced_names = {
            bare: name for bare, name in self._names.items() if bare in frame.columns and name not in frame.columns
        }
        places = np.arange(first_row, first_row + frame.height)
        piece = replace(self._blank, frame=frame.rename(spaced_names), places=places)
        return piece.with_derived(self._wanted.derivations, self._wanted.renamed)

    def _frames(self) -> Iterator[pl.DataFrame]:
        """The rows as flat frames, of whatever sizes suit the kind of source."""
        source = self._source
        if isinstance(source, str | os.PathLike):
            yield from self._frames_of_files(Path(source))
        elif isinstance(source, list):
            if not source or not all(isinstance(row, dict) for row in source):
                raise DeepGBMError("a table that is a list needs a dictionary for each row, and at least one")
            yield from objects.frames_of_objects(source)
        else:
            frame = self._unnested(_frame_of(source))
            yield from frame.iter_slices(_MAX_FRAME_ROWS) if len(frame) else [frame]

    def _unnested(self, frame: pl.DataFrame) -> pl.DataFrame:
        """`frame` with a column for each field of its structs and maps. A map also makes the table sparse."""
        frame, has_map = objects.unnest(frame, has_json=is_pandas(self._source))
        if has_map:  # as in JSON, a key that no row has is a missing value
            self._blank = replace(self._blank, sparse=True)
        return frame

    def _frames_of_files(self, source: Path) -> Iterator[pl.DataFrame]:
        """The rows of every file, with the columns that folders such as day=3 stand for.

        Files with different columns are refused, unless they hold JSON.
        """
        partitions = locations.partition_values(source, self._paths)  # a row for each file
        partition_columns = [] if partitions is None else partitions.get_columns()
        json_columns = self.captured.lists if self.captured else ()
        first_names = None
        for number, path in enumerate(self._paths):
            file_format = locations.file_format(path)
            for frame in read_file(path, self.settings):
                names = {*frame.columns, *(column.name for column in partition_columns)}
                if first_names is None:
                    first_names = names
                if file_format != "json" and names != first_names:
                    odd = min(names ^ first_names)
                    raise DeepGBMError(f"{path} and {self._paths[0]} have different columns, such as {odd!r}")
                if self._delimited:
                    frame = _without_empty_rows(frame)
                if file_format == "parquet":
                    frame = self._unnested(frame)
                for column in partition_columns:
                    if column.name not in frame.columns:
                        frame = frame.with_columns(column.gather(np.full(frame.height, number)))
                yield frame.with_columns(pl.DataFrame({"json": frame[name]}).to_struct(name) for name in json_columns)


def _capture_in(path: Path) -> Captured | None:
    return Captured.in_file(path) if locations.file_format(path) == "parquet" else None


def _frame_of(source: Any) -> pl.DataFrame:
    """A polars frame of a pandas frame, a dictionary of columns, or anything else that polars takes."""
    try:
        if isinstance(source, dict):
            source = {str(name): _column_of(str(name), cells) for name, cells in source.items()}
        return from_pandas(source) if is_pandas(source) else pl.DataFrame(source, strict=False)
    except (TypeError, ValueError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DeepGBMError(f"cannot make a table of this {type(source).__name__}: {error}") from None


def _column_of(name: str, cells: Any) -> Any:
    """One entry of a dictionary of columns. Single Python objects get a type here; polars can take the rest."""
    if is_pandas_column(cells) and not has_plain_numbers(cells):
        cells = cells.tolist()
    if not isinstance(cells, list) or any(isinstance(cell, dict | list | tuple | set | np.ndarray) for cell in cells):
        return cells
    return objects.typed_column(name, cells)


def _without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the rows of a delimited file in which every cell is blank."""
    has_value = pl.Series([False] * frame.height, dtype=pl.Boolean)
    for column in frame.get_columns():
        if column.dtype == pl.String and not has_value.all():
            has_value |= column.str.strip_chars().ne("").fill_null(False)
    return frame.filter(has_value)
