"""A table, from files or from memory, and its way to `Rows`."""

import difflib
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ...model.data import columns, values
from ...model.data.columns import Column
from ...model.data.schema import Rows, Schema
from ...model.decoding import RowDecoder
from ...model.errors import DeepGBMError
from ..settings import TableSettings
from . import files

log = logging.getLogger(__name__)
TableSource = str | os.PathLike[str] | pl.DataFrame | list[dict[str, Any]] | dict[str, Any]
_ROWS_PER_CHUNK = 65_536
_ROWS_TO_MISS_A_KEY = 20


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    typed: bool  # whether a text column was declared as text, rather than merely read as text
    decimal_comma: bool = False
    sparse: bool = False  # made of JSON objects, in which an absent key is a missing value

    @classmethod
    def read(cls, source: TableSource, settings: TableSettings) -> "Table":
        if isinstance(source, list):
            if not source or not all(isinstance(row, dict) for row in source):
                raise DeepGBMError("a table that is a list needs a dictionary for each row, and at least one")
            return cls(files.frame_of_objects(source), typed=False, sparse=True)
        if not isinstance(source, str | os.PathLike):
            try:
                return cls(files.unnest(pl.DataFrame(source, strict=False)), typed=True)
            except (TypeError, pl.exceptions.PolarsError) as error:
                raise DeepGBMError(f"cannot make a table of this {type(source).__name__}: {error}") from None
        paths = files.find_files(Path(source))
        frames = [files.read_file(path, settings) for path in paths]
        for path, frame in zip(paths, frames, strict=True):
            if files.file_format(path) != "json" and (odd := set(frame.columns) ^ set(frames[0].columns)):
                raise DeepGBMError(f"{path} and {paths[0]} have different columns, such as {min(odd)!r}")
        try:
            frame = pl.concat(files.with_lists_alike(frames), how="diagonal_relaxed")
        except pl.exceptions.PolarsError as error:
            raise DeepGBMError(f"the files of {source} do not fit together: {error}") from None
        files.check_width(frame.width)
        formats = set(map(files.file_format, paths))
        if formats <= {"csv", "tsv"}:
            return cls(_without_empty_rows(frame), typed=False, decimal_comma=settings.decimal_comma)
        return cls(frame, typed=formats == {"parquet"}, sparse="json" in formats)

    def __len__(self) -> int:
        return self.frame.height

    def take(self, index: slice | np.ndarray) -> "Table":
        return replace(self, frame=self.frame[index])

    def column(self, name: str, asked_by: str = "the model") -> pl.Series:
        if name in self.frame.columns:
            return self.frame.get_column(name)
        folded = {other.strip().casefold(): other for other in self.frame.columns}
        if nearest := difflib.get_close_matches(name.casefold(), folded, 1):
            hint = f"the nearest is {folded[nearest[0]]!r}"
        else:
            hint = f"its columns begin {values.shown(', '.join(self.frame.columns))}"
            hint += "" if self.typed else ". If that is not its header, give --skip-rows or --separator"
        raise DeepGBMError(f"{asked_by} names the column {name!r}, which the table lacks; {hint}")

    def require(self, *names: str) -> None:
        """Refuse a table without one of `names`; JSON objects need only have one of them."""
        if not (self.sparse and set(names) & set(self.frame.columns)):
            for name in names:
                self.column(name)
        elif len(self) >= _ROWS_TO_MISS_A_KEY and (absent := [n for n in names if n not in self.frame.columns]):
            log.warning("no row has the keys %s, so they are taken to be missing", values.shown(", ".join(absent)))

    def number_text(self, column: pl.Series) -> pl.Series:
        """A text column ready to be read as numbers: trimmed, with points, and null where missing."""
        text = column.cast(pl.String).str.strip_chars()
        text = text.set(text.str.to_lowercase().is_in(values.MISSING_WORDS).fill_null(True), None)
        # Swapped, not replaced: 1.234 must not pass for a number where the point groups thousands.
        return text.str.replace_many([",", "."], [".", ","]) if self.decimal_comma else text

    def numbers(self, name: str) -> Column:
        column = self.column(name)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64).to_numpy()
        if column.dtype.is_nested():
            return files.raw_values(column)
        text = self.number_text(column)
        parsed = text.cast(pl.Float64, strict=False)
        return parsed.to_numpy() if parsed.null_count() == text.null_count() else text.to_list()

    def rows(self, schema: Schema, *, labelled: bool = True) -> Rows:
        """Decode every row. A value that does not fit the schema is an error that names its row."""
        self.require(*schema.feature_columns, *filter(None, [schema.time]))
        decoder, chunks = RowDecoder(schema), []
        numeric = {*schema.numeric, schema.weight, schema.baseline, None if schema.classes else schema.label}
        unread = () if labelled else (schema.label, schema.weight, schema.baseline)
        for start in range(0, max(len(self), 1), _ROWS_PER_CHUNK):
            chunk = self.take(slice(start, start + _ROWS_PER_CHUNK))

            def raw(name: str, chunk: Table = chunk) -> Column:
                if name not in chunk.frame.columns or name in unread:
                    return [None] * len(chunk)
                return chunk.numbers(name) if name in numeric else files.raw_values(chunk.column(name))

            rows, faults = decoder.decode(len(chunk), raw)
            self._refuse(faults.features | faults.labels, start)
            chunks.append(rows)
        return Rows.join(chunks)

    def times(self, name: str, time_format: str | None = None, flag: str = "--time") -> np.ndarray:
        """A column in seconds since 1970; NaN where it is missing."""
        column, faults = self.column(name, flag), {}
        if column.dtype in (pl.Datetime, pl.Date):
            return column.dt.epoch("us").to_numpy() / 1e6
        seconds = columns.times(column.to_list(), name, time_format, faults)
        self._refuse({row: f"{fault}; --time-format describes others" for row, fault in faults.items()})
        return seconds

    def time_order(self, name: str | None, time_format: str | None = None) -> np.ndarray:
        """Row numbers, sorted stably by the column `name` if there is one. Rows without a time come last."""
        return np.argsort(self.times(name, time_format), kind="stable") if name else np.arange(len(self))

    def _refuse(self, faults: dict[int, str], first_row: int = 0) -> None:
        if faults:
            fault = faults[row := min(faults)]
            comma = "is not a number" in fault and "," in fault.rpartition(":")[2]
            hint = ". Check --decimal-comma" if comma else ""
            raise DeepGBMError(f"row {first_row + row + 1:,} of the table: {fault}{hint}")


def _without_empty_rows(frame: pl.DataFrame) -> pl.DataFrame:
    filled = pl.Series([False] * frame.height, dtype=pl.Boolean)
    for column in frame.get_columns():
        if column.dtype == pl.String and not filled.all():
            filled |= column.str.strip_chars().ne("").fill_null(False)
    return frame.filter(filled)
