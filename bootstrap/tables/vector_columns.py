"""Tells vectors, such as embeddings, from lists of ids or tags, and makes each element of one a numeric column."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec.structs import replace

from ...model.data import vectors
from ...model.data.schema import VECTOR, Schema, elements
from ...model.errors import DeepGBMError
from .objects import check_width, raw_values
from .table import Table
from .token_columns import Finding

_SAMPLED_VALUES = 200  # of a column. More would take longer, as each may have thousands of numbers
_ALIKE_SHARE = 0.95  # of the values, that must be numbers of one length. The rest are then errors, and no other role
_REPEATED_PAIRS_SHARE = 0.5  # of distinct texts. With fewer, pairs are intervals such as [0.5, 1.5], and so categories


def role_of_vectors(column: pl.Series) -> Finding | None:
    """The finding for a column of lists that have one length, and hold numbers which cannot be ids. Else None."""
    if not (column.dtype.is_nested() or column.dtype == pl.String):
        return None
    sample = _sample(column)
    if column.dtype == pl.String and not sample.str.contains(r"[\[({]").any():
        return None
    rows, unreadable = _lists_of_numbers(sample)
    length = _usual_length(rows)
    alike = [row for row in rows if len(row) == length]
    if length < 2 or len(alike) < _ALIKE_SHARE * (len(rows) + unreadable) or _may_be_ids(np.array(alike)):
        return None
    if length == 2 and column.dtype == pl.String and sample.n_unique() < _REPEATED_PAIRS_SHARE * len(sample):
        return None
    if length > vectors.MAX_LENGTH:
        return "ignored", f"a vector has up to {vectors.MAX_LENGTH:,} numbers, and this one has {length:,}"
    return VECTOR, "--list or --ignore overrides"


def holds_vectors(column: pl.Series) -> bool:
    finding = role_of_vectors(column)
    return finding is not None and finding[0] == VECTOR


def _may_be_ids(numbers: np.ndarray) -> bool:
    """Whether all are whole, and at most one is negative, as a padding is."""
    known = numbers[np.isfinite(numbers)]
    return bool((known % 1 == 0).all()) and len(np.unique(known[known < 0])) <= 1


def with_vectors(schema: Schema, table: Table, names: Sequence[str]) -> Schema:
    """`schema` with the elements of these vectors among its numeric columns, all in the table's order."""
    if not names:
        return schema
    lengths = {name: _length_of(table.column(name)) for name in names}
    numeric: list[str] = []
    for name in table.frame.columns:
        if name in lengths:
            numeric += elements(name, lengths[name])
        elif name in schema.numeric:
            numeric.append(name)
    check_width(len(numeric))
    schema = replace(schema, numeric=tuple(numeric), vectors=lengths)
    for name in table.frame.columns:
        if schema.column_of(name) != name:
            raise DeepGBMError(f"the column {name!r} is named as a number of {schema.column_of(name)!r}; rename it")
    return schema


def _length_of(column: pl.Series) -> int:
    """The length that most of a column's vectors have."""
    rows, _ = _lists_of_numbers(_sample(column))
    length = _usual_length(rows)
    if not length:
        raise DeepGBMError(f"--vector names the column {column.name!r}, which holds no lists of numbers")
    if length > vectors.MAX_LENGTH:
        raise DeepGBMError(
            f"the vector {column.name!r} has {length:,} numbers, and the limit is {vectors.MAX_LENGTH:,}"
        )
    return length


def _sample(column: pl.Series) -> pl.Series:
    """Some of the column's values. A column of JSON spells its nulls."""
    is_present = column.is_not_null()
    if column.dtype == pl.Struct:
        is_present &= column.struct.unnest().to_series().ne("null")
    present = column.filter(is_present)
    return present.sample(min(len(present), _SAMPLED_VALUES), seed=0)


def _lists_of_numbers(sample: pl.Series) -> tuple[list[list[float]], int]:
    """The values that are lists of numbers and not empty, and how many others are not missing."""
    rows = []
    for value in raw_values(sample):
        with contextlib.suppress(ValueError):
            rows.append(vectors.numbers_in(value))
    return [row for row in rows if row], len(sample) - len(rows)


def _usual_length(rows: list[list[float]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
