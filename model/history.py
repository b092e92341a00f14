"""The events that a version keeps for refitting the teacher."""

import numpy as np

from .arrays import Array, State, nest, section
from .changes import Touched
from .parts.trees import KeptExamples
from .ring import Ring

_SPARSEST = 16  # so that the sample, too, moves on
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly, and follow no cycle in the stream


def draws(numbers: Array) -> Array:
    """A number from 0 to 1 for each event, by which it is sampled."""
    return (numbers * _GOLDEN) % 1


class History:
    """Half of the room holds the latest events, and half a sample of the ones before them."""

    _older_kind: type[KeptExamples] = KeptExamples

    def __init__(self, capacity: int, state: State | None = None) -> None:
        self._half = capacity // 2
        self._restore(state or {}, 0)

    def _restore(self, state: State, columns: int) -> None:
        """An older version kept no categories. They are then 0, in as many `columns`."""
        self.latest: Ring[KeptExamples] = Ring(self._half)
        self._older: Ring[KeptExamples] = Ring(self._half)
        self._rings = {"latest": self.latest, "older": self._older}
        for (name, ring), kind in zip(self._rings.items(), (KeptExamples, self._older_kind), strict=True):
            if (own := section(state, name)) and not own.get("categories", np.zeros(0)).size:
                own["categories"] = np.zeros((len(own["weights"]), columns), np.uint32)
            ring.restore(kind, own)
        self._columns = columns

    def __len__(self) -> int:
        return len(self.latest) + len(self._older)

    def state(self) -> State:
        """Views, valid until the next change."""
        return nest(**{name: ring.state() for name, ring in self._rings.items()})

    def touched(self) -> dict[str, Touched]:
        rings = self._rings.items()
        return {f"{name}.{array}": ring.touched for name, ring in rings for array in ring.state() if array != "cursor"}

    def add(self, examples: KeptExamples, learned: int, predictions: Array | None = None) -> None:
        """`learned` counts the model's events up to the last of these, for which it made `predictions`."""
        if (columns := examples.categories.shape[1]) != self._columns:
            self._restore(self.state(), columns)  # once
        if self._half:
            self._add(examples, learned, predictions)

    def _add(self, examples: KeptExamples, learned: int, predictions: Array | None) -> None:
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

    def for_refit(self) -> KeptExamples | None:
        """A copy, oldest first."""
        halves = [half for half in (self._older.latest(), self.latest.latest()) if half]
        return KeptExamples.join(halves) if halves else None
