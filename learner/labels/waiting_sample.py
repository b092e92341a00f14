"""A bounded sample of the events that wait for their labels: one in every `stride`, by a hash of the id.

So an event's label is sampled with it, and doubling the stride keeps half of the sample. Times are in seconds.
"""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from ...model.arrays import ABSENT, Array, State, without
from ...model.bit_mixing import GOLDEN_RATIO
from ...model.data.schema import Rows
from ...model.features import ENCODERS
from ...model.features.decoding import carried_arrays
from ...model.features.layout import Layout
from .stamps import NO_ID

MOST_EVENTS = 16_384  # more say more about the open events, and every use of them takes longer
_TOO_FEW_EVENTS = MOST_EVENTS // 8  # below which the stride is halved; far from the most, so that it does not flap
_WIDEST_STRIDE = 2**20  # so that the doubling ends even if all events have one id
_MOST_PIECES = 1024  # that are kept apart, to save joining them at every call
_DROPPED = -math.inf  # the label of an event that is to leave the sample


@dataclass(eq=False, kw_only=True)
class WaitingEvents(Rows):
    """Events in the order in which they came. A label is NaN until it is reported."""

    ids: Array
    came: Array  # the record's time
    reported_at: Array  # the label's time, or NaN

    # For the nowcast.
    margins: Array = ABSENT  # the model's score, as it was last asked. NaN if it has not been yet
    first_margins: Array = ABSENT  # when the event came
    proposals: Array = ABSENT  # [n, 1 + fields]: the filters' offsets then

    # For a regression.
    forecasts: Array = ABSENT  # what the floor's predictors said when it came


@dataclass
class _Counts:
    """A version holds the fields as one array of floats, in this order."""

    stride: float = 1.0
    clock: float = -math.inf  # the time of the latest label
    added: float = 0.0  # events, since the sample was last thinned


class _Report(NamedTuple):
    ids: Array
    times: Array
    labels: Array


class WaitingSample:
    def __init__(self, state: State) -> None:
        self._counts = _Counts(*state["counts"].tolist()) if state else _Counts()
        saved_events = without(state, "counts")
        self._pieces = [WaitingEvents(**saved_events)] if saved_events else []  # joined only when they are needed
        self._reports: list[_Report] = []  # labels that are not yet in the sample

    def state(self) -> State:
        events = self.events()
        arrays = events.state() if events else {}
        return arrays | {"counts": np.array(astuple(self._counts), float)}

    @staticmethod
    def state_with_columns(state: State, old: Layout, new: Layout) -> State:
        """A saved state whose events have the new columns."""
        if "ids" not in state:
            return state
        features = carried_arrays(state, old.blueprint.schema, new.blueprint.schema)
        return without(state, *(encoder.array for encoder in ENCODERS)) | features

    @property
    def stride(self) -> float:
        """How many events each sampled one stands for."""
        return self._counts.stride

    @property
    def clock(self) -> float:
        """The time of the latest label. Labels alone move it, so a topic that has stopped is no silence."""
        return self._counts.clock

    def is_sampled(self, ids: Array) -> Array:
        """Whether each id is among the one in `stride` that are sampled."""
        hashes = (ids * GOLDEN_RATIO) >> np.uint64(40)
        return (hashes % np.uint64(self._counts.stride) == 0) & (ids != NO_ID)

    def add(self, events: WaitingEvents) -> None:
        """Add events that begin their wait, and whose ids are sampled."""
        self._pieces.append(events)
        self._counts.added += len(events)
        if self._counts.added > MOST_EVENTS:  # as while no label comes, and so nothing uses the sample
            self.thinned()
        elif len(self._pieces) > _MOST_PIECES:
            self.events()

    def add_labels(self, ids: Array, times: Array, labels: Array) -> int:
        """Note labels of waiting events, and return how many of them are sampled."""
        self._counts.clock = float(np.fmax.reduce(times, initial=self._counts.clock))
        sampled = self.is_sampled(ids)
        if sampled.any():
            self._reports.append(_Report(ids[sampled], times[sampled], labels[sampled]))
        return int(sampled.sum())

    def drop(self, ids: Array, times: Array) -> None:
        """Have these events leave the sample. `times` are those of their labels, or NaN."""
        self.add_labels(ids, times, np.full(len(ids), _DROPPED))

    def events(self) -> WaitingEvents | None:
        """The sample in one piece, with the labels that were reported and without the events that were dropped."""
        reports = self._reports
        self._reports = []
        if not self._pieces:
            return None
        events = WaitingEvents.join(self._pieces)
        if reports:
            _write_labels(events, reports)
            events = events[events.labels != _DROPPED]
        return self._keep(events)

    def thinned(self, wait: float = math.inf) -> WaitingEvents | None:
        """As `events`, less those whose `wait` has ended. The stride adapts, so that their count stays in bounds."""
        counts = self._counts
        counts.added = 0
        events = self.events()
        if not events:
            return None
        ended = np.maximum.accumulate(events.came).searchsorted(events.came[-1] - wait)
        events = events[ended:]
        if ended and len(events) < _TOO_FEW_EVENTS:
            counts.stride = max(counts.stride // 2, 1)
        while len(events) > MOST_EVENTS and counts.stride < _WIDEST_STRIDE:
            counts.stride *= 2
            events = events[self.is_sampled(events.ids)]
        return self._keep(events[-MOST_EVENTS:])

    def _keep(self, events: WaitingEvents) -> WaitingEvents | None:
        """Make `events` the whole sample. Returns them, or None if there are none."""
        self._pieces = [events] if len(events) else []
        return events or None


def _write_labels(events: WaitingEvents, reports: list[_Report]) -> None:
    """Give each reported label to the latest event with its id, if the sample has one."""
    ids, times, labels = map(np.concatenate, zip(*reports, strict=True))
    by_id = events.ids.argsort(kind="stable")
    places = by_id[events.ids[by_id].searchsorted(ids, "right") - 1]
    found = events.ids[places] == ids
    events.labels[places[found]] = labels[found]
    events.reported_at[places[found]] = times[found]
