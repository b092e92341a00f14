"""A sample of settled events with what was predicted for them, by which two learners on one topic are compared.

An event is known by its place in the topic, and a hash of that decides how long it stays. So two learners keep mostly
the same events, whenever each has started or last saved. An event's chance of staying falls with its age, so the sample
is whole for the latest events and thin for old ones.
"""

from dataclasses import dataclass

import numpy as np

from ...model.arrays import Aligned, Array, State
from ...model.bit_mixing import GOLDEN_RATIO
from ...model.logged import LoggedPredictions
from ..sources import Sources
from ..stage import Context, Stage

_SAMPLED_EVENTS = 8192  # more find a smaller difference, and make each version larger


@dataclass(frozen=True, eq=False)
class SettledEvents(Aligned):
    """In the order in which they were settled."""

    keys: Array  # their places in the topic, as `Sources.event_keys`
    numbers: Array  # how many were settled before each
    predictions: Array  # [n, outputs]: from before its label
    labels: Array
    weights: Array


class ShadowSample(Stage):
    name = "shadow_sample"
    immutable_state = True

    def __init__(self, context: Context, state: State) -> None:
        self._sample = SettledEvents(**state) if state else None
        self._new: list[tuple[Sources, Array, Array, Array]] = []  # they are sampled in bulk, which costs far less
        self._new_events = 0

    def note_batch(self, batch: LoggedPredictions, sources: Sources) -> None:
        if sources.partitions[-1] < 0:  # rows of a table
            return
        predictions = batch.predictions
        if batch.corrected is not None:
            predictions = np.where(np.isnan(batch.corrected), predictions, batch.corrected)
        self._new.append((sources, predictions, batch.labels, batch.weights))
        self._new_events += len(sources)
        if self._new_events >= _SAMPLED_EVENTS:
            self._take_new_events()

    def _take_new_events(self) -> None:
        sources, *columns = zip(*self._new, strict=True)
        predictions, labels, weights = (np.concatenate(pieces, dtype=np.float32) for pieces in columns)
        first_number = self._sample.numbers[-1] + 1 if self._sample else 0
        numbers = first_number + np.arange(len(labels))
        new = SettledEvents(Sources.join(sources).event_keys, numbers, predictions, labels, weights)
        new = new[new.keys >= 0]
        self._sample = _thinned(SettledEvents.join([self._sample, new]) if self._sample else new)
        self._new = []
        self._new_events = 0

    def state(self) -> State:
        if self._new:
            self._take_new_events()
        return self._sample.state() if self._sample else {}


def _thinned(events: SettledEvents) -> SettledEvents:
    """Those of `events` whose age times their hash is least."""
    if len(events) <= _SAMPLED_EVENTS:
        return events
    ages = events.numbers[-1] - events.numbers
    hashes = (events.keys.astype(np.uint64) * GOLDEN_RATIO).astype(float)
    priorities = ages * hashes
    return events[priorities <= np.partition(priorities, _SAMPLED_EVENTS - 1)[_SAMPLED_EVENTS - 1]]
