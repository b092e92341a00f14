"""What each column has lately been like, and which have just broken with that.

Events are taken in windows. For each column, a window has four measures, one for each of `KINDS`: the share of missing
values, the change in the values' size, the distance from the earlier values' distribution, and the share of new
categories. Every window departs a little from the ones before it, and some columns, such as the weather, depart a lot.
So a window is a strike against a column only if a measure is far beyond that column's usual ones, and it takes several
strikes in a row to raise an alert.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ...model.arrays import Array, State, copied
from ...model.data.schema import Rows, Schema
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout
from .column_statistics import QUANTILES, category_statistics, ks_distances, number_statistics

WINDOW = 2048  # events: longer windows are steadier, and name a change later
STRIDE = 4  # one event in this many is looked at, to save CPU
_KEPT_WINDOWS = 16  # that a new one is compared with: more cover slower swings, and take more room
_FEWEST_WINDOWS = 3  # before which a column's usual measures are not known
_FEWEST_TABLE_WINDOWS = 6  # a small table is cut into this many, so that it too shows its usual swings
_STRIKES_TO_ALERT = 2  # windows in a row; one alone may be a burst
_STRIKES_TO_ACCEPT = 50  # windows in a row, or about 100,000 events, after which a change is the new reference
_USUAL_FADING = 0.998  # at each window, so that one wild window does not set the limits for good

# How far beyond the usual a measure must be. Lower values name smaller changes, and raise more false alarms.
_SHARE_RISE = 0.4  # of the way from a usual share to 1
_LEAST_SHARE_RISE = 0.1
_LEAST_UNIT_FACTOR = 2.5
_LEAST_KS_DISTANCE = 0.1
_SWING_FACTOR = 1.5  # times the usual change in size, or the usual distance

KINDS = "missing", "unit", "range", "categories"
_MISSING, _UNIT, _RANGE, _CATEGORIES = range(len(KINDS))


class Alert(NamedTuple):
    kind: str
    column: str
    text: str


@dataclass
class _Reference:
    """The saved state. Its columns are the numeric ones, the categorical ones, and then the texts and lists."""

    windows: Array  # [columns]: how many have been taken in
    strikes: Array  # [columns]: the latest windows in a row that were far from the reference
    usual: Array  # [kinds, columns]: the greatest measures of late
    quantiles: Array  # [numeric columns, kept windows, quantiles]
    sizes: Array  # [numeric columns, kept windows]: the log of the median magnitude of the values that are not 0
    newest_slots: Array  # [categorical columns]: a value with a higher slot was first seen later


class _Window(NamedTuple):
    """What one window's rows are like."""

    measures: Array  # [kinds, columns]
    quantiles: Array  # [numeric columns, quantiles]
    log_sizes: Array  # [numeric columns]
    log_size_changes: Array  # [numeric columns]
    newest_slots: Array  # [categorical columns]


