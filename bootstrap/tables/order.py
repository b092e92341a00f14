"""Decides in which order to learn a table that names no time column.

Rows are learned in order, and the last ones count most. That is right for time, and wrong for any other sort key.
"""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from ...model.arrays import Array
from ...model.data import columns
from ...model.data.schema import Schema
from . import objects, sort_keys
from .inference import DATE, ID_NAME
from .sort_keys import Ranked
from .survey import Clock
from .table import Table

log = logging.getLogger(__name__)
_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 20, 20_000, 2_000_000  # that are looked at
_WINDOW = 500  # consecutive rows
_FOLLOWS = 0.9  # a rank correlation with the rows' numbers
_FEW_GROUPS = 30
_MOST_KEYS = 8
_TIME_NAME = re.compile(
    r"(?i)((event|record|log|unix|order|transaction)[_. ]?)?"
    r"(t|ts|dt|time|day|week|month|mnth|quarter|year|yr|epoch|step|tick|period|batch|seq|sequence|session|order|"
    r"invoice|transaction|request)([_. ]?(id|no|num|number|index|idx|key|ms|s))?"
    r"|(event[_. ]?)?(date|datetime|timestamp)([_. ].*)?|(created|placed|occurred)[_. ]?(at|on)?"
)
_BIRTH_NAME = re.compile(r"(?i)birth|born|\bdob\b")
_YEAR_AND_PART = r"^(19|20)\d\d[-_ /]?[QW]\d\d?$|^(19|20)\d\d[-_/]\d\d$"
_DAY_AND_MONTH = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)\b"


def _times(table: Table, name: str, form: str) -> Array:
    """Numbers that rise with the column's times. NaN where there is none."""
    if name not in table.frame.columns:
        return np.full(len(table), np.nan)
    if (column := table.column(name)).dtype in (pl.Datetime, pl.Date):
        return table.times(name)
    if form == "ISO 8601":
        return columns.times(objects.raw_values(column), name, None, {})
    if form == "number":
        return table.number_text(column).cast(pl.Float64, strict=False).to_numpy()
    if form == "year first":
        parts = column.cast(pl.String).str.extract_groups(r"(\d{4})\D*(\d+)").struct.unnest()
        return parts.cast(pl.Float64).to_numpy() @ [100, 1]
    parts = column.cast(pl.String).str.extract_groups(_DAY_AND_MONTH).struct.unnest().cast(pl.Float64).to_numpy()
    return parts @ ([1, 100, 10_000] if form == "day first" else [100, 1, 10_000])


