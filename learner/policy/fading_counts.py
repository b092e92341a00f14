"""Counts over the latest events, which a corrected label can still change."""

from collections import OrderedDict

import numpy as np

from ...model.arrays import Array

_SPANS_REMEMBERED = 4  # an older event has under 2% of its weight left
_MOST_UNPLACED = 16_384  # changes, at about 200 bytes each


class FadingCounts:
    """Sums in which an event's weight falls by a factor of e with every `span` later events.

    Its arrays are replaced and never changed, so another thread may read them.
    """

    def __init__(self, span: int, sums: Array, keys: Array | None = None) -> None:
        self._span = span
        self.sums = sums
        self.keys = np.zeros(0) if keys is None else keys  # of the latest events, oldest first
        self._unplaced = OrderedDict[float, Array]()

    def add(self, values: Array, keys: Array | None = None) -> None:
        """`values` is [events, sums]. Only events that have `keys` can be changed later."""
        count = len(values)
        self.sums = self.sums * np.exp(-count / self._span) + self._weights(np.arange(count)[::-1]) @ values
        if keys is None:
            return
        self.keys = np.concatenate([self.keys, keys])[-_SPANS_REMEMBERED * self._span :]
        if self._unplaced:
            overtaken = [key for key in keys.tolist() if key in self._unplaced]
            for key in dict.fromkeys(overtaken):
                self.change(self._unplaced.pop(key)[None], np.array([key]))

    def change(self, differences: Array, keys: Array) -> None:
        """Add `differences` to the values of earlier events, at the weight that each has left."""
        for key, difference in zip(keys.tolist(), differences, strict=True):
            places = np.flatnonzero(self.keys == key)
            if len(places):
                self.sums = self.sums + self._weights(len(self.keys) - 1 - places[-1]) * difference
            else:  # it has faded, or its first label is still held back
                self._unplaced[key] = self._unplaced.get(key, 0) + difference
        while len(self._unplaced) > _MOST_UNPLACED:
            self._unplaced.popitem(last=False)

    def _weights(self, ages: Array) -> Array:
        return np.exp(-ages / self._span)