class ReferenceProfile:
    def __init__(self, schema: Schema, state: State) -> None:
        numeric = len(schema.numeric)
        categorical = len(schema.category_names)
        self._names = *schema.numeric, *schema.category_names, *schema.token_columns
        self._numeric = slice(numeric)
        self._categorical = slice(numeric, numeric + categorical)
        self._tokens = slice(numeric + categorical, None)
        self._calendar = np.isin(self._names, schema.category_names[len(schema.categorical) :])
        self._related = np.isin(self._names, [*schema.related_features])
        self._missing_hashes = RowDecoder(schema).blank(1).categories[0]
        if state:
            self._reference = _Reference(**copied(state))
        else:
            self._reference = _Reference(
                windows=np.zeros(len(self._names), np.int64),
                strikes=np.zeros(len(self._names), np.int64),
                usual=np.zeros((len(KINDS), len(self._names))),
                quantiles=np.full((numeric, _KEPT_WINDOWS, QUANTILES), np.nan, np.float32),
                sizes=np.full((numeric, _KEPT_WINDOWS), np.nan),
                newest_slots=np.full(categorical, -1),
            )

    @classmethod
    def of_table(cls, schema: Schema, layout: Layout, rows: Rows) -> Self:
        """A first profile, from windows that are spread evenly over a table, all of whose ids `layout` knows."""
        profile = cls(schema, {})
        size = min(WINDOW, max(len(rows) // _FEWEST_TABLE_WINDOWS, 1))
        stride = STRIDE if size == WINDOW else 1
        count = min(_KEPT_WINDOWS, len(rows) // size)
        stop = 0
        for start in np.linspace(0, len(rows) - size, count).astype(int).tolist():
            if start > stop:  # the ids between two windows are not new to the second
                slots, _ = layout.category_slots(rows[stop:start])
                profile._reference.newest_slots = np.maximum(profile._reference.newest_slots, slots.max(axis=0))
            stop = start + size
            profile.add_window(layout, rows[start:stop:stride], trusted=True)
        return profile

    def state(self) -> State:
        """A copy."""
        return copied(vars(self._reference))

    @property
    def has_just_departed(self) -> bool:
        """Whether the latest window was the first strike against some column."""
        return bool((self._reference.strikes == 1).any())

    def add_window(self, layout: Layout, rows: Rows, trusted: bool = False) -> list[Alert]:
        """Judge a window's rows and take them in. Returns the alerts that stand now. A `trusted` one is no strike."""
        reference = self._reference
        # An eviction may have left fewer slots.
        reference.newest_slots = np.minimum(reference.newest_slots, len(layout.tables) - 1)
        window = self._measure(layout, rows)
        judged = (reference.windows >= _FEWEST_WINDOWS) & (not trusted)
        beyond_limit = (window.measures > _limits(reference.usual)) & judged
        reference.strikes = np.where(beyond_limit.any(axis=0), reference.strikes + 1, 0)
        alerting = (reference.strikes >= _STRIKES_TO_ALERT) & (reference.strikes < _STRIKES_TO_ACCEPT)
        alerts = []
        for column in np.flatnonzero(alerting).tolist():
            first_kind = int(beyond_limit[:, column].argmax())
            alerts.append(self._alert(window, first_kind, column))
        self._forget(reference.strikes >= _STRIKES_TO_ACCEPT)
        self._take_in(window)
        return alerts

    def _measure(self, layout: Layout, rows: Rows) -> _Window:
        """Sum up a window's rows, and measure how each column departs from the reference."""
        reference = self._reference
        measures = np.zeros((len(KINDS), len(self._names)))

        slots, unknown = layout.category_slots(rows)
        missing_shares, new_shares, newest_slots = category_statistics(
            np.ascontiguousarray(rows.categories), self._missing_hashes, slots, unknown, reference.newest_slots
        )
        measures[_MISSING, self._categorical] = missing_shares
        measures[_CATEGORIES, self._categorical] = new_shares
        measures[_CATEGORIES, self._calendar] = 0  # a new hour or weekday is no drift

        if rows.tokens is not None:
            measures[_MISSING, self._tokens] = (rows.tokens[:, :, 0] == 0).mean(axis=0)

        sorted_columns = rows.numbers.T.copy()
        sorted_columns.sort()
        missing_shares, quantiles, log_sizes, log_size_changes = number_statistics(sorted_columns, reference.sizes)
        earlier_quantiles = reference.quantiles.reshape(len(quantiles), _KEPT_WINDOWS * QUANTILES)
        measures[_MISSING, self._numeric] = missing_shares
        measures[_UNIT, self._numeric] = np.fmax(np.abs(log_size_changes), 0)  # NaN becomes 0
        measures[_RANGE, self._numeric] = ks_distances(quantiles, earlier_quantiles)
        # Recent counts and means are meant to move. If they go missing, the keys have stopped matching.
        for kind in (_UNIT, _RANGE, _CATEGORIES):
            measures[kind, self._related] = 0
        return _Window(measures, quantiles, log_sizes, log_size_changes, newest_slots)

    def _alert(self, window: _Window, kind: int, column: int) -> Alert:
        """Say for a person how a column of the window departs from the reference, in the measure of that `kind`."""
        reference = self._reference
        if kind == _UNIT:
            factor = float(f"{np.exp(window.log_size_changes[column]):.2g}")
            ranges = _ranges_text(window.quantiles[column], reference.quantiles[column])
            text = f"is {factor:g} times its usual size, as if its unit had changed: {ranges}"
        elif kind == _RANGE:
            text = f"has shifted: {_shift_text(window.quantiles[column], reference.quantiles[column])}"
        else:
            what = "is missing" if kind == _MISSING else "has a value that is new to the model"
            share = window.measures[kind, column]
            text = f"{what} in {share:.0%} of the events, and before in at most {reference.usual[kind, column]:.0%}"
        name = self._names[column]
        return Alert(KINDS[kind], name, f"the column {name!r} {text}")

    def _forget(self, columns: Array) -> None:
        """Start the reference of these columns, a mask, anew."""
        reference = self._reference
        reference.windows[columns] = 0
        reference.strikes[columns] = 0
        reference.usual[:, columns] = 0
        reference.quantiles[columns[self._numeric]] = np.nan
        reference.sizes[columns[self._numeric]] = np.nan

    def _take_in(self, window: _Window) -> None:
        """Make the window part of the reference, in the columns that have no strike against them."""
        reference = self._reference
        steady = reference.strikes == 0
        window.measures[_CATEGORIES, reference.windows == 0] = 0  # to a first window everything is new
        usual = np.maximum(_USUAL_FADING * reference.usual, window.measures)
        reference.usual = np.where(steady, usual, reference.usual)

        columns = np.flatnonzero(steady[self._numeric])
        oldest = reference.windows[columns] % _KEPT_WINDOWS
        reference.quantiles[columns, oldest] = window.quantiles[columns]
        reference.sizes[columns, oldest] = window.log_sizes[columns]

        newest_slots = np.maximum(window.newest_slots, reference.newest_slots)
        reference.newest_slots = np.where(steady[self._categorical], newest_slots, reference.newest_slots)
        reference.windows += steady


def _limits(usual: Array) -> Array:
    """[kinds, columns]: the measures above which a window is a strike, given the usual ones."""
    limits = np.empty_like(usual)
    limits[_MISSING] = _share_limit(usual[_MISSING])
    limits[_UNIT] = np.log(_LEAST_UNIT_FACTOR) + _SWING_FACTOR * usual[_UNIT]
    limits[_RANGE] = _LEAST_KS_DISTANCE + _SWING_FACTOR * usual[_RANGE]
    limits[_CATEGORIES] = _share_limit(usual[_CATEGORIES])
    return limits


def _share_limit(usual_shares: Array) -> Array:
    """The share of missing or new values that is clearly above the usual one."""
    return usual_shares + np.maximum(_SHARE_RISE * (1 - usual_shares), _LEAST_SHARE_RISE)


def _middle_range(sample: Array) -> list[float]:
    """The two values between which the middle 80% of the sample lie."""
    return np.nanquantile(sample, [0.1, 0.9]).tolist()


def _ranges_text(now: Array, earlier: Array) -> str:
    """Where most of a column's values lie in two samples of it."""
    low, high = _middle_range(now)
    was_low, was_high = _middle_range(earlier)
    return f"most values are from {low:.4g} to {high:.4g}, and were from {was_low:.4g} to {was_high:.4g}"


def _shift_text(now: Array, earlier: Array) -> str:
    """How two samples of a column differ: by their ranges or, if those are alike, at the value where they part most."""
    low, high = _middle_range(now)
    was_low, was_high = _middle_range(earlier)
    if max(abs(low - was_low), abs(high - was_high)) > (was_high - was_low) / 4:
        return _ranges_text(now, earlier)
    now = np.sort(now[~np.isnan(now)])
    earlier = np.sort(earlier[~np.isnan(earlier)])
    values = np.union1d(now, earlier)
    shares = now.searchsorted(values, "right") / len(now)
    earlier_shares = earlier.searchsorted(values, "right") / len(earlier)
    widest = np.abs(shares - earlier_shares).argmax()
    return f"{shares[widest]:.0%} of its values are at most {values[widest]:.6g}, and {earlier_shares[widest]:.0%} were"
