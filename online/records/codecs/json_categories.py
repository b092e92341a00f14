"""Remembers the id of each category by the bytes that spell it, so that one seen before needs no Python."""

import msgspec
import numpy as np

from ....model.arrays import Array, with_room
from ....model.data.columns import Hashed
from ....model.data.reading import category_hashes
from ....model.data.schema import Schema
from ....model.features.vocabulary import UNKNOWN, Vocabulary
from . import json_scan
from .cells import START

_MOST_SPELLINGS = 2**18
_decode = msgspec.json.Decoder().decode


class JsonCategories:
    def __init__(self, schema: Schema, places: dict[str, int]) -> None:
        """`places` are the columns' among the cells."""
        self._names, self.places = list(places), np.array([*places.values()], np.int64)
        self._hashes = [category_hashes(schema, name) for name in places]
        self._forget()

    def _forget(self) -> None:
        self._spellings, self._ids = Vocabulary(np.zeros(0, np.uint64)), np.zeros(1, np.uint64)

    def read(self, data: Array, cells: Array) -> dict[str, Hashed]:
        """Raises `ValueError` if a new value is no valid JSON."""
        if self._spellings.size > _MOST_SPELLINGS:
            self._forget()
        spellings = np.empty((len(self.places), len(cells)), np.uint64)
        json_scan.fingerprint(data, cells, self.places, spellings)
        rows = self._spellings.find(spellings)
        if len(new := np.flatnonzero(rows == UNKNOWN)):
            distinct, first, again = np.unique(spellings.ravel()[new], return_index=True, return_inverse=True)
            columns, records = np.divmod(new[first], len(cells))
            spans, text = cells[records, self.places[columns], START:].tolist(), data.data
            values = _decode(b"[%b]" % b",".join([text[start:stop] or b"null" for start, stop in spans]))
            ids = [self._hashes[column].of(value) for column, value in zip(columns.tolist(), values, strict=True)]
            added = self._spellings.add(distinct)
            self._ids = with_room(self._ids, self._spellings.size)
            self._ids[added], rows.ravel()[new] = np.array(ids, np.uint64), added[again]
        return dict(zip(self._names, self._ids[rows].view(Hashed), strict=True))
