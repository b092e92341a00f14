"""Remembers the id of each category by a hash of the bytes that spell it, so that one seen before needs no Python.

`cells` is a scan's [records, columns, 3], with the span in `data` of each value's spelling as JSON.
"""

import msgspec
import numpy as np

from ....model.arrays import Array, with_room
from ....model.data.columns import Hashed
from ....model.data.reading import category_hashes
from ....model.data.schema import Schema
from ....model.features.vocabulary import UNKNOWN, Vocabulary
from .cell_hashes import fingerprint
from .cells import START

_MAX_SPELLINGS = 2**18  # beyond them all are forgotten; it trades memory against parsing categories again
_decode = msgspec.json.Decoder().decode


class JsonCategories:
    def __init__(self, schema: Schema, places: dict[str, int]) -> None:
        """`places` has the column among the cells for each categorical column's name."""
        self._names = list(places)
        self.places = np.array(list(places.values()), np.int64)
        self._category_hashes = [category_hashes(schema, name) for name in places]
        self._forget()

    def _forget(self) -> None:
        self._spellings = Vocabulary(np.zeros(0, np.uint64))
        self._ids = np.zeros(1, np.uint64)  # for each row of the vocabulary

    def read(self, data: Array, cells: Array) -> dict[str, Hashed]:
        """Each categorical column's ids, by its name. Raises `ValueError` if a new value is no valid JSON."""
        if self._spellings.size > _MAX_SPELLINGS:
            self._forget()
        spellings = np.empty((len(self.places), len(cells)), np.uint64)
        fingerprint(data, cells, self.places, spellings)
        rows = self._spellings.find(spellings)
        unseen = np.flatnonzero(rows == UNKNOWN)
        if len(unseen):
            distinct, firsts, which = np.unique(spellings.ravel()[unseen], return_index=True, return_inverse=True)
            columns, records = np.divmod(unseen[firsts], len(cells))
            ids = self._parsed_ids(data, cells, columns, records)
            new_rows = self._spellings.add(distinct)
            self._ids = with_room(self._ids, self._spellings.size)
            self._ids[new_rows] = ids
            rows.ravel()[unseen] = new_rows[which]
        return dict(zip(self._names, self._ids[rows].view(Hashed), strict=True))

    def _parsed_ids(self, data: Array, cells: Array, columns: Array, records: Array) -> Array:
        """Parse one cell for each pair of a categorical column's index and a record, and return the categories' ids."""
        spans = cells[records, self.places[columns], START:].tolist()
        view = data.data
        spellings = [view[start:stop] or b"null" for start, stop in spans]
        values = _decode(b"[%b]" % b",".join(spellings))
        pairs = zip(columns.tolist(), values, strict=True)
        return np.array([self._category_hashes[column].of(value) for column, value in pairs], np.uint64)
