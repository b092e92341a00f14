"""The position that a candidate is shown in, counted from 1.

To the model it is a category, so each position has an effect of its own, and a row holds only its hash.
"""

import numpy as np

from ..arrays import Array
from ..data.choices import MOST_SLOTS, POSITION
from ..data.reading import category_hashes
from ..data.schema import Rows, Schema


class Positions:
    def __init__(self, schema: Schema) -> None:
        self._column = schema.categorical.index(schema.position) if schema.position else None
        hashes = category_hashes(schema, schema.position or "")
        self.hashes = np.array([hashes[position] for position in range(1, MOST_SLOTS + 1)], np.uint64)
        self._hash_order = self.hashes.argsort()

    def of(self, rows: Rows) -> Array:
        """Each row's position [n], found from its hash. One that is missing or beyond the last counts as 1."""
        if self._column is None:
            return np.ones(len(rows), np.int64)
        given = rows.categories[:, self._column]
        ranks = self.hashes.searchsorted(given, sorter=self._hash_order) % MOST_SLOTS
        nearest = self._hash_order[ranks]
        return np.where(self.hashes[nearest] == given, nearest + 1, 1)

    def moved(self, rows: Rows, positions: Array) -> Rows:
        """`rows` as if they were shown in `positions` [n]. The given rows stay as they are."""
        arrays = {name: array.copy() for name, array in rows.state().items() if name in ("categories", "choices")}
        if self._column is not None:
            places = np.minimum(positions, MOST_SLOTS).astype(int) - 1
            arrays["categories"][:, self._column] = self.hashes[places]
        if "choices" in arrays:
            arrays["choices"][:, POSITION] = positions
        return rows.replace(**arrays)
