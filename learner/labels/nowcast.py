"""What the events that still wait say about now, where only positives are reported.

The model learns an event once, when its wait ends, so it is a wait behind. Meanwhile a purchase is news when it comes,
and so is a silence as it lengthens. The nowcast keeps a sample of the waiting events: one in every `stride`, by a hash
of the id, so that an event's label is sampled with it. From time to time Kalman filters (`nowcast_filters.py`) run over
that sample, and give offsets to the model's present scores. Each run starts from nothing, so no label counts twice, and
a corrected or delayed label counts as it now is.

A margin is the model's log odds. There is an offset for the whole stream, and one for each value of each field, which
is a category or a number's bucket. The offsets are scaled by their trust: how well earlier ones have done.
"""

import math
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from ...model.arrays import Array, State, without
from ...model.axes import Axes, carry_array
from ...model.data.schema import Rows
from ...model.features import ENCODERS
from ...model.features.decoding import carried_arrays
from ...model.features.layout import Layout
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.offsets import ROWS, offset_rows
from .delays import DelayModel
from .nowcast_filters import filtered_offsets, trust_in_offsets
from .stamps import NO_ID, Stamps

_MOST_EVENTS = 16_384  # in the sample: more give surer offsets, and every run takes longer
_TOO_FEW_EVENTS = _MOST_EVENTS // 8  # below which the stride is halved; far from the most, so that it does not flap
_WIDEST_STRIDE = 2**20  # so that the doubling ends even if all events have one id
_FEWEST_BETWEEN_RUNS = 256  # sampled events and labels: fewer keep the offsets fresher, for more CPU
_RUNS_PER_SAMPLE = 32  # while as many events and labels come as the sample holds, which bounds the CPU for each
_RESCORED_EVENTS = 1024  # at each run, beside the new ones: more are more exact, and cost a prediction each
_HEAVIEST_WEIGHT = 4.0  # in usual weights, so that one event does not set an offset
_DROPPED = -1.0  # the label of an event that is to leave the sample


@dataclass(eq=False, kw_only=True)
class _Sample(Rows):
    """Waiting events, in the order in which they came. A label is NaN until it is reported."""

    ids: Array
    came: Array  # the record's time, in seconds
    margins: Array  # the model's score, as it was last asked. NaN if it has not been yet
    first_margins: Array  # when the event came
    proposals: Array  # [n, 1 + fields]: the filters' offsets then


@dataclass
class _Counts:
    """A version holds the fields as one array of floats, in this order."""

    stride: float = 1.0
    clock: float = -math.inf  # the time of the latest label
    since_run: float = 0.0  # sampled events and labels
    turn: float = 0.0  # which part of the sample was last scored again
    open_share: float = math.nan


class _Report(NamedTuple):
    ids: Array
    labels: Array


