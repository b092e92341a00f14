"""Reads a batch of JSON events as columns. Only a text's distinct values become Python objects.

It takes the usual record, whose keys are all columns. The others are left to the reader that can give a reason.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ....model.arrays import Array
from ....model.data import choices
from ....model.data.columns import Coded, Column
from ....model.data.schema import LIST, Schema
from ..record import MAX_KEY_BYTES, MAX_RECORD_BYTES, Record
from ..record_batch import KEY_SIZE, PADDING, VALUE_SIZE, RecordBatch
from . import json_scan
from .json_categories import JsonCategories

_decode = msgspec.json.Decoder().decode


class Plain(NamedTuple):
    taken: Array  # bool, for each of the records
    columns: dict[str, Column]  # of those that were taken


class JsonColumns:
    def __init__(self, schema: Schema) -> None:
        self._names = sorted(schema.columns)
        size = 4 << len(self._names).bit_length()
        self._hashes, self._columns = np.zeros(size, np.uint64), np.full(size, -1)
        for column, name in enumerate(self._names):
            if not any("\ud800" <= character <= "\udfff" for character in name):
                slot = (hashed := json_scan.name_hash(name.encode())) % size
                while self._columns[slot] >= 0:
                    slot = (slot + 1) % size
                self._hashes[slot], self._columns[slot] = hashed, column
        self._takes_list = np.array([name in schema.other.get(LIST, ()) for name in self._names])
        # Values are parsed for a column of numbers only if one is none, and for an unused one only to check them.
        numbers = (
            *schema.numeric,
            schema.weight,
            schema.baseline,
            schema.exposure,
            *(*choices.NUMBERS, choices.SLOT, choices.INDEX, choices.PROPENSITY) * bool(schema.candidates),
            None if schema.classes else schema.label,
        )
        others = {*schema.feature_columns}.difference(schema.numeric) | {schema.id, schema.time, choices.REQUEST_ID}
        categories = [name for name in schema.categorical if name not in (schema.id, schema.time, schema.position)]
        self._categories = JsonCategories(schema, {name: self._names.index(name) for name in categories})
        least = dict.fromkeys((*schema.ignored, choices.REQUEST), json_scan.INTRICATE) | dict.fromkeys(
            numbers, json_scan.TEXT
        )
        self._least_kinds = np.array(
            [json_scan.ABSENT if n in others else least.get(n, json_scan.ABSENT) for n in self._names]
        )
        self._least_kinds[self._categories.places] = json_scan.INTRICATE + 1

    def read(self, records: Sequence[Record]) -> Plain:
        data, starts, sizes, key_sizes = _laid_out(records)
        taken, width = (sizes > 0) & (sizes <= MAX_RECORD_BYTES) & (key_sizes <= MAX_KEY_BYTES), len(self._names)
        cells, numbers = np.zeros((len(taken), width, 3), np.int32), np.full((len(taken), width), np.nan)
        json_scan.scan(
            data, starts, starts + sizes, self._hashes, self._columns, self._takes_list, cells, numbers, taken
        )
        if not taken.all():
            cells, numbers = cells[taken], numbers[taken]
        codes, counts = np.empty((width, len(cells)), np.int64), np.zeros(width, np.int64)
        text = np.empty(int(sizes.sum()) + len(sizes) + 5 * width, np.uint8)
        end = json_scan.distinct(data, cells, self._least_kinds, codes, counts, text)
        try:
            distinct = _decode(b"[%b0]" % text[:end].data)
            columns: dict[str, Column] = {**self._categories.read(data, cells)}
        except ValueError:
            return Plain(np.zeros(len(taken), bool), {})
        stop = 0
        for column, (name, count) in enumerate(zip(self._names, counts.tolist(), strict=True)):
            own = Coded(distinct[stop : (stop := stop + count)], codes[column]) if count else numbers[:, column]
            columns.setdefault(name, own)
        return Plain(taken, columns)


def _laid_out(records: Sequence[Record]) -> tuple[Array, Array, Array, Array]:
    """The values with a zero after each, their starts, their sizes, and the keys' sizes."""
    if isinstance(records, RecordBatch):
        return (
            records.data,
            records.value_starts,
            np.maximum(records.fields[:, VALUE_SIZE], 0),
            records.fields[:, KEY_SIZE],
        )
    values = [record.value or b"" for record in records]
    sizes, key_sizes = np.array([[*map(len, values)], [len(record.key or b"") for record in records]], np.int64)
    data = np.frombuffer(bytearray(b"\0").join([*values, bytes(PADDING)]), np.uint8)
    return data, (sizes + 1).cumsum() - sizes - 1, sizes, key_sizes
