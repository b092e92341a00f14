"""Decides in which order to learn a table that names no time column.

Rows are learned in order, and the last ones count most. That is right for time, and wrong for any other sort key. So
the rows are kept as they stand, put in the order of a date, or shuffled with each group in its own order.

`groups` [rows] numbers the runs of rows that share the sort keys found so far, from 0. It may cover only the first
rows. A key's direction is 1 if it rises, -1 if it falls, and 0 if equal values merely stand together.

`ranks` number a column's distinct values in order, from 1, with 0 for a missing one. A table's `places` are its rows'
positions in the whole table. A time column's trend is its rank correlation with the rows' order, and its lean says
whether it mostly rises or falls from one row to the next. Both go from -1 to 1.
"""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data.names import ID_NAME
from ...model.data.schema import Schema
from . import sort_keys
from .reordering import Reordering
from .sort_keys import Ranked
from .table import Table
from .time_columns import BIRTH_NAME, TIME_NAME, TimeColumn, time_column

log = logging.getLogger(__name__)
_FEWEST_ROWS = 20  # fewer may be in order by chance
_MOST_ROWS = 20_000  # that are judged. This and the next bound the time that it takes
_MOST_CELLS = 2_000_000
_WINDOW_ROWS = 500  # consecutive ones, in which neighbours are compared
_MOST_KEYS = 8  # levels of sort keys, one within another, that are looked for
_FEW_GROUPS = 30  # with fewer, each is long enough for its own order to matter
_SORTED_PERCENT = 90  # of the rows. A table is sorted if so many are, since more may have been added to it
_STEP_TOLERANCE = 0.01  # of a step: numbers that rise so evenly merely count the rows
_CHANCE_RISING_NAMES = 3  # the names of up to three months in a row may be in alphabetical order
_CHANCE_FALLING_NAMES = 4  # and those from May to August are in the reverse
# Sizes of a time column's trend and lean, which go from -1 to 1. Lower ones would take more chance patterns for order.
_STRONG_TREND = 0.9  # the column follows the rows
_MOST_LEAN_AGAINST = 0.5  # beyond this, dates go one way over the table but the other way from row to row
_STRETCH_LEAN = 0.6  # the column follows the rows in stretches
_GROUP_LEAN = 0.8  # the column follows the rows within each group


@dataclass(frozen=True)
class _Kept:
    """The choice to keep the table's order, since this column follows it as time does."""

    column: str


def infer_order(
    sample: Table, schema: Schema, rows: int, pieces: Callable[[], Iterable[Table]]
) -> tuple[Reordering | None, dict[str, str]]:
    """How to reorder a table of `rows` rows, if at all, which it logs. Else a note on a column that is taken for time.

    `sample` is in the table's order. `pieces` gives all of the table, and is called only if the sample leaves doubt.
    """
    if len(sample) < _FEWEST_ROWS:
        return None, {}
    choice = _Judge(sample, schema, rows, pieces).choose()
    if isinstance(choice, _Kept):
        return None, {choice.column: "it follows the rows as time does, so their order is kept"}
    return choice, {}