class Nowcast:
    def __init__(self, state: State) -> None:
        self._counts = _Counts(*state["counts"].tolist()) if "counts" in state else _Counts()
        self._offsets = state.get("offsets", np.zeros(ROWS, np.float32))  # the filters', before their trust
        saved_sample = without(state, "counts", "offsets")
        self._pieces = [_Sample(**saved_sample)] if saved_sample else []  # joined only when the sample is needed
        self._reports: list[_Report] = []  # labels that are not yet in the sample

    def state(self) -> State:
        sample = self._gathered()
        arrays = sample.state() if sample else {}
        return arrays | {"counts": np.array(astuple(self._counts), float), "offsets": self._offsets}

    @staticmethod
    def state_with_columns(state: State, old: Layout, new: Layout) -> State:
        """A saved state whose sample has the new columns, both in its features and in its offsets for each field."""
        if "proposals" not in state:
            return state
        features = carried_arrays(state, old.blueprint.schema, new.blueprint.schema)
        old_axes = Axes("events", ["level", *old.field_names])
        new_axes = Axes("events", ["level", *new.field_names])
        proposals = carry_array(state["proposals"], old_axes, new_axes)
        return without(state, *(encoder.array for encoder in ENCODERS)) | features | {"proposals": proposals}

    @property
    def open_share(self) -> float | None:
        """Of the positives among the waiting events, the share that is still to be reported. None before a run."""
        return None if math.isnan(self._counts.open_share) else self._counts.open_share

    @staticmethod
    def warm_up() -> None:
        """Compile the filters, on no events."""
        empty = np.zeros(0)
        filtered_offsets(np.zeros((0, 1), np.int64), empty, empty, empty, np.zeros(0, bool), empty)

    def _is_sampled(self, ids: Array) -> Array:
        """Whether each id is among the one in `stride` that are sampled. Doubling the stride keeps half of those."""
        hashes = (ids * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)
        return hashes % np.uint64(self._counts.stride) == 0

    def add_events(self, logged: LoggedPredictions, stamps: Stamps, model: Model) -> None:
        """Sample events that begin their wait, with the scores and offsets that they have now."""
        sampled = self._is_sampled(stamps.ids) & (stamps.ids != NO_ID)
        if not sampled.any():
            return
        events = _Sample(
            **model.layout.arrays(logged),
            weights=logged.weights,
            ids=stamps.ids,
            came=stamps.times,
            first_margins=model.base_margins(logged)[:, 0],
            proposals=self._offsets[offset_rows(model.filter_keys(logged))],
            labels=np.full(len(logged), np.nan),
            margins=np.full(len(logged), np.nan),
        )
        self._pieces.append(events[sampled])
        self._counts.since_run += int(sampled.sum())

    def add_labels(self, ids: Array, times: Array, labels: Array) -> None:
        """Note labels of waiting events. They alone move the clock, so a topic that has stopped is no silence."""
        self._counts.clock = max(self._counts.clock, float(times.max()))
        sampled = self._is_sampled(ids)
        if sampled.any():
            self._reports.append(_Report(ids[sampled], labels[sampled]))
            self._counts.since_run += int(sampled.sum())

    def drop(self, ids: Array) -> None:
        """Have these events leave the sample. They were never shown, so their silence says nothing."""
        sampled = self._is_sampled(ids)
        if sampled.any():
            self._reports.append(_Report(ids[sampled], np.full(sampled.sum(), _DROPPED)))

    def _gathered(self) -> _Sample | None:
        """The sample in one piece, with the labels that were reported and without the events that were dropped."""
        if not self._pieces:
            return None
        sample = _Sample.join(self._pieces)
        self._pieces = [sample]
        if self._reports:
            _write_labels(sample, self._reports)
            self._reports = []
            dropped = sample.labels == _DROPPED
            if dropped.any():
                sample = sample[~dropped]
                self._pieces = [sample] if len(sample) else []
        return sample

    def due(self) -> bool:
        """Whether enough events and labels have come for another run."""
        return self.records_until_due() <= 0

    def records_until_due(self) -> int:
        """How many more sampled events and labels must come before another run. A larger sample waits for more."""
        sample_size = len(self._pieces[0]) if self._pieces else 0
        between_runs = max(_FEWEST_BETWEEN_RUNS, sample_size // _RUNS_PER_SAMPLE)
        return between_runs - int(self._counts.since_run)

    def run(self, model: Model, delays: DelayModel, default: int, wait: float) -> Array | None:
        """Run the filters over the sample. Returns the table of offsets, or None while there is nothing to go by.

        `default` is the class of an event that gets no label within its `wait`, in seconds.
        """
        self._counts.since_run = 0
        reported_class = 1 - default
        sample = self._still_waiting(wait)
        if not sample or reported_class not in delays.known or not math.isfinite(self._counts.clock):
            return None
        self._rescore(model, sample)

        ages = np.minimum(self._counts.clock - sample.came, wait)
        by_now = delays.reported_by(reported_class, sample, ages)
        by_end_of_wait = delays.reported_by(reported_class, sample, np.full(len(sample), wait))
        reported_shares = by_now / np.maximum(by_end_of_wait, 1e-9)
        reported = sample.labels == reported_class

        sign = 1 if reported_class else -1  # turns the model's log odds into those of the reported class, and back
        margins = sign * sample.margins
        chances = 1 / (1 + np.exp(-margins))
        self._counts.open_share = float(1 - chances @ reported_shares / chances.sum())

        rows = offset_rows(model.filter_keys(sample))
        times = np.maximum.accumulate(sample.came - sample.came[0]) / wait
        weights = np.minimum(sample.weights / (model.task.usual_weight or 1.0), _HEAVIEST_WEIGHT)
        self._offsets = sign * filtered_offsets(rows, times, margins, reported_shares, reported, weights)
        trust = trust_in_offsets(sign * sample.first_margins, sign * sample.proposals, reported_shares, reported)
        trusted_offsets = np.zeros(ROWS, np.float32)
        trusted_offsets[rows] = self._offsets[rows] * trust
        return trusted_offsets

    def _still_waiting(self, wait: float) -> _Sample | None:
        """Cut the sample to the events that still wait, and adapt the stride so that their count stays in bounds."""
        sample = self._gathered()
        if not sample:
            return None
        counts = self._counts
        ended = np.maximum.accumulate(sample.came).searchsorted(sample.came[-1] - wait)
        sample = sample[ended:]
        if ended and len(sample) < _TOO_FEW_EVENTS:
            counts.stride = max(counts.stride // 2, 1)
        while len(sample) > _MOST_EVENTS and counts.stride < _WIDEST_STRIDE:
            counts.stride *= 2
            sample = sample[self._is_sampled(sample.ids)]
        sample = sample[-_MOST_EVENTS:]
        self._pieces = [sample]
        return sample

    def _rescore(self, model: Model, sample: _Sample) -> None:
        """Bring the sample's margins up to date with what the model has learned since.

        New events are scored, and a part of the others in turn. The rest move as that part did on average.
        """
        parts = math.ceil(len(sample) / _RESCORED_EVENTS)
        self._counts.turn = (self._counts.turn + 1) % parts
        is_new = np.isnan(sample.margins)
        has_turn = np.arange(len(sample)) % parts == int(self._counts.turn)
        asked = np.flatnonzero(is_new | has_turn)
        features = Rows(**model.layout.arrays(sample))[asked]
        margins = model.task.loss.margins(model.predictions(features))[:, 0]
        scored_before = ~is_new[asked]
        if scored_before.any():
            sample.margins += (margins - sample.margins[asked])[scored_before].mean()
        sample.margins[asked] = margins


def _write_labels(sample: _Sample, reports: list[_Report]) -> None:
    """Give each reported label to the latest event with its id, if the sample has one."""
    ids = np.concatenate([report.ids for report in reports])
    labels = np.concatenate([report.labels for report in reports])
    by_id = sample.ids.argsort(kind="stable")
    places = by_id[sample.ids[by_id].searchsorted(ids, "right") - 1]
    found = sample.ids[places] == ids
    sample.labels[places[found]] = labels[found]
