"""Decodes a few dictionaries of plain values without a data frame, which would take a hundred times as long.

It gives the model's decoder the same cells as a table of them would. Anything unusual or wrong is left to that table,
which also words the errors.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import polars as pl

from ..bootstrap.tables.table import number_columns, unread_columns
from ..model.data.schema import Rows, Schema
from ..model.features.decoding import RowDecoder

MOST_ROWS = 199  # more are a table, whose order may have to be inferred
_NUMBER_TYPES = frozenset({int, float, type(None)})
_PLAIN_TYPES = _NUMBER_TYPES | {str, bool}


class Decoded(NamedTuple):
    rows: Rows
    ids: pl.Series | None  # as a table has them, if any row has one
    dictionaries: list[dict[str, Any]]
    unknown_keys: set[str]


class _ReadColumns(NamedTuple):
    """The names of a model's columns, by how a table would read their cells."""

    numbers: list[str]
    texts: list[str]
    blanks: list[str]


def _read_columns(schema: Schema, labelled: bool) -> _ReadColumns:
    blanks = unread_columns(schema, labelled)
    read = schema.columns.union(schema.inputs) - blanks
    numbers = read & number_columns(schema)
    return _ReadColumns(list(numbers), list(read - numbers), list(blanks))


class DictionaryDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._decoder = RowDecoder(schema)
        self._columns = schema.columns
        self._required = frozenset(schema.required_inputs)
        self._read = {labelled: _read_columns(schema, labelled) for labelled in (False, True)}
        self._needs_table = bool(schema.derived or schema.former_names or schema.vectors)

    def decode(self, given: Any, *, labelled: bool) -> Decoded | None:
        """Decode one dictionary, or a list of them. None if that needs a table."""
        dictionaries = [given] if type(given) is dict else given
        if self._needs_table or type(dictionaries) is not list or not 0 < len(dictionaries) <= MOST_ROWS:
            return None
        keys: set[str] = set()
        for fields in dictionaries:
            if type(fields) is not dict or not _PLAIN_TYPES.issuperset(map(type, fields.values())):
                return None
            keys.update(fields)
        unknown_keys = keys - self._columns
        lacks_label = labelled and self._schema.label not in keys
        if lacks_label or not self._required <= keys or not {str}.issuperset(map(type, unknown_keys)):
            return None
        try:
            rows = self._rows(dictionaries, self._read[labelled])
            id_column = self._schema.id
            ids = pl.Series(id_column, texts_of(dictionaries, id_column), pl.String) if id_column in keys else None
        except ValueError:
            return None
        return Decoded(rows, ids, dictionaries, unknown_keys)

    def _rows(self, dictionaries: list[dict[str, Any]], read: _ReadColumns) -> Rows:
        """Raises `ValueError` for a value that is not plainly right."""
        by_row = []
        for fields in dictionaries:
            numbers = list(map(fields.get, read.numbers))
            if not _NUMBER_TYPES.issuperset(map(type, numbers)):
                raise ValueError(numbers)
            by_row.append(numbers + _as_texts(map(fields.get, read.texts)) + [None] * len(read.blanks))
        columns = dict(zip(read.numbers + read.texts + read.blanks, zip(*by_row, strict=True), strict=True))
        rows, faults = self._decoder.decode(len(dictionaries), columns.__getitem__)
        if faults.features or faults.labels:
            raise ValueError(faults)
        return rows


def texts_of(dictionaries: list[dict[str, Any]], name: str) -> list[str | None]:
    """A column's values as text, with None for a missing one. Raises `ValueError` for half a surrogate pair."""
    return _as_texts(fields.get(name) for fields in dictionaries)


def _as_texts(values: Iterable[Any]) -> list[str | None]:
    texts = []
    for value in values:
        if type(value) is str:
            value.encode()
            texts.append(value)
        else:
            texts.append(None if value is None or value != value else str(value))
    return texts
