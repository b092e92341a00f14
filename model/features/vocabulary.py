"""Gives every category a row number, in order of first sight."""

import numpy as np

from ..arrays import Array, with_room
from ..compiled import compiled

UNKNOWN = -1


class Vocabulary:
    """One vocabulary serves all columns, since a category's hash includes its column."""

    def __init__(self, keys: Array) -> None:
        self._keys = keys
        self.size = len(keys)
        self._rebuild_index(self.size)

    @property
    def keys(self) -> Array:
        return self._keys[: self.size]

    def find(self, keys: Array) -> Array:
        """The rows of `keys`, in their shape; UNKNOWN for those never added."""
        return _find(self._index, self._keys, keys.ravel()).reshape(keys.shape)

    def add(self, keys: Array) -> Array:
        """As `find`, after giving new keys the next rows."""
        most = self.size + keys.size
        self._keys = with_room(self._keys, most)
        if 2 * most > len(self._index):
            self._rebuild_index(most)
        rows, self.size = _add(self._index, self._keys, self.size, keys.ravel())
        return rows.reshape(keys.shape)

    def _rebuild_index(self, room: int) -> None:
        # Open addressing, at most half full. It follows from the keys, so a version does not hold it.
        self._index = np.full(1 << (2 * room).bit_length(), UNKNOWN, np.int32)
        _add(self._index, self._keys, 0, self._keys[: self.size])


@compiled(inline="always")
def _probe(index: Array, known: Array, key: np.uint64) -> int:
    mask = len(index) - 1
    place = int(np.int64(key & np.uint64(mask)))
    while index[place] != UNKNOWN and known[index[place]] != key:
        place = (place + 1) & mask
    return place


@compiled()
def _find(index: Array, known: Array, keys: Array) -> Array:
    rows = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        rows[i] = index[_probe(index, known, keys[i])]
    return rows


@compiled()
def _add(index: Array, known: Array, size: int, keys: Array) -> tuple[Array, int]:
    rows = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        place = _probe(index, known, keys[i])
        if index[place] == UNKNOWN:
            index[place], known[size] = size, keys[i]
            size += 1
        rows[i] = index[place]
    return rows, size
