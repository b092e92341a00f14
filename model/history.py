"""The events that a version keeps for refitting the teacher."""

import numpy as np

from .arrays import Array, State, nest, section
from .changes import Touched
from .parts.trees import Examples
from .ring import Ring

_SPARSEST = 16  # so that the sample, too, moves on
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no cycle in the stream


def draws(numbers: Array) -> Array:
    """A number from 0 to 1 for each event, by which it is sampled."""
    return (numbers * _GOLDEN) % 1


class History:
    """Half of the room holds the latest events, and half a sample of the ones before them."""

    _older_kind: type[Examples] = Examples

    def __init__(self, capacity: int, state: State | None = None) -> None:
        self._half = capacity // 2
        self.latest: Ring[Examples] = Ring(self._half)
        self._older: Ring[Examples] = Ring(self._half)
        self._rings = {"latest": self.latest, "older": self._older}
        self.latest.restore(Examples, section(state or {}, "latest"))
        self._older.restore(self._older_kind, section(state or {}, "older"))

    def __len__(self) -> int:
        return len(self.latest) + len(self._older)

    def state(self) -> State:
        """Views, valid until the next change."""
        return nest(**{name: ring.state() for name, ring in self._rings.items()})

    def touched(self) -> dict[str, Touched]:
        rings = self._rings.items()
        return {f"{name}.{array}": ring.touched for name, ring in rings for array in ring.state() if array != "cursor"}

    def add(self, examples: Examples, learned: int, predictions: Array | None = None) -> None:
        """`learned` counts the model's events up to the last of these, for which it made `predictions`."""
        if not self._half:
            return
        for start in range(0, len(examples), self._half):
            span = examples[start : start + self._half]
            first, leaving = (
                learned - len(examples) + start - len(self.latest),
                len(self.latest) + len(span) - self._half,
            )
            if leaving > 0 and (kept := self.latest.by_age(np.flatnonzero(self._sampled(first, first + leaving)))):
                self._older.add(kept)
            self.latest.add(span)

    def forget(self, count: int, learned: int) -> None:
        """Take back the latest `count` of the model's `learned` events."""
        if self._half:
            self._older.drop_latest(int(self._sampled(learned - count, learned - len(self.latest)).sum()))
            self.latest.drop_latest(count)

    def _sampled(self, start: int, stop: int) -> Array:
        """Which of the events with these numbers go into the sample."""
        numbers = np.arange(start, stop)
        shares = 1 / np.clip(numbers / self._half, 1, _SPARSEST)  # a young model keeps all that fits
        return draws(numbers) < shares

    def teaches_long_run(self, recent: Array) -> bool:
        return len(self._older) == self._half and bool(recent.any())

    def for_refit(self, recent: Array) -> tuple[Examples, bool] | None:
        """Once the sample is whole, its `recent` features are hidden, and the second value says so.

        The trees then also learn what to say when nothing recent is known, which is a scorer's lot.
        """
        older, latest = self._older.latest(), self.latest.latest()
        hidden = self.teaches_long_run(recent)
        if older and hidden:
            older.dense[:, recent] = np.nan
        halves = [half for half in (older, latest) if half]
        return (Examples.join(halves), hidden) if halves else None
