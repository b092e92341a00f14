"""What the events that still wait say about now, where only positives are reported.

The model learns an event once, when its wait ends, so it is a wait behind. Meanwhile a purchase is news when it comes,
and so is a silence as it lengthens. From time to time Kalman filters (`nowcast_filters.py`) run over a sample of the
waiting events, and give offsets to the model's present scores. Each run starts from nothing, so no label counts twice,
and a corrected or delayed label counts as it now is.

A margin is the model's log odds. There is an offset for the whole stream, and one for each value of each field, which
is a category or a number's bucket. The offsets are scaled by their trust: how well earlier ones have done, and whether
the labels still come as late as they used to.
"""

import math
from dataclasses import astuple, dataclass

import numpy as np

from ...model.arrays import Array, State, nest, section, without
from ...model.axes import Axes, carry_array
from ...model.data.schema import Rows
from ...model.features.layout import Layout
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...model.offsets import ROWS, offset_rows
from .delays import DelayModel
from .nowcast_filters import filtered_offsets, trust_in_delays, trust_in_offsets
from .stamps import Stamps
from .waiting_sample import WaitingEvents, WaitingSample

_FEWEST_BETWEEN_RUNS = 256  # sampled events and labels: fewer keep the offsets fresher, for more CPU
_RUNS_PER_SAMPLE = 32  # while as many events and labels come as the sample holds, which bounds the CPU for each
_RESCORED_EVENTS = 1024  # at each run, beside the new ones: more are more exact, and cost a prediction each
_HEAVIEST_WEIGHT = 4.0  # in usual weights, so that one event does not set an offset
_WITNESS_LABELS = 4  # that must follow a silence before it counts, since their delays may show that it was none


@dataclass
class _Counts:
    """A version holds the fields as one array of floats, in this order."""

    since_run: float = 0.0  # sampled events and labels
    turn: float = 0.0  # which part of the sample was last scored again
    open_share: float = math.nan
    events: float = 0.0  # in the sample, at the latest run


