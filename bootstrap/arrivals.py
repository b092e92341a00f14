"""When a table's rows happened, and when their labels became known."""

from collections.abc import Iterable, Iterator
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

    @classmethod
    def prompt(cls, labels: Array) -> "Arrivals":
        """Each label is known before the next row."""
        numbers = np.arange(len(labels), dtype=np.float64)
        return cls(numbers, np.where(np.isnan(labels), np.inf, numbers + 0.5), timed=False)

    @classmethod
    def late(cls, labels: Array, event_times: Array, label_times: Array, ids: Array | None) -> tuple["Arrivals", Array]:
        """Also returns the labels that can be relied on.

        A label without a time is as late as the latest. If only one class has times, the other is a default
        label. A learner then holds every label back until its wait ends, and a wait that has not ended when the
        table does gives no label: it would pass for the default.
        """
        events, labelled = np.fmax.accumulate(event_times), ~np.isnan(labels)
        delays = np.maximum(label_times - events, 0)
        if not (timed := labelled & ~np.isnan(delays)).any():
            raise DeepGBMError("no labelled row has both a time in --time and one in --label-time")
        longest, end = delays[timed].max(), max(events[-1], label_times[timed].max())
        if len(np.unique(labels[timed])) == 1:
            due = events + np.quantile(delays[timed], _IN_TIME)
            labels = np.where(due <= end, labels, np.nan)
        else:
            due = events + np.where(timed, delays, longest)
        may_come = (events + longest >= events[-1]) & (False if ids is None else ids != 0)
        return cls(events, np.where(~np.isnan(labels) | may_come, due, np.inf), ids), labels

    def __getitem__(self, rows: Array) -> "Arrivals":
        return Arrivals(self.events[rows], self.labels[rows], None if self.ids is None else self.ids[rows], self.timed)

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
