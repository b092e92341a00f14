"""The events that a version keeps for refitting the trees, and for the network to replay.

Half of the room holds the latest events. As those leave it, a sample of them goes into the other half, so that a
passing regime does not replace all that was known. An event's number is the count of events that the model had learned
before it. The sampling goes by that number alone, so a rollback can tell which events it took.

A version is a saved state of the learner.
"""

import numpy as np

from ...model.arrays import Array, State, nest, section
from ...model.changes import Touched
from ...model.data.sampling import draws
from ...model.examples import ReplayExamples
from ...model.ring import Ring

_LEAST_CHANCE = 1 / 16  # of an event to be sampled, so that the sample, too, moves on


class ReplayBuffer:
    _older_kind: type[ReplayExamples] = ReplayExamples
    sample_share = 1.0  # with several learners: of the ordinary events, that it gets

    def __init__(self, capacity: int, state: State | None = None) -> None:
        self._ring_size = capacity // 2
        self.latest: Ring[ReplayExamples] = Ring(self._ring_size)
        self._older: Ring[ReplayExamples] = Ring(self._ring_size)
        if state and self._ring_size:
            self.latest.restore(ReplayExamples, section(state, "latest"))
            self._older.restore(self._older_kind, section(state, "older"))

    def __len__(self) -> int:
        return len(self.latest) + len(self._older)

    def state(self) -> State:
        """Views of both rings, valid until the next change."""
        return nest(latest=self.latest.state(), older=self._older.state())

    def touched(self) -> dict[str, Touched]:
        """For each large array of `state`, the record of its changed rows."""
        return nest(latest=_touched(self.latest), older=_touched(self._older))

    def add(self, examples: ReplayExamples, learned: int, predictions: Array | None = None) -> None:
        """Keep events that were just learned, with these `predictions`. `learned` is the model's count with them."""
        if self._ring_size:
            self._add(examples, learned, predictions)

    def _add(self, examples: ReplayExamples, learned: int, predictions: Array | None) -> None:
        """Put the events among the latest, and sample those that they push out."""
        first_number = learned - len(examples)
        for start in range(0, len(examples), self._ring_size):
            piece = examples[start : start + self._ring_size]
            leaving = len(self.latest) + len(piece) - self._ring_size
            if leaving > 0:
                oldest_number = first_number + start - len(self.latest)
                sampled = self._is_sampled(oldest_number, oldest_number + leaving)
                if kept := self.latest.by_age(np.flatnonzero(sampled)):
                    self._older.add(kept)
            self.latest.add(piece)

    def forget(self, count: int, learned: int) -> None:
        """Take back the latest `count` of the model's `learned` events, from both rings."""
        if self._ring_size:
            sampled = self._is_sampled(learned - count, learned - len(self.latest))
            self._older.drop_latest(int(sampled.sum()))
            self.latest.drop_latest(count)

    def _is_sampled(self, start: int, stop: int) -> Array:
        """For the events numbered from `start` to `stop`, whether each goes into the sample of older ones."""
        numbers = np.arange(start, stop)
        reservoir_chances = self._ring_size / np.maximum(numbers, 1)  # at first, all that fit
        return draws(numbers) < np.maximum(reservoir_chances, _LEAST_CHANCE)

    def for_refit(self) -> ReplayExamples | None:
        """A copy of the events to fit trees on, oldest first."""
        pieces = self._older.views() + self.latest.views()
        return ReplayExamples.join(pieces) if pieces else None

    def sample(self, count: int, random: np.random.Generator) -> ReplayExamples | None:
        """So many events to replay, drawn evenly from both rings. None if there are none."""
        if not len(self):
            return None
        places = random.integers(len(self), size=count)
        is_older = places < len(self._older)
        older = self._older.by_age(places[is_older])
        latest = self.latest.by_age(places[~is_older] - len(self._older))
        return ReplayExamples.join([piece for piece in (older, latest) if piece])


def _touched(ring: Ring[ReplayExamples]) -> dict[str, Touched]:
    """A ring's record of its changed rows, under the name of each of its arrays that has rows."""
    return {name: ring.touched for name in ring.state() if name != "cursor"}
