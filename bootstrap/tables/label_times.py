"""Reads the column that says when each label became known.

Warehouses write "never" as a placeholder, such as 9999-12-31, 1970-01-01 or -1. No list of them is kept: a time at
which its row's label cannot have become known counts as an empty cell. Placeholders are a few values that many rows
share, so a column in which most of the distinct values are impossible holds something else, such as delays.
"""

import logging
import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data import values
from ...model.errors import DeepGBMError
from .survey import Clock
from .table import Table

log = logging.getLogger(__name__)
_DAY_SECONDS = 86_400
_MARGIN_SECONDS = 366 * _DAY_SECONDS  # a time this near to the table's own is always believed
_LONGEST_SECONDS = 10 * _MARGIN_SECONDS  # no label is believed to come later than this after the last event
_FEWEST_DAYS = 5  # distinct days within a margin. Real label times spread over more, and placeholders do not


@dataclass(frozen=True)
class LabelClock:
    """The column of --label-time, and the period in which a time in it is believed. Times are seconds since 1970."""

    column: str
    time_format: str | None
    first_event: float
    latest_label: float

    @classmethod
    def of(cls, sample: Table, clock: Clock, column: str) -> Self:
        """Judge `column` by a sample of the table, whose events' times `clock` reads. Refuses one without times."""
        events = sample.times(clock.column, clock.time_format, clock.flag)
        if np.isnan(events).all():
            raise DeepGBMError(f"no row has a time in {clock.flag} {clock.column!r}")
        written = _written_times(sample, column, clock.time_format)
        latest_label = _latest_label(written, float(np.nanmax(events)))
        label_clock = cls(column, clock.time_format, float(np.nanmin(events)), latest_label)
        impossible = label_clock._impossible(written, events)
        if not impossible.any():
            return label_clock

        example = values.shown(str(sample.column(column)[int(impossible.argmax())]))
        placeholders = np.unique(written[impossible])
        believed = np.setdiff1d(written[np.isfinite(written)], placeholders)
        if len(placeholders) > len(believed):
            raise DeepGBMError(
                f"--label-time {column!r} holds values such as {example}, which cannot be when the labels of the rows "
                f"in {clock.flag} {clock.column!r} became known. If they are delays, add them to {clock.column!r} and "
                "name the column of the sums. If they are dates in another form, give --time-format"
            )
        about = "%.1f%% of the times in --label-time %r, such as %s, are taken as empty: no label can have come then"
        log.warning(about, 100 * impossible.mean(), column, example)
        return label_clock

    def times(self, piece: Table, events: Array) -> Array:
        """When the labels of `piece`, whose rows happened at `events`, became known. NaN where it does not say."""
        written = _written_times(piece, self.column, self.time_format)
        return np.where(self._impossible(written, events), np.nan, written)

    def _impossible(self, written: Array, events: Array) -> Array:
        """bool [rows]: whether the label of a row that happened at `events` cannot have come at the time `written`."""
        events = np.nan_to_num(events, nan=self.first_event)
        too_early = written < events - _MARGIN_SECONDS
        # Where times count from the table's start, 0, -1 and a delay all lie within the margin.
        nearer_to_zero = (events >= 0) & (written <= events / 2)
        return too_early | nearer_to_zero | (written > self.latest_label)


def _written_times(table: Table, column: str, time_format: str | None) -> Array:
    """As `Table.times`, but a cell that is plainly no time, rather than one in another format, is infinite."""
    seconds, faults = table.readable_times(column, time_format, "--label-time")
    if not faults:
        return seconds
    cells = table.column(column)
    if not cells.dtype.is_nested():
        texts = cells.cast(pl.String).to_list()
        placeholders = [row for row in faults if _names_no_date(texts[row])]
        seconds[placeholders] = np.inf
        for row in placeholders:
            del faults[row]
    table.refuse_times(faults, "--label-time")
    return seconds


def _names_no_date(text: str) -> bool:
    """True of 0000-00-00, 99999999, -1, infinity and never: a date has at least two different digits."""
    return len(set(re.findall(r"\d", text))) < 2


def _latest_label(written: Array, last_event: float) -> float:
    """The latest time at which a label is believed: a margin after the last event, or after the labels' trail.

    Labels may trail on for years after the last event, as a loan's do, but then they fall on many days.
    """
    after = written[(written > last_event) & (written <= last_event + _LONGEST_SECONDS)]
    days = np.unique(after // _DAY_SECONDS) * _DAY_SECONDS
    days_within_margin = np.arange(1, len(days) + 1) - days.searchsorted(days - _MARGIN_SECONDS)
    end_of_trail = days[days_within_margin >= _FEWEST_DAYS].max(initial=last_event)
    return float(end_of_trail) + _MARGIN_SECONDS
