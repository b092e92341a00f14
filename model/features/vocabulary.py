"""Gives every category a row number, in order of first sight. A category's key is the 64-bit hash of its value."""

import numpy as np

from ..arrays import Array, with_room
from ..key_index import ABSENT, build_index, find_all, find_or_add_all

UNKNOWN = ABSENT
_MIN_BUCKETS_PER_KEY = 2  # more would shorten the chains, at 4 bytes for each bucket


class Vocabulary:
    """One vocabulary serves all columns, since a category's hash includes its column."""

    def __init__(self, keys: Array) -> None:
        self._keys = keys  # it grows spare rows
        self.size = len(keys)
        self._heads, self._links = build_index(keys, self.size, _MIN_BUCKETS_PER_KEY * self.size)

    @property
    def keys(self) -> Array:
        """uint64 [size]: the key of each row."""
        return self._keys[: self.size]

    def find(self, keys: Array) -> Array:
        """The rows of `keys`, in their shape; UNKNOWN for those never added."""
        return find_all(self._keys, self._heads, self._links, keys.ravel()).reshape(keys.shape)

    def add(self, keys: Array) -> Array:
        """Give each new key the next row, and return the rows of all `keys`, in their shape."""
        self._make_room(self.size + keys.size)
        rows = np.empty(keys.size, np.int64)
        self.size = find_or_add_all(self._keys, self._heads, self._links, self.size, keys.ravel(), rows)
        return rows.reshape(keys.shape)

    def _make_room(self, size: int) -> None:
        """Grow the keys and their index, so that they can hold `size` keys."""
        if size > len(self._keys):
            self._keys = with_room(self._keys, size)
            self._links = with_room(self._links, len(self._keys))
        if _MIN_BUCKETS_PER_KEY * size > len(self._heads):
            self._heads, self._links = build_index(self._keys, self.size, _MIN_BUCKETS_PER_KEY * size)
