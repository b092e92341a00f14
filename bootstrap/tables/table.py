"""A table in memory, or a piece of a longer one, and its way to `Rows`.

Parquet files and frames keep their types. Every column of a CSV or JSON file is text until it is decoded.

`Rows` are the arrays that a model takes. A row's place is its position in the whole table.
"""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data import amounts, choices, columns, values
from ...model.data.columns import Column, Reasons
from ...model.data.derivations import Derivation, Derivations, Formula, Renamed, refuse_contradictions
from ...model.data.names import nearest
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.decoding import RowDecoder
from . import derived_columns, objects
from .times import refuse_ambiguous

log = logging.getLogger(__name__)
_ROWS_PER_CHUNK = 65_536  # decoded at once; it bounds the memory that their Python objects take
_ROWS_TO_MISS_A_KEY = 20  # fewer JSON objects may all lack a key by chance, which is not worth a warning
_NUMBERS_PER_CHUNK = 2**22  # likewise, for a table with long vectors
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
    derived: Derivations = ()  # those that have been applied, and must not be again
    has_unlisted_derivations: bool = False  # a capture has derived its columns, and does not say which
    lacking_sources: dict[str, str] = field(default_factory=dict)  # by each column that could not be derived

    @staticmethod
    def join(pieces: "Sequence[Table]") -> "Table":
        """Pieces of one table, one below the other."""
        frame = objects.stacked([piece.frame for piece in pieces])
        places = np.concatenate([piece.places for piece in pieces])
        return replace(pieces[0], frame=frame, places=places)

    def __len__(self) -> int:
        return self.frame.height

    def take(self, index: slice | np.ndarray) -> "Table":
        return replace(self, frame=self.frame[index], places=self.places[index])

    def column(self, name: str, asked_by: str = THE_MODEL) -> pl.Series:
        """The column `name`. If the table lacks it, the error names `asked_by`, such as a flag, and gives a hint."""
        if name in self.frame.columns:
            return self.frame.get_column(name)
        if name in self.lacking_sources:
            return self.column(self.lacking_sources[name], f"--derive {name}")
        if near := nearest(name, self.frame.columns):
            hint = f"the nearest is {near!r}"
        else:
            header = (re.sub(r"^_duplicated_\d+$", "", title) for title in self.frame.columns)  # polars makes those up
            hint = f"its columns begin {values.shown(','.join(header))}"
            if not self.typed:
                hint += ". If that is not its header, give --skip-rows or --separator"
        raise DeepGBMError(f"{asked_by} names the column {name!r}, which the table lacks; {hint}")

    def with_all_of(self, whole: "Table") -> "Table":
        """This piece, with an empty column for each that only `whole` has: JSON objects may lack a key."""
        absent = (name for name in whole.frame.columns if name not in self.frame.columns)
        return replace(self, frame=self.frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent))

    def require(self, *names: str) -> None:
        """Refuse a table without one of `names`. JSON objects need only have one of them, and get a warning."""
        absent = [name for name in names if name not in self.frame.columns]
        if not absent:
            return
        if not self.sparse or len(absent) == len(names):
            self.column(absent[0])
        if len(self) >= _ROWS_TO_MISS_A_KEY:
            log.warning("no row has the keys %s, so they are taken to be missing", values.shown(", ".join(absent)))

    def number_text(self, column: pl.Series) -> pl.Series:
        """A text column ready to be read as numbers: trimmed, with points, and null where missing."""
        text = column.cast(pl.String).str.strip_chars()
        text = _null_where_among(text, values.MISSING_WORDS.union(self.missing or ()))
        if self.amounts:
            text = _bare_amounts(text, self.decimal_comma)
        # Swapped, not replaced: 1.234 must not pass for a number where the point groups thousands.
        return text.str.replace_many([",", "."], [".", ","]) if self.decimal_comma else text

    def numbers(self, name: str) -> Column:
        """A column as an array of floats. If some cell is no number, a list of the cells, for a decoder to name it."""
        column = self.column(name)
        if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
            return column.cast(pl.Float64).to_numpy()
        if column.dtype.is_nested():
            return objects.raw_values(column)
        text = self.number_text(column)
        parsed = text.cast(pl.Float64, strict=False)
        return parsed.to_numpy() if parsed.null_count() == text.null_count() else text.to_list()

    def with_derived(self, derivations: Derivations, renamed: Renamed = ()) -> "Table":
        """With the derived columns that it does not have yet. A row on which one fails is an error."""
        if not derivations:
            return self
        wanted = tuple(derivation for derivation in derivations if not derivation.of_late_labels)
        refuse_contradictions(self.derived, wanted, "the table")
        done = {derivation.name for derivation in self.derived}
        table = self
        for derivation in wanted:
            if derivation.name not in done:
                table = table._with_result(derived_columns.formula_for(derivation, renamed), renamed)
                table = replace(table, derived=(*table.derived, derivation))
        return table

    def _with_result(self, formula: Formula, renamed: Renamed) -> "Table":
        """With the column of one formula, in place of any of that name.

        A table that has the column and none of its sources is left as it is. If it only lacks a source, it loses the
        column, and whoever asks for that is told of the source.
        """
        derivation = formula.derivation
        present = [name for name in formula.names if name in self.frame.columns]
        lacking = self._sources_lacking(derivation, renamed)
        lacks_all = bool(lacking) and len(lacking) == len(derivation.sources)
        if present and (lacks_all or self.has_unlisted_derivations):
            return self
        if lacking and not self.sparse:
            lacking_sources = self.lacking_sources | dict.fromkeys(formula.names, lacking[0])
            if lacking[0] in formula.names:  # as in x=x*2: the column is simply absent
                lacking_sources = self.lacking_sources
            return replace(self, frame=self.frame.drop(present), lacking_sources=lacking_sources)
        name = present[0] if present else derivation.name
        column = objects.typed_column(name, self._results(formula, name))
        return replace(self, frame=self.frame.drop(present[1:]).with_columns(column))

    def _sources_lacking(self, derivation: Derivation, renamed: Renamed) -> list[str]:
        """The sources of `derivation` that the table has under none of their names."""
        available = set(self.frame.columns)
        for names in renamed:
            if available.intersection(names):
                available.update(names)
        return [source for source in derivation.sources if source not in available]

    def _results(self, formula: Formula, name: str) -> list[Any]:
        """Each row's value for the derived column `name`.

        If the table has that column, a row that /choose has logged keeps its value: it was derived as a candidate.
        """
        is_logged = [False] * len(self)
        if name in self.frame.columns:
            is_logged = [cell is not None for cell in self._event_values(choices.NUMBERS[choices.COUNT])]
        try:
            results = derived_columns.results(formula, self._event_values, is_logged)
        except derived_columns.RowError as error:
            raise self._error_in_row(error.position, str(error)) from None
        if not any(is_logged):
            return results
        cells = self._event_values(name)
        return [cell if logged else result for cell, result, logged in zip(cells, results, is_logged, strict=True)]

    def _event_values(self, name: str) -> list[Any]:
        """A column's cells as events would carry them, without the file's own ways of writing. None if it is absent."""
        if name not in self.frame.columns:
            return [None] * len(self)
        column = self.frame.get_column(name)
        if column.dtype != pl.String:
            return derived_columns.event_values(column)
        if self.missing is not None:
            column = _null_where_among(column, {"", *self.missing})
        elif not (self.typed or self.sparse):  # a delimited file has only words to say that a value is missing
            column = _null_where_among(column, values.MISSING_WORDS)
        if self.decimal_comma or self.amounts:
            return derived_columns.with_local_numbers(column.to_list(), self.number_text(column))
        return column.to_list()

    def with_present_names(self, schema: Schema) -> "Table":
        """As the model of `schema` reads it: with its derived columns, and each renamed column under its present name.

        Doing this twice changes nothing.
        """
        table = self.with_derived(schema.derived, schema.renamed_columns)
        for names in schema.renamed_columns:
            present = [name for name in names if name in table.frame.columns]
            if present and present != [names[0]]:
                newest_value = pl.coalesce(pl.lit(_with_nulls(table.frame.get_column(name))) for name in present)
                table = replace(table, frame=table.frame.with_columns(newest_value.alias(names[0])))
        return table

    def rows(self, schema: Schema, *, labelled: bool = True) -> Rows:
        """Decode every row. A value that does not fit the schema is an error that names its row."""
        table = self.with_present_names(schema)
        table.require(*schema.required_inputs)
        decoder = RowDecoder(schema)
        size = min(_ROWS_PER_CHUNK, _NUMBERS_PER_CHUNK // max(1, sum(schema.vectors.values())))
        chunks = (table.take(slice(start, start + size)) for start in range(0, max(len(table), 1), size))
        return Rows.join([chunk._decoded(decoder, schema, labelled) for chunk in chunks])

    def _decoded(self, decoder: RowDecoder, schema: Schema, labelled: bool) -> Rows:
        """All these rows at once. Unless `labelled`, the label, the weight and the baseline are not read."""
        numeric = number_columns(schema)
        unread = unread_columns(schema, labelled)

        def cells(name: str) -> Column:
            if name not in self.frame.columns or name in unread:
                return [None] * len(self)
            return self.numbers(name) if name in numeric else objects.raw_values(self.column(name))

        rows, faults = decoder.decode(len(self), cells)
        about_time = f"field {schema.time!r} "
        self.refuse_times({row: why for row, why in faults.features.items() if why.startswith(about_time)}, THE_MODEL)
        if reasons := faults.features | faults.labels:
            first = min(reasons)
            raise self._error_in_row(first, reasons[first])
        return rows

    def times(self, name: str, time_format: str | None = None, flag: str = "--time") -> np.ndarray:
        """A column in seconds since 1970; NaN where it is missing."""
        seconds, faults = self.readable_times(name, time_format, flag)
        self.refuse_times(faults, flag)
        return seconds

    def readable_times(self, name: str, time_format: str | None, flag: str) -> tuple[Array, Reasons]:
        """A column in seconds since 1970, with NaN and a reason for each cell that cannot be read."""
        column = self.column(name, flag)
        if column.dtype in (pl.Datetime, pl.Date):
            return column.dt.epoch("us").to_numpy() / 1e6, {}
        faults: Reasons = {}
        return columns.times(objects.raw_values(column), name, time_format, faults), faults

    def refuse_times(self, faults: Reasons, asked_by: str) -> None:
        """Raise for the first of `faults`, with the way on. A saved model's format is fixed, and a flag's is not."""
        if faults:
            advice = _MODEL_TIME_ADVICE if asked_by == THE_MODEL else _TIME_ADVICE
            first = min(faults)
            raise self._error_in_row(first, f"{faults[first]}. {advice}")

    def check_times(self, name: str, time_format: str | None, flag: str = "--time") -> None:
        """Refuse times that could be read in two ways. It judges by the whole column, so it is not for a piece."""
        if time_format:
            return
        column = self.column(name, flag)
        if not (column.dtype.is_temporal() or column.dtype.is_nested()):
            refuse_ambiguous(self.number_text(column), flag)

    def _error_in_row(self, position: int, reason: str) -> DeepGBMError:
        """An error that names the row's number in the whole table, and the flags that may help with a number."""
        bad_number = reason.partition("is not a number: ")[2]
        if not bad_number or values.BASE64_ADVICE in reason:
            hint = ""
        elif "," in bad_number:
            hint = ". Check --decimal-comma and --amounts"
        else:
            hint = ". Check --amounts and --missing"
        return DeepGBMError(f"row {self.places[position] + 1:,} of the table: {reason}{hint}")


def number_columns(schema: Schema) -> frozenset[str]:
    """The columns whose cells a table reads as numbers. The model itself knows how amounts and days are written."""
    names = {*schema.numeric, schema.weight, schema.baseline, schema.exposure}
    if not schema.classes:
        names.add(schema.label)
    return frozenset(filter(None, names)).difference(schema.reading.amounts, schema.reading.days)


def unread_columns(schema: Schema, labelled: bool) -> frozenset[str]:
    """The columns that are not read for rows which are only to be predicted. The baseline may be the init score too."""
    names = () if labelled else (schema.label, schema.weight, schema.baseline)
    return frozenset(filter(None, names)).difference(schema.numeric)


def _null_where_among(text: pl.Series, words: Collection[str]) -> pl.Series:
    """`text`, with null for each cell that is one of the lower-case `words`, whatever its case and outer spaces."""
    is_word = text.str.strip_chars().str.to_lowercase().is_in(words)
    return text.set(is_word.fill_null(True), None)


def _bare_amounts(text: pl.Series, decimal_comma: bool) -> pl.Series:
    """Amounts without their currency and grouping: ($1,200.50) becomes -1200.50. Other cells stay as they are."""
    decimal_mark, grouping_mark = (",", ".") if decimal_comma else (".", ",")
    parts = text.str.extract_groups(amounts.pattern(decimal_mark, grouping_mark)).struct.unnest()
    whole, fraction = (pl.col(name) for name in parts.columns)
    sign = pl.when(pl.lit(text).str.contains(r"[(\-\u2212]")).then(pl.lit("-")).otherwise(pl.lit(""))
    bare = sign + whole.str.replace_all(r"\D", "") + (decimal_mark + fraction).fill_null("")
    return parts.select(pl.coalesce(bare, pl.lit(text)).alias(text.name)).to_series()


def _with_nulls(column: pl.Series) -> pl.Series:
    """`column`, with null in place of a blank text or NaN."""
    if column.dtype == pl.String:
        return column.set((column.str.strip_chars() == "").fill_null(False), None)
    return column.fill_nan(None) if column.dtype.is_float() else column
