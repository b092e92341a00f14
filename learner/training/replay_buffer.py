"""The events that a version keeps for refitting the teacher."""

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.changes import Touched
from ...model.data.sampling import draws
from ...model.parts.trees import ReplayExamples
from ...model.ring import Ring

_SPARSEST = 16  # so that the sample, too, moves on


class ReplayBuffer:
    """Half of the room holds the latest events, and half a sample of the ones before them."""

    _older_kind: type[ReplayExamples] = ReplayExamples

    def __init__(self, capacity: int, state: State | None = None) -> None:
        self._half = capacity // 2
        self.latest: Ring[ReplayExamples] = Ring(self._half)
        self._older: Ring[ReplayExamples] = Ring(self._half)
        self._rings = {"latest": self.latest, "older": self._older}
        for (name, ring), kind in zip(self._rings.items(), (ReplayExamples, self._older_kind), strict=True):
            ring.restore(kind, section(state or {}, name))

    def __len__(self) -> int:
        return len(self.latest) + len(self._older)

    def state(self) -> State:
        """Views, valid until the next change."""
        return nest(**{name: ring.state() for name, ring in self._rings.items()})

    def touched(self) -> dict[str, Touched]:
        rings = self._rings.items()
        return {f"{name}.{array}": ring.touched for name, ring in rings for array in ring.state() if array != "cursor"}

    def add(self, examples: ReplayExamples, learned: int, predictions: Array | None = None) -> None:
        """`learned` counts the model's events up to the last of these, for which it made `predictions`."""
        if self._half:
            self._add(examples, learned, predictions)

    def _add(self, examples: ReplayExamples, learned: int, predictions: Array | None) -> None:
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
        return draws(numbers) < np.maximum(self._half / np.maximum(numbers, 1), 1 / _SPARSEST)  # at first, all that fit

    def for_refit(self) -> ReplayExamples | None:
        """A copy, oldest first."""
        return ReplayExamples.join(pieces) if (pieces := self._older.views() + self.latest.views()) else None