@dataclass(frozen=True, eq=False)
class Reordering(Clock):
    """Orders rows by a column, if `time_format` says how to read one, and then by how far each is into its group.

    So groups are interleaved, each in its own order, and rows that belong to none are shuffled.
    """

    groups: Array = field(default_factory=lambda: np.zeros((2, 1)))  # the first place of each, and its last
    periods: Array = field(default_factory=lambda: np.zeros(0))  # places that no row is moved across
    backwards: bool = False
    known: Array = field(default_factory=lambda: np.zeros((2, 1)))  # places and their times, for rows without one

    def keys(self, table: Table) -> Array:
        places = table.places
        mixed = (places.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        for _ in range(2):  # a hash, so that a row's draw is the same in whichever piece it comes
            mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        draws = mixed / 2.0**64
        first, last = self.groups[:, np.maximum(self.groups[0].searchsorted(places, "right") - 1, 0)]
        shares = np.where((first <= places) & (places <= last), (places - first + draws) / (last - first + 1), draws)
        times = self.periods.searchsorted(places, "right").astype(float)
        if self.time_format:
            times = _times(table, self.column, self.time_format)
            times = np.where(np.isfinite(times), times, np.interp(places, *self.known))
        return times + 1j * (-shares if self.backwards else shares)

    def check(self, sample: Table) -> None:
        """It was made from the table, so it fits."""


def infer_order(
    sample: Table, schema: Schema, rows: int, pieces: Callable[[], Iterable[Table]]
) -> tuple[Reordering | None, dict[str, str]]:
    """How to reorder a table of `rows` rows, if at all, which it logs. Else a note on a column that is taken for time.

    `sample` is in the table's order. `pieces` gives all of the table, and is called only if the sample leaves doubt.
    """
    if len(sample) < _FEWEST_ROWS:
        return None, {}
    choice = _Judge(sample, schema, rows, pieces).choose()
    if isinstance(choice, str):
        return None, {choice: "it follows the rows as time does, so their order is kept"}
    return choice, {}


class _Judge:
    """Its choices are a reordering, or the name of the column for whose sake the order is kept."""

    def __init__(self, sample: Table, schema: Schema, rows: int, pieces: Callable[[], Iterable[Table]]) -> None:
        self._size = min(_MOST_ROWS, max(_WINDOW, _MOST_CELLS // sample.frame.width))
        if len(sample) > self._size:
            sample = sample.take(np.sort(np.random.default_rng(0).choice(len(sample), self._size, replace=False)))
        self._table, self._schema, self._rows, self._pieces = sample, schema, rows, pieces
        names = [column.name for column in sample.frame if not column.dtype.is_nested() and column.name != schema.id]
        self._times = {name: found for name in names if name != schema.label and (found := self._as_times(name))}
        self._dates = [name for name, (form, _) in self._times.items() if form != "number" or self._is_stamp(name)]
        used = {schema.label, *schema.feature_columns}
        ranked = {name: Ranked.of(sample, name) for name in names if name not in self._dates}
        self._ranked = {name: own for name, own in ranked.items() if not self._numbers_rows(name, own, name in used)}

    def _as_times(self, name: str) -> tuple[str, Array] | None:
        """For dates, and for numbers that may be times: how to read them, and what that gives."""
        table, column = self._table, self._table.column(name)
        if _BIRTH_NAME.search(name) or column.null_count() > len(column) / 2 or column.dtype == pl.Time:
            return None
        if not len(text := replace(table, decimal_comma=False).number_text(column.drop_nulls().head(200)).drop_nulls()):
            return None
        if text.str.contains(_YEAR_AND_PART).all():
            forms = ["year first"]
        elif text.str.contains(_DAY_AND_MONTH).all():
            forms = ["day first", "month first"]
        elif column.dtype.is_temporal() or text.str.contains(DATE).all():
            forms = ["ISO 8601"]
        elif (_TIME_NAME.fullmatch(name) or self._is_stamp(name)) and Ranked.of(table, name).numeric:
            forms = ["number"]
        else:
            return None
        # Of two ways to read a date, the right one makes the smaller steps.
        readings = [(form, _times(table, name, form)) for form in forms]
        form, times = min(readings, key=lambda reading: np.nansum(np.abs(np.diff(reading[1]))))
        return (form, times) if len(np.unique(times[np.isfinite(times)])) > 1 else None

    def _is_stamp(self, name: str) -> bool:
        """Unix times since 2001 in any unit, or dates such as 20240301."""
        text = self._table.column(name).drop_nulls().head(200).cast(pl.String)
        stamp = r"^(1\d{9}(\d{3}){0,3}(\.\d+)?|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3})$"
        return text.str.contains(stamp).all() and not ID_NAME.search(name)

    def _numbers_rows(self, name: str, own: Ranked, used: bool) -> bool:
        """Rows may be numbered before a sort or after it, so such a column says nothing."""
        if own.ranks.max() < len(own.ranks) or name == self._schema.label or _BIRTH_NAME.search(name):
            return False
        if not (used and own.numeric) or ID_NAME.search(name):
            return True
        steps = np.diff(np.asarray(self._table.numbers(name), float)) / np.diff(self._table.places)
        return bool(np.ptp(steps) <= 0.01 * np.abs(steps).min())

    def choose(self) -> Reordering | str | None:
        whole = np.zeros(len(self._table), np.int64)
        courses = {name: self._course(name) for name in self._times}
        for name, (trend, steps) in courses.items():
            if trend > _FOLLOWS and (steps > -0.5 or name not in self._dates):
                return self._within_periods(name, Ranked.of(self._table, name).ranks)
        for name, (trend, steps) in courses.items():
            if trend < -_FOLLOWS:
                groups = sort_keys.split(whole, self._times[name][1])
                if groups[-1] >= _FEW_GROUPS or not self._keys(groups):
                    return self._by_time(name, whole, steps < 0.5, f"{name!r} falls, so the newest rows come first")
                return self._by_time(name, self._refined(groups)[1], False, f"{name!r} falls with the rows")
        # Rows may have been added to a sorted table.
        for groups in (whole, whole[: len(whole) * 9 // 10]):
            if keys := self._keys(groups):
                return self._for_keys(keys, groups)
        for name in self._dates:
            if abs(steps := courses[name][1]) > 0.6:
                return self._by_time(name, whole, steps < 0, f"the rows follow {name!r} only in stretches")
        return None

    def _course(self, name: str) -> tuple[float, float]:
        """From -1 to 1: how the times go over the whole table, and from one row to the next."""
        times = (times := self._times[name][1])[np.isfinite(times)]
        steps = np.sign(np.diff(times))
        lean = steps.sum() / np.count_nonzero(steps)
        return lean if abs(lean) == 1 else sort_keys.trend(times), lean

    def _keys(self, groups: Array) -> dict[str, int]:
        """The columns that the rows of each group are sorted by, with their directions."""
        found = {name: sort_keys.direction(own.ranks[: len(groups)], groups) for name, own in self._ranked.items()}
        return {name: sign for name, sign in found.items() if sign is not None}

    def _refined(self, groups: Array) -> tuple[list[str], Array]:
        """The sort keys within `groups`, down to one that is a time, and the smaller groups that they make."""
        names: list[str] = []
        for _ in range(_MOST_KEYS):
            if not (keys := self._keys(groups)) or any(name in self._times for name in keys):
                break
            names += keys
            for name in keys:
                groups = sort_keys.split(groups, self._ranked[name].ranks[: len(groups)])
        return names, groups

    def _for_keys(self, keys: dict[str, int], whole: Array) -> Reordering | str:
        for name, sign in keys.items():
            words = not self._table.column(name).cast(pl.String).str.contains(r"\d").any()
            # From May to August the months' names fall by chance, and for up to three months they may rise.
            alphabetical = words and sign and self._ranked[name].ranks.max() > (3 if sign > 0 else 4)
            if _TIME_NAME.fullmatch(name) and name != self._schema.label and not alphabetical:
                return self._within_periods(name, self._ranked[name].ranks)
        names, groups = self._refined(whole)
        names = names or list(keys)
        if self._schema.label not in keys and self._is_time_series(keys, names, groups):
            return names[0]
        named = " and ".join(f"{'the label ' * (name == self._schema.label)}{name!r}" for name in names[:3])
        cause, within = f"the rows are sorted by {named}", np.diff(groups) == 0
        for name in self._dates:
            steps = np.sign(np.nan_to_num(np.diff(self._times[name][1][: len(groups)])))[within]
            if (moves := np.count_nonzero(steps)) >= _FEWEST_ROWS and abs(steps.sum()) > 0.8 * moves:
                return self._by_time(name, groups, steps.sum() < 0, cause)
        for name in self._dates:
            if _TIME_NAME.fullmatch(name):
                return self._by_time(name, groups, False, cause)
        log.warning("%s, which does not behave as time, so they are shuffled. If it is time, give --time", cause)
        return Reordering(names[0], "", None, self._bounds(groups))

    def _is_time_series(self, keys: dict[str, int], names: list[str], groups: Array) -> bool:
        """Time goes on where its column changes. Where a sort key changes, the rows begin anew."""
        if all(sign and not self._ranked[name].numeric for name, sign in keys.items()) and not any(
            self._table.column(name).cast(pl.String).str.contains(r"\d").any() for name in keys
        ):
            return False  # words in alphabetical order
        if all(not sign and self._is_measurement(name) for name, sign in keys.items()):
            return True  # such as a monthly index. No sort or partitioning leaves fractions in runs, and in no order
        table = self._windows()
        ranked = {name: Ranked.of(table, name) for name in self._ranked}
        others = [own for name, own in ranked.items() if name not in names]
        changed = np.any([np.diff(ranked[name].ranks) != 0 for name in names], axis=0)
        adjacent = np.diff(table.places) == 1
        if sort_keys.autocorrelated(others, np.flatnonzero(changed & adjacent) + 1, len(table)):
            return True
        # With so few changes, all that can be seen is whether the groups are time series that cover the same time.
        rest = [replace(own, ranks=own.ranks[: len(groups)]) for name, own in self._ranked.items() if name not in names]
        return (
            groups[-1] < _FEW_GROUPS
            and self._schema.label not in names
            and sort_keys.autocorrelated(others, np.flatnonzero(adjacent) + 1, len(table))
            and not sort_keys.restarts(rest, groups)
            and not any(abs(self._course(name)[1]) > 0.6 for name in self._dates)
        )

    def _is_measurement(self, name: str) -> bool:
        numbers = self._table.number_text(self._table.column(name)).cast(pl.Float64, strict=False)
        return self._ranked[name].numeric and bool((numbers % 1 != 0).any())

    def _windows(self) -> Table:
        """Runs of consecutive rows from all over the table, since a random sample has no neighbours."""
        every = -(-self._rows // (2 * self._size))
        chosen = [piece.take(np.flatnonzero(piece.places // _WINDOW % every == 0)) for piece in self._pieces()]
        return Table.join(chosen).with_all_of(self._table)

    def _within_periods(self, name: str, ranks: Array) -> Reordering | str:
        """Time is in order, but a few long periods, such as years, may each be sorted by something else."""
        periods = sort_keys.split(np.zeros_like(ranks), ranks)
        if periods[-1] >= _FEW_GROUPS or not (found := self._refined(periods))[0]:
            return name
        names, groups = found
        if self._schema.label not in names and self._is_time_series(self._keys(periods), names, groups):
            return name
        log.warning("the rows of each %r are sorted by %r, so they are shuffled within it", name, names[0])
        return Reordering(name, "", None, self._bounds(groups), self._bounds(periods)[0])

    def _by_time(self, name: str, groups: Array, backwards: bool, cause: str) -> Reordering:
        log.warning("%s. They are learned in the order of %r, oldest first; --time names another column", cause, name)
        form, times = self._times[name]
        known = np.stack([self._table.places, times])[:, np.isfinite(times)]
        bounds = self._bounds(groups) if groups[-1] else np.array([[0], [self._rows - 1]])
        return Reordering(name, "", form, bounds, backwards=bool(backwards), known=known)

    def _bounds(self, groups: Array) -> Array:
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        return self._table.places[np.stack([starts, np.append(starts[1:], len(groups)) - 1])]
