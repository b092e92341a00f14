"""Counts over the latest events, which a corrected label can still change.

An event's weight falls by a factor of e with every `span` later events. The keys of the latest events are kept, so that
a change finds the weight that its event has left. A change may also come before its event, and then waits for it.
"""

from collections import OrderedDict

import numpy as np

from ...model.arrays import Array

_SPANS_REMEMBERED = 4  # an older event has under 2% of its weight left
_MOST_WAITING = 16_384  # changes, at about 200 bytes each


class FadingCounts:
    """Its arrays are replaced and never changed, so another thread may read them."""

    def __init__(self, span: int, sums: Array, keys: Array | None = None) -> None:
        self._span = span
        self.sums = sums
        self.keys = np.zeros(0) if keys is None else keys  # of the latest events, oldest first
        self._waiting = OrderedDict[float, Array]()  # changes, by the key of an event that is not among those

    def add(self, values: Array, keys: Array | None = None) -> None:
        """Count further events, whose `values` are [events, sums]. Only those with `keys` can be changed later."""
        count = len(values)
        ages = np.arange(count)[::-1]
        self.sums = self.sums * self._weights(count) + self._weights(ages) @ values
        if keys is None:
            return
        self.keys = np.concatenate([self.keys, keys])[-_SPANS_REMEMBERED * self._span :]
        if self._waiting:
            arrived = [key for key in keys.tolist() if key in self._waiting]
            for key in dict.fromkeys(arrived):
                self.change(self._waiting.pop(key)[None], np.array([key]))

    def change(self, differences: Array, keys: Array) -> None:
        """Add `differences` [events, sums] to the values of earlier events, at the weight that each has left."""
        for key, difference in zip(keys.tolist(), differences, strict=True):
            places = np.flatnonzero(self.keys == key)
            if len(places):
                age = len(self.keys) - 1 - places[-1]
                self.sums = self.sums + self._weights(age) * difference
            else:  # it has faded, or its first label is still held back
                self._waiting[key] = self._waiting.get(key, 0) + difference
        while len(self._waiting) > _MOST_WAITING:
            self._waiting.popitem(last=False)

    def _weights(self, ages: Array | int) -> Array:
        """What is left of an event's weight after this many later ones."""
        return np.exp(-ages / self._span)