class _Judge:
    """Chooses the order of one table, by a sample of its rows."""

    def __init__(self, sample: Table, schema: Schema, rows: int, pieces: Callable[[], Iterable[Table]]) -> None:
        self._most_rows = min(_MOST_ROWS, max(_WINDOW_ROWS, _MOST_CELLS // sample.frame.width))
        if len(sample) > self._most_rows:
            chosen = np.random.default_rng(0).choice(len(sample), self._most_rows, replace=False)
            sample = sample.take(np.sort(chosen))
        self._sample = sample
        self._schema = schema
        self._table_rows = rows
        self._pieces = pieces
        self._times: dict[str, TimeColumn] = {}  # the columns that may be times
        self._dates: dict[str, TimeColumn] = {}  # those of them that surely are
        self._ranked: dict[str, Ranked] = {}  # the columns that may be sort keys
        for column in sample.frame:
            if not column.dtype.is_nested() and column.name != schema.id:
                self._examine(column.name)

    def _examine(self, name: str) -> None:
        """File the column as a possible time, as a possible sort key, as both or as neither."""
        times = None if name == self._schema.label else time_column(self._sample, name)
        if times is not None:
            self._times[name] = times
            if times.is_date:
                self._dates[name] = times
                return
        ranked = Ranked.of(self._sample, name)
        if not self._is_row_number(name, ranked):
            self._ranked[name] = ranked

    def _is_row_number(self, name: str, ranked: Ranked) -> bool:
        """Whether the column merely numbers or names the rows, as a counter or an id does.

        Such a column is no evidence of the table's order, since it may have been added after a sort. One that is named
        like a date of birth is never taken for one. A numeric feature is, if it is named like an id or changes evenly
        with the rows' places.
        """
        has_repeats = ranked.ranks.max() < len(ranked.ranks)
        if has_repeats or name == self._schema.label or BIRTH_NAME.search(name):
            return False
        is_numeric_feature = ranked.numeric and name in self._schema.feature_columns
        if not is_numeric_feature or ID_NAME.search(name):
            return True
        steps = np.diff(np.asarray(self._sample.numbers(name), float)) / np.diff(self._sample.places)
        return bool(np.ptp(steps) <= _STEP_TOLERANCE * np.abs(steps).min())

    def choose(self) -> Reordering | _Kept | None:
        """Look for a time that rises, one that falls, a sort key, and dates in stretches. None if there is nothing."""
        one_group = np.zeros(len(self._sample), np.int64)
        trends = {name: column.trend() for name, column in self._times.items()}
        for name, column in self._times.items():
            falls_in_stretches = column.is_date and column.lean() <= -_MOST_LEAN_AGAINST
            if trends[name] > _STRONG_TREND and not falls_in_stretches:
                return self._within_periods(name, Ranked.of(self._sample, name).ranks)
        for name in self._times:
            if trends[name] < -_STRONG_TREND:
                return self._for_falling_time(name, one_group)
        first_rows = one_group[: len(one_group) * _SORTED_PERCENT // 100]
        for groups in (one_group, first_rows):
            if keys := self._keys_within(groups):
                return self._for_sort_keys(keys, groups)
        for name, column in self._dates.items():
            if abs(column.lean()) > _STRETCH_LEAN:
                cause = f"the rows follow {name!r} only in stretches"
                return self._by_time(name, one_group, cause, backwards=column.lean() < 0)
        return None

    def _for_falling_time(self, name: str, one_group: Array) -> Reordering:
        """Order the rows by a time that falls. If a few long periods are each sorted, their groups are interleaved."""
        column = self._times[name]
        periods = sort_keys.split(one_group, column.times)
        if periods[-1] < _FEW_GROUPS and self._keys_within(periods):
            _, groups = self._nested_keys(periods)
            return self._by_time(name, groups, f"{name!r} falls with the rows", backwards=False)
        cause = f"{name!r} falls, so the newest rows come first"
        return self._by_time(name, one_group, cause, backwards=column.lean() < _MOST_LEAN_AGAINST)

    def _keys_within(self, groups: Array) -> dict[str, int]:
        """The columns that the rows of each group are sorted by, with their directions."""
        keys = {}
        for name, column in self._ranked.items():
            direction = sort_keys.direction(column.ranks[: len(groups)], groups)
            if direction is not None:
                keys[name] = direction
        return keys

    def _nested_keys(self, groups: Array) -> tuple[list[str], Array]:
        """The sort keys within `groups`, outermost first and down to a time, and the smaller groups that they make."""
        names: list[str] = []
        for _ in range(_MOST_KEYS):
            keys = self._keys_within(groups)
            if not keys or any(name in self._times for name in keys):
                break
            names += keys
            for name in keys:
                groups = sort_keys.split(groups, self._ranked[name].ranks[: len(groups)])
        return names, groups

    def _for_sort_keys(self, keys: dict[str, int], one_group: Array) -> Reordering | _Kept:
        """The choice for a table that is sorted by `keys`: kept if they behave as time, else by a date or shuffled."""
        for name, direction in keys.items():
            if TIME_NAME.fullmatch(name) and name != self._schema.label and not self._is_alphabetical(name, direction):
                return self._within_periods(name, self._ranked[name].ranks)
        names, groups = self._nested_keys(one_group)
        names = names or list(keys)
        if self._schema.label not in keys and self._is_time_series(keys, names, groups):
            return _Kept(names[0])

        shown = [f"the label {name!r}" if name == self._schema.label else repr(name) for name in names[:3]]
        cause = f"the rows are sorted by {' and '.join(shown)}"
        for name, column in self._dates.items():
            if direction := _direction_in_groups(column.times, groups):
                return self._by_time(name, groups, cause, backwards=direction < 0)
        for name in self._dates:
            if TIME_NAME.fullmatch(name):
                return self._by_time(name, groups, cause, backwards=False)
        log.warning("%s, which does not behave as time, so they are shuffled. If it is time, give --time", cause)
        return Reordering(names[0], "", None, *self._bounds(groups))

    def _is_alphabetical(self, name: str, direction: int) -> bool:
        """Whether a sort key holds words in alphabetical order, and more of them than the months could be by chance."""
        by_chance = _CHANCE_RISING_NAMES if direction > 0 else _CHANCE_FALLING_NAMES
        return direction != 0 and not self._has_digits(name) and self._ranked[name].ranks.max() > by_chance

    def _has_digits(self, name: str) -> bool:
        return self._sample.column(name).cast(pl.String).str.contains(r"\d").any()

    def _is_time_series(self, keys: dict[str, int], names: list[str], groups: Array) -> bool:
        """Whether the sort keys behave as time, which goes on where its column changes. At other keys, rows begin anew.

        `keys` are the outermost, with their directions. `names` also has those within them, and they make `groups`.
        """
        if all(direction != 0 and self._holds_words(name) for name, direction in keys.items()):
            return False  # they are in alphabetical order
        if all(direction == 0 and self._holds_fractions(name) for name, direction in keys.items()):
            return True  # such as a monthly index. No sort or partitioning leaves fractions in runs, and in no order

        windows = self._windows()
        ranked = {name: Ranked.of(windows, name) for name in self._ranked}
        others = [column for name, column in ranked.items() if name not in names]
        key_changes = np.any([np.diff(ranked[name].ranks) != 0 for name in names], axis=0)
        adjacent = np.diff(windows.places) == 1
        if sort_keys.autocorrelated(others, np.flatnonzero(key_changes & adjacent) + 1, len(windows)):
            return True

        if groups[-1] >= _FEW_GROUPS or self._schema.label in names:
            return False
        # With so few changes, all that can be seen is whether the groups are time series that cover the same time.
        is_smooth = sort_keys.autocorrelated(others, np.flatnonzero(adjacent) + 1, len(windows))
        return is_smooth and not self._groups_cover_the_same_time(names, groups)

    def _groups_cover_the_same_time(self, key_names: list[str], groups: Array) -> bool:
        """Whether a column other than the keys takes the same course in every group, or dates go in stretches."""
        others = [column for name, column in self._ranked.items() if name not in key_names]
        grouped = [replace(column, ranks=column.ranks[: len(groups)]) for column in others]
        if sort_keys.restarts(grouped, groups):
            return True
        return any(abs(column.lean()) > _STRETCH_LEAN for column in self._dates.values())

    def _holds_words(self, name: str) -> bool:
        """Whether the column is text with no digit in it."""
        return not self._ranked[name].numeric and not self._has_digits(name)

    def _holds_fractions(self, name: str) -> bool:
        """Whether the column is numeric, and has a value that is not whole."""
        numbers = self._sample.number_text(self._sample.column(name)).cast(pl.Float64, strict=False)
        return self._ranked[name].numeric and bool((numbers % 1 != 0).any())

    def _windows(self) -> Table:
        """Runs of consecutive rows from all over the table, since a random sample has no neighbours."""
        stride = math.ceil(self._table_rows / (2 * self._most_rows))  # in windows
        chosen = []
        for piece in self._pieces():
            window_numbers = piece.places // _WINDOW_ROWS
            chosen.append(piece.take(np.flatnonzero(window_numbers % stride == 0)))
        return Table.join(chosen).with_all_of(self._sample)

    def _within_periods(self, name: str, ranks: Array) -> Reordering | _Kept:
        """The choice for a table that is in the order of the time column `name`, which has these `ranks`.

        It is kept, unless it has a few long periods, such as years, that are each sorted by something else.
        """
        periods = sort_keys.split(np.zeros_like(ranks), ranks)
        if periods[-1] >= _FEW_GROUPS:
            return _Kept(name)
        names, groups = self._nested_keys(periods)
        if not names:
            return _Kept(name)
        if self._schema.label not in names and self._is_time_series(self._keys_within(periods), names, groups):
            return _Kept(name)
        log.warning("the rows of each %r are sorted by %r, so they are shuffled within it", name, names[0])
        period_starts, _ = self._bounds(periods)
        return Reordering(name, "", None, *self._bounds(groups), period_starts=period_starts)

    def _by_time(self, name: str, groups: Array, cause: str, backwards: bool) -> Reordering:
        """Order the rows by a time column, and log why. Those of one time go as in their groups, or `backwards`."""
        log.warning("%s. They are learned in the order of %r, oldest first; --time names another column", cause, name)
        column = self._times[name]
        has_time = np.isfinite(column.times)
        whole_table = np.array([0]), np.array([self._table_rows - 1])
        starts, ends = self._bounds(groups) if groups[-1] > 0 else whole_table
        return Reordering(
            name,
            "",
            column.form,
            starts,
            ends,
            backwards=bool(backwards),
            timed_places=self._sample.places[has_time],
            times_at_places=column.times[has_time],
        )

    def _bounds(self, groups: Array) -> tuple[Array, Array]:
        """The places, in the whole table, of each group's first sampled row and of its last."""
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        ends = np.append(starts[1:], len(groups)) - 1
        return self._sample.places[starts], self._sample.places[ends]


def _direction_in_groups(times: Array, groups: Array) -> int:
    """1 if the times nearly always rise from one row of a group to the next, -1 if they fall, and else 0."""
    steps = np.sign(np.nan_to_num(np.diff(times[: len(groups)])))
    steps = steps[np.diff(groups) == 0]
    moves = np.count_nonzero(steps)
    if moves >= _FEWEST_ROWS and abs(steps.sum()) > _GROUP_LEAN * moves:
        return int(np.sign(steps.sum()))
    return 0
