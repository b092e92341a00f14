"""When a table's rows happened, and when their labels may be learned. `replay` puts the two in order.

A default label is the outcome that nobody reports, such as "no chargeback". It is known only when a wait has passed.

In an `Arrivals`, both `events` and `labels` hold times, and a label's time of infinity means never. An argument named
`labels` holds the labels' values, with NaN for none. An id is a hash, and 0 for none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..learner.labels.delays import DelayModel
from ..model.arrays import Aligned, Array
from ..model.data.schema import Rows, Schema
from ..model.errors import DeepGBMError


@dataclass(frozen=True, eq=False)
class Reports(Aligned):
    """Each row's label and its time as the table has them, also where the label may not be learned yet."""

    labels: Array  # NaN for none
    times: Array  # in seconds; NaN for none


@dataclass(frozen=True)
class Arrivals:
    """The times of rows that are in time order. They are in seconds, or in rows if they are not `timed`."""

    events: Array  # [n]: when each row happened
    labels: Array  # [n]: when its label may be learned, or infinity for never. An empty label may be yet to come
    ids: Array | None = None  # [n]: hashes, by which a row can be joined with a label that comes after the table
    timed: bool = True  # False if the table has no times for its labels
    reports: Reports | None = None

    @classmethod
    def prompt(cls, labels: Array, first: int = 0) -> "Arrivals":
        """For rows without times, numbered from `first`: each label is taken to be known before the next row."""
        numbers = np.arange(first, first + len(labels), dtype=np.float64)
        return cls(numbers, np.where(np.isnan(labels), np.inf, numbers + 0.5), timed=False)

    @classmethod
    def join(cls, pieces: Sequence["Arrivals"]) -> "Arrivals":
        """The rows of all `pieces`, which have the same optional fields."""
        ids = [piece.ids for piece in pieces if piece.ids is not None]
        reports = [piece.reports for piece in pieces if piece.reports is not None]
        return cls(
            events=np.concatenate([piece.events for piece in pieces]),
            labels=np.concatenate([piece.labels for piece in pieces]),
            ids=np.concatenate(ids) if ids else None,
            timed=pieces[0].timed,
            reports=Reports.join(reports) if reports else None,
        )

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, rows: Array | slice) -> "Arrivals":
        return Arrivals(
            events=self.events[rows],
            labels=self.labels[rows],
            ids=None if self.ids is None else self.ids[rows],
            timed=self.timed,
            reports=None if self.reports is None else self.reports[rows],
        )

    def with_labels_only_for(self, marked: Array) -> "Arrivals":
        """The same events, where the labels of the rows that are not `marked` never come."""
        return replace(self, labels=np.where(marked, self.labels, np.inf))

    @cached_property
    def label_order(self) -> Array:
        """The rows' numbers, in the order in which their labels come."""
        return np.argsort(self.labels, kind="stable")

    def count_known_before(self, times: Array) -> Array:
        """For each of `times`, how many labels have come strictly before it."""
        return self.labels[self.label_order].searchsorted(times)

    def known_before(self, row: int) -> Array:
        """The rows whose labels are known when `row` arrives, in the order in which they came."""
        return self.label_order[: self.count_known_before(self.events[row])]


@dataclass(frozen=True)
class Delays:
    """How late a table's labels are, by which each stretch of its rows gets its `Arrivals`. All is in seconds."""

    longest: float  # of the delays. A label without a time is taken to be as late
    wait: float  # for how long a row without a label may still get one
    default_wait: float | None  # if only one class has times, the other is a default label, known after this wait
    last_event: float  # the time of the last row
    end: float  # the table's latest time, of an event or of a label

    @classmethod
    def of(cls, labels: Array, event_times: Array, label_times: Array, wait: float = 0) -> "Delays":
        """Measure them on the rows of a table or of a sample, in time order. `wait` is the least that rows wait."""
        events = np.fmax.accumulate(event_times)
        delays = np.maximum(label_times - events, 0)
        timed = ~np.isnan(labels) & ~np.isnan(delays)
        if not timed.any():
            raise DeepGBMError("no labelled row has both a time in --time and one in --label-time")
        longest = delays[timed].max()
        end = max(events[-1], label_times[timed].max())
        default_wait = None
        if len(np.unique(labels[timed])) == 1:
            default_wait = _default_wait(np.where(timed, delays, np.nan), ages=end - events)
        return cls(longest, max(wait, longest), default_wait, last_event=events[-1], end=end)

    def arrivals(
        self, labels: Array, event_times: Array, label_times: Array, ids: Array | None
    ) -> tuple[Arrivals, Array]:
        """The `Arrivals` of these rows, and their labels with NaN for each that cannot be relied on.

        With a default label, every label is due when its wait ends, as in a learner. A row whose wait outlasts the
        table then loses its label, since a report that is still to come would pass for the default.
        """
        events = np.nan_to_num(event_times, nan=self.last_event)
        reports = Reports(labels, label_times)
        if self.default_wait is not None:
            due = events + self.default_wait
            labels = np.where(due <= self.end, labels, np.nan)
        else:
            delays = np.maximum(label_times - events, 0)
            due = events + np.where(np.isnan(labels) | np.isnan(delays), self.longest, delays)
        gets_label = ~np.isnan(labels)
        if ids is not None:  # a young row with an id can get its label on the stream
            gets_label |= (events + self.wait >= self.last_event) & (ids != 0)
        return Arrivals(events, np.where(gets_label, due, np.inf), ids, reports=reports), labels


def _default_wait(delays: Array, ages: Array) -> float:
    """The wait for a default label that `run` takes from such a table. The model of delays has the rule.

    `delays` [n] are NaN for rows without a timed label, and `ages` [n] are the rows' at the table's end.
    """
    no_columns = np.empty((len(delays), 0))
    rows = Rows(numbers=no_columns, categories=no_columns)
    _, with_default_label = DelayModel.of_table(Schema(task="regression", label=""), rows, delays, ages).waits
    return float(with_default_label)
