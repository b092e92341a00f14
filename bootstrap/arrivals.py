"""When a table's rows happened, and when their labels became known."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..model.arrays import Array
from ..model.errors import DeepGBMError

_IN_TIME = 0.95  # the share of the timed labels that a default label is taken to wait for


@dataclass(frozen=True)
class Arrivals:
    """For rows in time order. The two times share a unit: seconds, or else rows."""

    events: Array
    labels: Array  # infinite for a label that never comes. A row without a label may be yet to get it
    ids: Array | None = None  # by which such a row can be joined with its label
    timed: bool = True  # False if the labels are only taken to be prompt
    reports: Array | None = None  # [n, (label, time)]: as the table has them, also where they cannot be learned yet

    @classmethod
    def prompt(cls, labels: Array, first: int = 0) -> "Arrivals":
        """Each label is known before the next row."""
        numbers = np.arange(first, first + len(labels), dtype=np.float64)
        return cls(numbers, np.where(np.isnan(labels), np.inf, numbers + 0.5), timed=False)

    @classmethod
    def join(cls, pieces: Sequence["Arrivals"]) -> "Arrivals":
        ids = (
            None if pieces[0].ids is None else np.concatenate([piece.ids for piece in pieces if piece.ids is not None])
        )
        events, labels = np.concatenate([p.events for p in pieces]), np.concatenate([p.labels for p in pieces])
        reports = [piece.reports for piece in pieces if piece.reports is not None]
        return cls(events, labels, ids, pieces[0].timed, np.concatenate(reports) if reports else None)

    def __getitem__(self, rows: Array | slice) -> "Arrivals":
        ids, reports = (None if own is None else own[rows] for own in (self.ids, self.reports))
        return Arrivals(self.events[rows], self.labels[rows], ids, self.timed, reports)

    def only(self, labelled: Array) -> "Arrivals":
        """Without the labels that are yet to come."""
        return replace(self, labels=np.where(labelled, self.labels, np.inf))

    @cached_property
    def _order(self) -> Array:
        return np.argsort(self.labels, kind="stable")

    @cached_property
    def _sorted(self) -> Array:
        return self.labels[self._order]

    def known_before(self, row: int) -> Array:
        """The rows whose labels are known when `row` arrives, in the order in which they came. Past the last
        row that is all of them, since the table holds them."""
        return self._order[: self._sorted.searchsorted(self.events[row] if row < len(self.events) else np.inf)]

    def after_each(self, blocks: Iterable[slice]) -> Iterator[tuple[slice, Array]]:
        """Each block of rows, with the rows whose labels come before the next block does."""
        for block in blocks:
            yield block, self.known_before(block.stop)[len(self.known_before(block.start)) :]


@dataclass(frozen=True)
class Delays:
    """How late a table's labels are.

    A label without a time is as late as the latest. If only one class has times, the other is a default label.
    A learner then holds every label back until its wait ends, and a wait that has not ended when the table does
    gives no label: it would pass for the default.
    """

    longest: float
    wait: float  # for how long a row without a label may still get one
    default_wait: float | None
    last_event: float
    end: float

    @classmethod
    def of(cls, labels: Array, event_times: Array, label_times: Array, wait: float = 0) -> "Delays":
        """From the rows of a table or of a sample, in time order."""
        events = np.fmax.accumulate(event_times)
        delays = np.maximum(label_times - events, 0)
        if not (timed := ~np.isnan(labels) & ~np.isnan(delays)).any():
            raise DeepGBMError("no labelled row has both a time in --time and one in --label-time")
        default_wait = float(np.quantile(delays[timed], _IN_TIME)) if len(np.unique(labels[timed])) == 1 else None
        longest = delays[timed].max()
        return cls(longest, max(wait, longest), default_wait, events[-1], max(events[-1], label_times[timed].max()))

    def arrivals(
        self, labels: Array, event_times: Array, label_times: Array, ids: Array | None
    ) -> tuple[Arrivals, Array]:
        """Also returns the labels that can be relied on."""
        events = np.nan_to_num(event_times, nan=self.last_event)
        delays, reports = np.maximum(label_times - events, 0), np.column_stack([labels, label_times])
        if self.default_wait is not None:
            due = events + self.default_wait
            labels = np.where(due <= self.end, labels, np.nan)
        else:
            due = events + np.where(np.isnan(labels) | np.isnan(delays), self.longest, delays)
        may_come = (events + self.wait >= self.last_event) & (False if ids is None else ids != 0)
        return Arrivals(events, np.where(~np.isnan(labels) | may_come, due, np.inf), ids, True, reports), labels