class Nowcast:
    def __init__(self, state: State) -> None:
        self._counts = _Counts(*state["counts"].tolist()) if state else _Counts()
        self._offsets = state.get("offsets", np.zeros(ROWS, np.float32))  # the filters', before their trust
        self._sample = WaitingSample(section(state, "sample"))

    def state(self) -> State:
        counts = np.array(astuple(self._counts), float)
        return nest(sample=self._sample.state()) | {"counts": counts, "offsets": self._offsets}

    @staticmethod
    def state_with_columns(state: State, old: Layout, new: Layout) -> State:
        """A saved state whose sample has the new columns, both in its features and in its offsets for each field."""
        if "sample.proposals" not in state:
            return state
        sample = WaitingSample.state_with_columns(section(state, "sample"), old, new)
        old_axes = Axes("events", ["level", *old.field_names])
        new_axes = Axes("events", ["level", *new.field_names])
        sample["proposals"] = carry_array(sample["proposals"], old_axes, new_axes)
        return without(state, "sample") | nest(sample=sample)

    @property
    def open_share(self) -> float | None:
        """Of the positives among the waiting events, the share that is still to be reported. None before a run."""
        return None if math.isnan(self._counts.open_share) else self._counts.open_share

    @staticmethod
    def warm_up() -> None:
        """Compile the filters, on no events."""
        empty = np.zeros(0)
        filtered_offsets(np.zeros((0, 1), np.int64), empty, empty, empty, np.zeros(0, bool), empty)

    def add_events(self, logged: LoggedPredictions, stamps: Stamps, model: Model) -> None:
        """Sample events that begin their wait, with the scores and offsets that they have now."""
        sampled = self._sample.is_sampled(stamps.ids)
        if not sampled.any():
            return
        unknown = np.full(len(logged), np.nan)
        events = WaitingEvents(
            **model.layout.arrays(logged),
            weights=logged.weights,
            ids=stamps.ids,
            came=stamps.times,
            first_margins=_margins_without_offsets(model, logged),
            proposals=self._offsets[offset_rows(model.filter_keys(logged))],
            labels=unknown,
            reported_at=unknown,
            margins=unknown,
        )
        self._sample.add(events[sampled])
        self._counts.since_run += int(sampled.sum())

    def add_labels(self, ids: Array, times: Array, labels: Array) -> None:
        """Note labels of waiting events."""
        self._counts.since_run += self._sample.add_labels(ids, times, labels)

    def drop(self, ids: Array) -> None:
        """Have these events leave the sample. They were never shown, so their silence says nothing."""
        self._sample.drop(ids, np.full(len(ids), np.nan))

    def due(self) -> bool:
        """Whether enough events and labels have come for another run."""
        return self.records_until_due() <= 0

    def records_until_due(self) -> int:
        """How many more sampled events and labels must come before another run. A larger sample waits for more."""
        between_runs = max(_FEWEST_BETWEEN_RUNS, int(self._counts.events) // _RUNS_PER_SAMPLE)
        return between_runs - int(self._counts.since_run)

    def run(self, model: Model, delays: DelayModel, default: int, wait: float) -> Array | None:
        """Run the filters over the sample. Returns the table of offsets, or None while there is nothing to go by.

        `default` is the class of an event that gets no label within its `wait`, in seconds.
        """
        reported_class = 1 - default
        sample = self._sample.thinned(wait)
        self._counts.since_run = 0
        self._counts.events = len(sample) if sample else 0
        if not sample or reported_class not in delays.known or not math.isfinite(self._sample.clock):
            return None
        margins = self._rescored(model, sample)

        has_label = sample.labels == reported_class
        labelled = sample[has_label]
        ages = np.minimum(self._sample.clock - labelled.came, wait)
        ranks = delays.ranks_by(reported_class, labelled, labelled.reported_at - labelled.came, ages, labelled.ids)
        witnesses = np.sort(labelled.reported_at)[-_WITNESS_LABELS:]
        clock = np.fmin.reduce(witnesses, initial=self._sample.clock)

        by_now = delays.reported_by(reported_class, sample, np.minimum(clock - sample.came, wait))
        by_end_of_wait = delays.reported_by(reported_class, sample, np.full(len(sample), wait))
        reported_shares = by_now / np.maximum(by_end_of_wait, 1e-9)
        reported = has_label & ~(sample.reported_at > clock)

        sign = 1 if reported_class else -1  # turns the model's log odds into those of the reported class, and back
        chances = 1 / (1 + np.exp(-sign * margins))
        self._counts.open_share = float(1 - chances @ reported_shares / chances.sum())

        rows = offset_rows(model.filter_keys(sample))
        times = np.maximum.accumulate(sample.came - sample.came[0]) / wait
        weights = np.minimum(sample.weights / (model.task.usual_weight or 1.0), _HEAVIEST_WEIGHT)
        self._offsets = sign * filtered_offsets(rows, times, sign * margins, reported_shares, reported, weights)
        trust = trust_in_offsets(sign * sample.first_margins, sign * sample.proposals, reported_shares, reported)
        trusted_offsets = np.zeros(ROWS, np.float32)
        trusted_offsets[rows] = self._offsets[rows] * trust * trust_in_delays(ranks[~np.isnan(ranks)])
        return trusted_offsets

    def _rescored(self, model: Model, sample: WaitingEvents) -> Array:
        """Bring the sample's margins up to date with what the model has learned since, and return them.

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
        return sample.margins


def _margins_without_offsets(model: Model, logged: LoggedPredictions) -> Array:
    """[n]: the log odds that events which were just predicted would have had without a nowcast."""
    base_margins = model.base_margins(logged)[:, 0]
    if logged.forecasts is None:
        return base_margins
    mixed = model.task.loss.margins(model.floor.mixture(logged.forecasts))[:, 0]
    return np.where(np.isnan(mixed), base_margins, mixed)  # another learner may not have asked the trees
