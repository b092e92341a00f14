"""The events that a version keeps for refitting the teacher."""

import numpy as np

from .arrays import Array, Ring, State, nest, section
from .parts.trees import Examples

_SPARSEST = 16  # so that the sample, too, moves on
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no cycle in the stream


class History:
    """Half of the room holds the latest events, and half a sample of the ones before them."""

    def __init__(self, capacity: int, state: State | None = None) -> None:
        self._half = capacity // 2
        self.latest: Ring[Examples] = Ring(self._half)
        self._older: Ring[Examples] = Ring(self._half)
        for name, ring in (("latest", self.latest), ("older", self._older)):
            if saved := section(state or {}, name):
                ring.add(Examples(**saved))

    def __len__(self) -> int:
        return len(self.latest) + len(self._older)

    def state(self) -> State:
        return nest(latest=self.latest.state(), older=self._older.state())

    def add(self, examples: Examples, learned: int) -> None:
        """`learned` counts the model's events up to the last of these."""
        if not self._half:
            return
        for start in range(0, len(examples), self._half):
            span = examples[start : start + self._half]
            if leaving := self.latest.oldest(len(self.latest) + len(span) - self._half):
                numbers = learned - len(examples) + start - len(self.latest) + np.arange(len(leaving))
                shares = 1 / np.clip(numbers / self._half, 1, _SPARSEST)  # a young model keeps all that fits
                self._older.add(leaving[(numbers * _GOLDEN) % 1 < shares])
            self.latest.add(span)

    def forget(self, count: int) -> None:
        """Take back the latest `count` events."""
        self._older.drop_latest(max(0, count - len(self.latest)))
        self.latest.drop_latest(count)

    def for_refit(self, recent: Array) -> tuple[Examples, bool] | None:
        """Once the sample is whole, its `recent` features are hidden, and the second value says so.

        The trees then also learn what to say when nothing recent is known, which is a scorer's lot.
        """
        older, latest = self._older.latest(), self.latest.latest()
        hidden = len(self._older) == self._half and bool(recent.any())
        if older and hidden:
            older.dense[:, recent] = np.nan
        halves = [half for half in (older, latest) if half]
        return (Examples.join(halves), hidden) if halves else None
