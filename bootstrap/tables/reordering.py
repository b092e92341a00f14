"""Gives a table without --time the order that `order.py` has chosen for it, one piece at a time.

A row's place is its number in the whole table. A group is a run of rows that share the table's sort keys.
"""

from dataclasses import dataclass, field

import numpy as np

from ...model.arrays import Array
from .survey import Clock
from .table import Table
from .time_columns import read_times


@dataclass(frozen=True, eq=False)
class Reordering(Clock):
    """Orders rows by a column, if `time_format` says how to read one, and then by how far each is into its group.

    So groups are interleaved, each in its own order, and rows that belong to none are shuffled.
    """

    group_starts: Array = field(default_factory=lambda: np.zeros(1))  # the first place of each group
    group_ends: Array = field(default_factory=lambda: np.zeros(1))  # and its last
    period_starts: Array = field(default_factory=lambda: np.zeros(0))  # places that no row is moved across
    backwards: bool = False  # whether each group is reversed
    # A row without a time gets one by interpolation between these.
    timed_places: Array = field(default_factory=lambda: np.zeros(1))
    times_at_places: Array = field(default_factory=lambda: np.zeros(1))

    def keys(self, table: Table) -> Array:
        """Complex numbers [rows] to sort by: first the real part, a time or a period, and then the imaginary one."""
        if self.time_format:
            times = read_times(table, self.column, self.time_format)
            interpolated = np.interp(table.places, self.timed_places, self.times_at_places)
            times = np.where(np.isfinite(times), times, interpolated)
        else:
            times = self.period_starts.searchsorted(table.places, "right").astype(float)
        progress = self._progress_in_group(table.places)
        return times + 1j * (-progress if self.backwards else progress)

    def _progress_in_group(self, places: Array) -> Array:
        """From 0 to 1: how far each row is into its group, with a jitter of under one row. Random if it has none."""
        draws = _uniform_hashes(places)
        groups = np.maximum(self.group_starts.searchsorted(places, "right") - 1, 0)
        first = self.group_starts[groups]
        last = self.group_ends[groups]
        in_group = (first <= places) & (places <= last)
        return np.where(in_group, (places - first + draws) / (last - first + 1), draws)

    def check(self, sample: Table) -> None:
        """There is nothing to refuse, since it was made from the table."""


def _uniform_hashes(places: Array) -> Array:
    """A number from 0 to 1 for each place. It is a hash, so that a row's draw is the same in any piece."""
    mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed / 2.0**64
