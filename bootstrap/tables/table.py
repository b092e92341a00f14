"""A table in memory, or a piece of a longer one, and its way to `Rows`."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data import amounts, columns, values
from ...model.data.columns import Column, Reasons
from ...model.data.names import nearest
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.decoding import RowDecoder
from . import objects
from .times import refuse_ambiguous

log = logging.getLogger(__name__)
_ROWS_PER_CHUNK = 65_536
_ROWS_TO_MISS_A_KEY = 20
THE_MODEL = "the model"  # asks for a column, where no flag does
_TIME_ADVICE = "Write the times in ISO 8601, as 2024-03-01T10:30:00, or describe them with --time-format"
_MODEL_TIME_ADVICE = (
    "Write the times in ISO 8601, as 2024-03-01T10:30:00, which every model reads. "
    "For another format, make the model with `bootstrap --time-format`"
)


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    typed: bool  # whether a text column was declared as text, rather than merely read as text
    sparse: bool = False  # made of JSON objects, in which an absent key is a missing value
    decimal_comma: bool = False
    amounts: bool = False
    missing: tuple[str, ...] | None = None  # the user's words for no value
    places: Array = field(default_factory=lambda: np.arange(0))  # each row's number in the whole table

    @staticmethod
    def join(pieces: "Sequence[Table]") -> "Table":
        frame, places = objects.stacked([piece.frame for piece in pieces]), [piece.places for piece in pieces]
        return replace(pieces[0], frame=frame, places=np.concatenate(places))

    def __len__(self) -> int:
        return self.frame.height

    def take(self, index: slice | np.ndarray) -> "Table":
        return replace(self, frame=self.frame[index], places=self.places[index])

    def column(self, name: str, asked_by: str = THE_MODEL) -> pl.Series:
        if name in self.frame.columns:
            return self.frame.get_column(name)
        if near := nearest(name, self.frame.columns):
            hint = f"the nearest is {near!r}"
        else:
            written = (re.sub(r"^_duplicated_\d+$", "", own) for own in self.frame.columns)  # polars makes those up
            hint = f"its columns begin {values.shown(','.join(written))}"
            hint += "" if self.typed else ". If that is not its header, give --skip-rows or --separator"
        raise DeepGBMError(f"{asked_by} names the column {name!r}, which the table lacks; {hint}")

    def with_all_of(self, whole: "Table") -> "Table":
        """A piece of JSON objects may lack a key that others have."""
        absent = (name for name in whole.frame.columns if name not in self.frame.columns)
        return replace(self, frame=self.frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent))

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
        text = text.set(
            text.str.to_lowercase().is_in(values.MISSING_WORDS.union(self.missing or ())).fill_null(True), None
        )
        if self.amounts:
            parts = text.str.extract_groups(amounts.pattern(*(",." if self.decimal_comma else ".,"))).struct.unnest()
            whole, fraction = (pl.col(name) for name in parts.columns)
            sign = pl.when(pl.lit(text).str.contains(r"[(\-\u2212]")).then(pl.lit("-")).otherwise(pl.lit(""))
            plain = sign + whole.str.replace_all(r"\D", "") + (".,"[self.decimal_comma] + fraction).fill_null("")
            text = parts.select(pl.coalesce(plain, pl.lit(text)).alias(text.name)).to_series()
        # Swapped, not replaced: 1.234 must not pass for a number where the point groups thousands.
        return text.str.replace_many([",", "."], [".", ","]) if self.decimal_comma else text

    def numbers(self, name: str) -> Column:
        column = self.column(name)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64).to_numpy()
        if column.dtype.is_nested():
            return objects.raw_values(column)
        text = self.number_text(column)
        parsed = text.cast(pl.Float64, strict=False)
        return parsed.to_numpy() if parsed.null_count() == text.null_count() else text.to_list()

    def with_present_names(self, schema: Schema) -> "Table":
        """A column that has been renamed is read under each of its names."""
        frame = self.frame
        for name, formers in schema.former_names.items():
            given = [own for own in dict.fromkeys((name, *reversed(formers))) if own in frame.columns]
            if given and given != [name]:
                frame = frame.with_columns(
                    pl.coalesce(pl.lit(_with_nulls(frame.get_column(own))) for own in given).alias(name)
                )
        return self if frame is self.frame else replace(self, frame=frame)

    def rows(self, schema: Schema, *, labelled: bool = True) -> Rows:
        """Decode every row. A value that does not fit the schema is an error that names its row."""
        self = self.with_present_names(schema)
        self.require(*(name for name in schema.inputs if name not in schema.added))
        decoder, chunks = RowDecoder(schema), []
        numeric = {
            *schema.numeric,
            schema.weight,
            schema.baseline,
            schema.exposure,
            None if schema.classes else schema.label,
        }
        numeric -= set(schema.reading.amounts)  # the model knows how they are written
        unread = () if labelled else (schema.label, schema.weight, schema.baseline)
        for start in range(0, max(len(self), 1), _ROWS_PER_CHUNK):
            chunk = self.take(slice(start, start + _ROWS_PER_CHUNK))

            def raw(name: str, chunk: Table = chunk) -> Column:
                if name not in chunk.frame.columns or name in unread:
                    return [None] * len(chunk)
                return chunk.numbers(name) if name in numeric else objects.raw_values(chunk.column(name))

            rows, faults = decoder.decode(len(chunk), raw)
            of_time = f"field {schema.time!r} "
            chunk.refuse_times({row: why for row, why in faults.features.items() if why.startswith(of_time)}, THE_MODEL)
            chunk._refuse(faults.features | faults.labels)
            chunks.append(rows)
        return Rows.join(chunks)

    def times(self, name: str, time_format: str | None = None, flag: str = "--time") -> np.ndarray:
        """A column in seconds since 1970; NaN where it is missing."""
        seconds, faults = self.readable_times(name, time_format, flag)
        self.refuse_times(faults, flag)
        return seconds

    def readable_times(self, name: str, time_format: str | None, flag: str) -> tuple[Array, Reasons]:
        """As `times`, with NaN and a reason for each cell that cannot be read."""
        column = self.column(name, flag)
        if column.dtype in (pl.Datetime, pl.Date):
            return column.dt.epoch("us").to_numpy() / 1e6, {}
        faults: Reasons = {}
        return columns.times(objects.raw_values(column), name, time_format, faults), faults

    def refuse_times(self, faults: Reasons, asked_by: str) -> None:
        """Raise for the first of `faults`, with the way on. A saved model's format is fixed, and a flag's is not."""
        advice = _MODEL_TIME_ADVICE if asked_by == THE_MODEL else _TIME_ADVICE
        if faults:
            row = min(faults)
            self._refuse({row: f"{faults[row]}. {advice}"})

    def check_times(self, name: str, time_format: str | None, flag: str = "--time") -> None:
        """It judges by the whole column, so it is not for a piece."""
        if not (time_format or (column := self.column(name, flag)).dtype.is_temporal() or column.dtype.is_nested()):
            refuse_ambiguous(self.number_text(column), flag)

    def _refuse(self, faults: dict[int, str]) -> None:
        if faults:
            fault = faults[row := min(faults)]
            value = "" if values.BASE64_ADVICE in fault else fault.partition("is not a number: ")[2]
            hint = ". Check --decimal-comma and --amounts" if "," in value else ""
            hint = hint or ". Check --amounts and --missing" * bool(value)
            raise DeepGBMError(f"row {self.places[row] + 1:,} of the table: {fault}{hint}")


def _with_nulls(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        return column.set((column.str.strip_chars() == "").fill_null(False), None)
    return column.fill_nan(None) if column.dtype.is_float() else column
