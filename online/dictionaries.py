"""Decodes a few dictionaries of plain values without a data frame, which would take a hundred times as long.

It gives the model's decoder the same cells as a table of them would. Anything unusual or wrong is left to that table,
which also words the errors.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import polars as pl

from ..bootstrap.tables.derived_columns import formula_for
from ..bootstrap.tables.table import number_columns, unread_columns
from ..model.data import choices
from ..model.data.derivations import Derivation
from ..model.data.schema import LIST, Rows, Schema
from ..model.features.decoding import RowDecoder

MOST_ROWS = 199  # more are a table, whose order may have to be inferred
_NUMBER_TYPES = frozenset({int, float, type(None)})
_PLAIN_TYPES = _NUMBER_TYPES | {str, bool}
_ITEM_TYPES = set(), {str}, {int}, {float}, {int, float}
Fields = dict[str, Any]


class Decoded(NamedTuple):
    rows: Rows
    ids: pl.Series | None  # as a table has them, if any row has one
    dictionaries: list[Fields]
    unknown_keys: set[str]


class _ReadColumns(NamedTuple):
    """The names of a model's columns, by how a table would read their cells."""

    numbers: list[str]
    texts: list[str]
    lists: list[str]  # vectors too
    blanks: list[str]


def _read_columns(schema: Schema, labelled: bool) -> _ReadColumns:
    blanks = unread_columns(schema, labelled)
    lists = {*schema.vectors, *schema.other.get(LIST, ())}
    read = schema.columns.union(schema.inputs) - blanks - lists
    numbers = read & number_columns(schema)
    return _ReadColumns(list(numbers), list(read - numbers), list(lists), list(blanks))


class DictionaryDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._decoder = RowDecoder(schema)
        self._columns = schema.columns
        self._required = frozenset(schema.required_inputs)
        self._read = {labelled: _read_columns(schema, labelled) for labelled in (False, True)}
        self._derivations = [derivation for derivation in schema.derived if not derivation.of_late_labels]
        # A former name, or the mark of a row that /choose has logged, changes what a column holds.
        self._keys_for_table = frozenset[str]().union(*schema.former_names.values())
        if self._derivations:
            self._keys_for_table |= {choices.NUMBERS[choices.COUNT]}

    def decode(self, given: Any, *, labelled: bool) -> Decoded | None:
        """Decode one dictionary, or a list of them. None if that needs a table."""
        dictionaries = [given] if type(given) is dict else given
        if type(dictionaries) is not list or not 0 < len(dictionaries) <= MOST_ROWS:
            return None
        try:
            return self._decode(dictionaries, labelled)
        except ValueError:
            return None

    def _decode(self, dictionaries: list[Any], labelled: bool) -> Decoded:
        """Raises `ValueError` for anything that is not plainly right, as do the other methods."""
        read = self._read[labelled]
        keys: set[str] = set()
        for fields in dictionaries:
            _require_plain(fields, read.lists)
            keys.update(fields)
        unknown_keys = keys - self._columns
        if not keys.isdisjoint(self._keys_for_table) or not {str}.issuperset(map(type, unknown_keys)):
            raise ValueError(keys)
        for derivation in self._derivations:
            if derivation.name in keys and not keys.issuperset(derivation.sources):
                raise ValueError(derivation.name)
            dictionaries = self._with_derived(dictionaries, derivation, read.lists)
            keys.add(derivation.name)
        if not self._required <= keys or (labelled and self._schema.label not in keys):
            raise ValueError(keys)
        id_column = self._schema.id
        ids = pl.Series(id_column, texts_of(dictionaries, id_column), pl.String) if id_column in keys else None
        return Decoded(self._rows(dictionaries, read), ids, dictionaries, unknown_keys)

    def _with_derived(self, dictionaries: list[Fields], derivation: Derivation, lists: list[str]) -> list[Fields]:
        """Copies of the dictionaries, with one derived column."""
        formula = formula_for(derivation, self._schema.renamed_columns)
        names = [".".join(path) for path in formula.paths]
        if not set(lists).isdisjoint(names):
            raise ValueError(names)
        derived = []
        for fields in dictionaries:
            value = formula(_as_texts(map(fields.get, names)))
            derived.append(fields | {derivation.name: value})
            _require_plain(derived[-1], lists)
        return derived

    def _rows(self, dictionaries: list[Fields], read: _ReadColumns) -> Rows:
        by_row = []
        for fields in dictionaries:
            cells = list(map(fields.get, read.numbers))
            if not _NUMBER_TYPES.issuperset(map(type, cells)):
                raise ValueError(cells)
            cells += _as_texts(map(fields.get, read.texts))
            cells += map(fields.get, read.lists)
            cells += [None] * len(read.blanks)
            by_row.append(cells)
        names = read.numbers + read.texts + read.lists + read.blanks
        columns = dict(zip(names, zip(*by_row, strict=True), strict=True))
        rows, faults = self._decoder.decode(len(dictionaries), columns.__getitem__)
        if faults.features or faults.labels:
            raise ValueError(faults)
        return rows


def _require_plain(fields: Any, list_columns: list[str]) -> None:
    """Raise `ValueError` unless it is a dictionary of plain values, with lists of one type in the `list_columns`."""
    if type(fields) is not dict:
        raise ValueError(fields)
    if list_columns:
        fields = fields.copy()
        for name in list_columns:
            items = fields.pop(name, None)
            if not (items is None or (type(items) is list and set(map(type, items)) in _ITEM_TYPES)):
                raise ValueError(name)
    if not _PLAIN_TYPES.issuperset(map(type, fields.values())):
        raise ValueError(fields)


def texts_of(dictionaries: list[Fields], name: str) -> list[str | None]:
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
