"""Infers how a table spells its values: what is missing, which columns are flags, and which are amounts."""

import base64

import polars as pl

from ...model.data import amounts, values
from ...model.data.reading import are_dates
from ...model.data.schema import Reading, Schema
from ...model.errors import DeepGBMError
from ..settings import ColumnSettings
from .table import Table

DRESSED_NUMBER = f"{amounts.pattern('.', ',')}|{amounts.pattern(',', '.')}"
_SHORT_BASE64 = r"^([A-Za-z0-9+/]{4}){0,3}([A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=|[A-Za-z0-9+/][AQgw]==)$"
_BASE64_SIGNS = r"\w\+\w", r"\w/\w", "[a-z][A-Z]", "[0-9]"
_DATABASE_MARKS = ("\\n", "null")
_MOST_SPELLINGS = 16  # of a flag


def _is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def _folded(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars().str.to_lowercase()


def own_missing_words(table: Table, name: str, declared: bool) -> tuple[str, ...] | None:
    """For a column of names. None if it has the usual words. `declared` says that the user has called it text."""
    if table.missing is not None or not _is_text(column := table.column(name)):
        return None
    if table.typed or table.sparse:  # the file has its own way to say that a value is missing
        return tuple(mark for mark in _DATABASE_MARKS if not (_folded(column) == mark).any())
    return _DATABASE_MARKS if declared else None


def label_missing_words(table: Table, options: ColumnSettings) -> tuple[str, ...] | None:
    """Among numbers or flags, NA is no class."""
    column = table.column(options.label)
    if options.task != "multiclass" and _is_text(column):
        labels = table.number_text(column.unique()).drop_nulls()
        flags = len(labels) <= _MOST_SPELLINGS and None not in map(values.binary_word, labels)
        if options.task or flags or not labels.cast(pl.Float64, strict=False).null_count():
            return None
    return own_missing_words(table, options.label, options.task == "multiclass")


def infer_reading(table: Table, schema: Schema, options: ColumnSettings) -> Reading:
    own = {name: own_missing_words(table, name, name in options.categorical) for name in schema.categorical}
    own[schema.label] = label_missing_words(table, options)
    numbers = (*schema.numeric, *(() if schema.classes else [schema.label]))
    return Reading(
        missing=table.missing,
        missing_in={name: words for name, words in own.items() if words is not None},
        flags=tuple(name for name in (*schema.numeric, *schema.categorical) if _is_flag(table, name)),
        amounts=tuple(name for name in numbers if table.amounts and _holds_amounts(table.column(name))),
        decimal_comma=table.decimal_comma and table.amounts,
        dated=bool(schema.time and not schema.time_format and are_dates(table.times(schema.time))),
    )


def _is_flag(table: Table, name: str) -> bool:
    if (column := table.column(name)).dtype.is_nested() or column.head(1000).n_unique() > _MOST_SPELLINGS:
        return False
    if len(distinct := column.unique()) > _MOST_SPELLINGS:
        return False
    words = {values.category(value).lower() for value in table.number_text(distinct).drop_nulls()}
    if None in map(values.binary_word, words) or "-1" in words:
        return False
    letters = words & set("tfyn")
    return letters <= set("tf") or letters <= set("yn")


def _holds_amounts(column: pl.Series) -> bool:
    if not _is_text(column):
        return False
    currencies = column.cast(pl.String).str.extract(f"({amounts.CURRENCY})").drop_nulls().unique().sort()
    if len(currencies) > 1:
        raise DeepGBMError(
            f"the column {column.name!r} mixes the currencies {currencies[0]} and {currencies[1]}; "
            "convert them to one, or name it with --ignore"
        )
    return True


def formatted(table: Table, name: str, example: str) -> DeepGBMError:
    comma = "" if table.decimal_comma or table.typed else "--decimal-comma if the comma is the decimal mark, and "
    return DeepGBMError(
        f"the column {name!r} holds formatted numbers such as {example}; give {comma}--amounts for thousands "
        "separators or a currency, or name it with --categorical or --ignore"
    )


def refuse_base64(name: str, text: pl.Series, way_out: str) -> None:
    """A decimal is the fewest bytes that hold its digits. Random ids are of one length, and half are negative."""
    if not text.head(1000).str.contains(_SHORT_BASE64).all() or not text.str.contains(_SHORT_BASE64).all():
        return
    distinct = text.unique(maintain_order=True).head(1000)
    if not (distinct.str.ends_with("=").any() or all(distinct.str.contains(sign).any() for sign in _BASE64_SIGNS)):
        return
    decoded = [base64.b64decode(own) for own in distinct]
    negative = sum(own[0] >= 128 for own in decoded) / len(decoded)
    are_ids = len(lengths := set(map(len, decoded))) == 1 and max(lengths) > 2 and 0.25 < negative < 0.75
    are_words = all(len(own) > 2 and own.isascii() and own.decode().isprintable() for own in decoded)
    if not (are_ids or are_words):
        raise DeepGBMError(f"the column {name!r} holds values such as {text[0]!r}. {values.BASE64_ADVICE}{way_out}")


def missing_note(table: Table, name: str, words: frozenset[str]) -> str:
    if not _is_text(column := table.column(name)):
        return ""
    if not len(taken := column.filter(_folded(column).is_in(words - {""}))):
        return ""
    cells = (
        f"{len(taken):,} cells such as {values.shown(taken[0].strip())} are"
        if len(taken) > 1
        else f"1 cell, {values.shown(taken[0].strip())}, is"
    )
    return f"{cells} taken as missing; --missing changes that"
