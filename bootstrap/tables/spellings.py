"""Infers how a table spells its values: what is missing, which columns are flags, and which are amounts.

The result is the schema's `Reading`, by which events are later read in the same way. A flag is a column of words such
as yes and no, and an amount is a formatted number such as $1,200. The usual words for a missing value include NA.
"""

import base64

import polars as pl

from ...model.data import amounts, values
from ...model.data.reading import are_dates
from ...model.data.schema import Reading, Schema
from ...model.errors import DeepGBMError
from ..settings import ColumnSettings
from .table import Table

DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([T ,].*)?$"
FORMATTED_NUMBER = f"{amounts.pattern('.', ',')}|{amounts.pattern(',', '.')}"
_SHORT_BASE64 = r"^([A-Za-z0-9+/]{4}){0,3}([A-Za-z0-9+/]{4}|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=|[A-Za-z0-9+/][AQgw]==)$"
_BASE64_SIGNS = r"\w\+\w", r"\w/\w", "[a-z][A-Z]", "[0-9]"  # many values in Base64 show all of these between them
_DATABASE_MARKS = ("\\n", "null")  # for a missing value, in lower case
_MOST_FLAG_SPELLINGS = 16  # distinct cells. A column with more is not searched for yes and no
_FIRST_CELLS = 1000  # of a column, which rule most columns out cheaply
_FEWEST_ID_BYTES = 3  # decimals often have one or two, so those show nothing
_RANDOM_SIGN_TOLERANCE = 0.25  # by which the share of negative ones among random ids may differ from a half


def _is_text(column: pl.Series) -> bool:
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def _trimmed_lower_case(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars().str.to_lowercase()


def _category_missing_words(table: Table, name: str, declared: bool) -> tuple[str, ...] | None:
    """The words for a missing value in a column of categories, in which NA may be Namibia. None for the usual words.

    `declared` says that the user has called it categorical.
    """
    column = table.column(name)
    if table.missing is not None or not _is_text(column):
        return None
    if table.typed or table.sparse:  # the file has nulls, so any word that it holds is a value
        cells = _trimmed_lower_case(column)
        return tuple(mark for mark in _DATABASE_MARKS if not (cells == mark).any())
    return _DATABASE_MARKS if declared else None


def label_missing_words(table: Table, options: ColumnSettings) -> tuple[str, ...] | None:
    """The words for a missing label, or None for the usual ones. NA may be a class, but not among numbers or flags."""
    column = table.column(options.label)
    if options.task != "multiclass" and _is_text(column):
        labels = table.number_text(column.unique()).drop_nulls()
        are_flags = len(labels) <= _MOST_FLAG_SPELLINGS and None not in map(values.binary_word, labels)
        are_numbers = labels.cast(pl.Float64, strict=False).null_count() == 0
        if options.task or are_flags or are_numbers:
            return None
    return _category_missing_words(table, options.label, declared=options.task == "multiclass")


def infer_reading(table: Table, schema: Schema, options: ColumnSettings) -> Reading:
    """How the table spells the values of the schema's columns."""
    missing_in = {}
    for name in schema.categorical:
        missing_in[name] = _category_missing_words(table, name, declared=name in options.categorical)
    missing_in[schema.label] = label_missing_words(table, options)
    number_columns = schema.numeric if schema.classes else (*schema.numeric, schema.label)
    return Reading(
        missing=table.missing,
        missing_in={name: words for name, words in missing_in.items() if words is not None},
        flags=tuple(name for name in (*schema.numeric, *schema.categorical) if _is_flag(table, name)),
        amounts=tuple(name for name in number_columns if table.amounts and _holds_amounts(table.column(name))),
        decimal_comma=table.decimal_comma and table.amounts,
        dated=bool(schema.time and not schema.time_format and are_dates(table.times(schema.time))),
    )


def _is_flag(table: Table, name: str) -> bool:
    """Whether all the column's values say yes or no. One with -1, or with both t or f and y or n, holds codes."""
    column = table.column(name)
    if column.dtype.is_nested() or column.head(_FIRST_CELLS).n_unique() > _MOST_FLAG_SPELLINGS:
        return False
    distinct = column.unique()
    if len(distinct) > _MOST_FLAG_SPELLINGS:
        return False
    words = {values.category(value).lower() for value in table.number_text(distinct).drop_nulls()}
    if None in map(values.binary_word, words) or "-1" in words:
        return False
    return words.isdisjoint({"t", "f"}) or words.isdisjoint({"y", "n"})


def _holds_amounts(column: pl.Series) -> bool:
    """Under --amounts: whether a column of numbers is written as text. One that mixes currencies is refused."""
    if not _is_text(column):
        return False
    currencies = column.cast(pl.String).str.extract(f"({amounts.CURRENCY})").drop_nulls().unique().sort()
    if len(currencies) > 1:
        raise DeepGBMError(
            f"the column {column.name!r} mixes the currencies {currencies[0]} and {currencies[1]}; "
            "convert them to one, or name it with --ignore"
        )
    return True


def formatted_numbers_error(table: Table, name: str, example: str) -> DeepGBMError:
    """The error for a column of numbers such as `example`, which the given flags cannot read."""
    comma = "" if table.decimal_comma or table.typed else "--decimal-comma if the comma is the decimal mark, and "
    return DeepGBMError(
        f"the column {name!r} holds formatted numbers such as {example}; give {comma}--amounts for thousands "
        "separators or a currency, or name it with --categorical or --ignore"
    )


def refuse_base64(name: str, text: pl.Series, way_out: str) -> None:
    """Refuse a column of decimals whose bytes are written in Base64. `way_out` ends the error's message.

    Ids and words in Base64 pass, since they make sound categories.
    """
    for cells in (text.head(_FIRST_CELLS), text):
        if not cells.str.contains(_SHORT_BASE64).all():
            return
    distinct = text.unique(maintain_order=True).head(_FIRST_CELLS)
    is_padded = distinct.str.ends_with("=").any()
    if not (is_padded or all(distinct.str.contains(sign).any() for sign in _BASE64_SIGNS)):
        return
    decoded = [base64.b64decode(cell) for cell in distinct]
    if not (_are_random_ids(decoded) or all(map(_is_word, decoded))):
        raise DeepGBMError(f"the column {name!r} holds values such as {text[0]!r}. {values.BASE64_ADVICE}{way_out}")


def _are_random_ids(decoded: list[bytes]) -> bool:
    """Random ids are of one length, and about half would be negative. A decimal has the fewest bytes that hold it."""
    lengths = set(map(len, decoded))
    negative_share = sum(value[0] >= 0x80 for value in decoded) / len(decoded)
    has_random_sign = abs(negative_share - 0.5) < _RANDOM_SIGN_TOLERANCE
    return len(lengths) == 1 and max(lengths) >= _FEWEST_ID_BYTES and has_random_sign


def _is_word(value: bytes) -> bool:
    """Whether the bytes are printable text, and too many to be that by chance."""
    return len(value) >= _FEWEST_ID_BYTES and value.isascii() and value.decode().isprintable()


def missing_note(table: Table, name: str, words: frozenset[str]) -> str:
    """The note that says how many of the column's cells are among the `words` for a missing value. Empty if none is."""
    column = table.column(name)
    if not _is_text(column):
        return ""
    taken = column.filter(_trimmed_lower_case(column).is_in(words - {""}))
    if taken.is_empty():
        return ""
    example = values.shown(taken[0].strip())
    cells = f"{len(taken):,} cells such as {example} are" if len(taken) > 1 else f"1 cell, {example}, is"
    return f"{cells} taken as missing; --missing changes that"
