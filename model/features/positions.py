"""The slot that a row is shown in. To the model it is a category, so each slot has an effect of its own."""

import numpy as np

from ..arrays import Array
from ..data.choices import MOST_SLOTS, POSITION
from ..data.reading import category_hashes
from ..data.schema import Rows, Schema


class Positions:
    def __init__(self, schema: Schema) -> None:
        self._column = schema.categorical.index(schema.position) if schema.position else None
        hashes = category_hashes(schema, schema.position or "")
        self.hashes = np.array([hashes[slot] for slot in range(1, MOST_SLOTS + 1)], np.uint64)
        self._order = self.hashes.argsort()

    def of(self, rows: Rows) -> Array:
        """From 1. One that is missing or beyond the last counts as 1."""
        if self._column is None:
            return np.ones(len(rows), np.int64)
        given = rows.categories[:, self._column]
        slots = self._order[self.hashes.searchsorted(given, sorter=self._order) % MOST_SLOTS]
        return np.where(self.hashes[slots] == given, slots + 1, 1)

    def moved(self, rows: Rows, slots: Array) -> Rows:
        """`rows`, shown in `slots`."""
        arrays = {name: own.copy() for name, own in rows.state().items() if name in ("categories", "choices")}
        if self._column is not None:
            arrays["categories"][:, self._column] = self.hashes[np.minimum(slots, MOST_SLOTS).astype(int) - 1]
        if "choices" in arrays:
            arrays["choices"][:, POSITION] = slots
        return rows.replace(**arrays)
