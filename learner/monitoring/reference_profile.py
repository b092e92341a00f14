"""What each column has lately been like, and which have just broken with that.

Events are taken in windows. Each departs a little from the ones before it, and some columns, such as the weather,
depart a lot. So a departure counts only if it is far beyond that column's own usual ones, and lasts.
"""

from typing import NamedTuple

import numpy as np

from ...model.arrays import Array, State, copied
from ...model.compiled import compiled
from ...model.data.schema import Rows, Schema
from ...model.features.decoding import RowDecoder
from ...model.features.layout import Layout

WINDOW = 2048  # events
STRIDE = 4  # of which every fourth is looked at
_QUANTILES, _KEPT_WINDOWS, _FEWEST_WINDOWS = 32, 16, 3
_FEWEST_VALUES = 24
_LASTING, _ACCEPTED = 2, 50  # windows in a row, after which an alert is raised, and after which it is dropped
_FADING = 0.998  # of the usual distances, at each window
_LEAST_FACTOR = 2.5
KINDS = "missing", "unit", "range", "categories"
_MISSING, _UNIT, _RANGE, _CATEGORIES = range(4)


class Alert(NamedTuple):
    kind: str
    column: str
    text: str


class ReferenceProfile:
    """Arrays are by column: the numbers, the categories, and then the texts and lists."""

    def __init__(self, schema: Schema, state: State) -> None:
        self._names = *schema.numeric, *schema.category_names, *schema.token_columns
        self._numeric = slice(len(schema.numeric))
        self._categorical = slice(len(schema.numeric), len(schema.numeric) + len(schema.category_names))
        self._calendar = np.isin(self._names, schema.category_names[len(schema.categorical) :])
        self._no_category = RowDecoder(schema).blank(1).categories
        count = len(self._names)
        self._state = copied(state) or {
            "windows": np.zeros(count, np.int64),  # that have been taken in
            "strikes": np.zeros(count, np.int64),  # windows in a row that were far from it
            "usual": np.zeros((len(KINDS), count)),  # the greatest distances of late
            "quantiles": np.full((len(schema.numeric), _KEPT_WINDOWS, _QUANTILES), np.nan, np.float32),
            "sizes": np.full((len(schema.numeric), _KEPT_WINDOWS), np.nan),  # the typical size of a value that is not 0
            "newest_slots": np.full(len(schema.category_names), -1),  # ids are numbered in order of first sight
        }

    @classmethod
    def of_table(cls, schema: Schema, layout: Layout, rows: Rows) -> "ReferenceProfile":
        """From windows that are spread over `rows`, all of whose ids `layout` knows."""
        profile, size = cls(schema, {}), min(WINDOW, max(len(rows) // 6, 1))
        starts, done = np.linspace(0, len(rows) - size, min(_KEPT_WINDOWS, len(rows) // size)).astype(int).tolist(), 0
        for start in starts:
            if start > done:
                newest = profile._state["newest_slots"]
                np.maximum(newest, layout.category_slots(rows[done:start])[0].max(axis=0), out=newest)
            profile.look(layout, rows[start : (done := start + size) : STRIDE if size == WINDOW else 1], trusting=True)
        return profile

    def state(self) -> State:
        """A copy."""
        return copied(self._state)

    @property
    def has_new_alert(self) -> bool:
        """Whether the latest window was the first to drift in some column."""
        return bool((self._state["strikes"] == 1).any())

    def look(self, layout: Layout, rows: Rows, trusting: bool = False) -> list[Alert]:
        """Take in a window's rows. Returns the alerts that stand now."""
        state, found = self._state, np.zeros((len(KINDS), len(self._names)))
        slots, unknown = layout.category_slots(rows)
        np.minimum(state["newest_slots"], len(layout.tables) - 1, out=state["newest_slots"])  # after an eviction
        found[_MISSING, self._categorical], found[_CATEGORIES, self._categorical], newest_slots = _categories(
            np.ascontiguousarray(rows.categories), self._no_category[0], slots, unknown, state["newest_slots"]
        )
        found[_CATEGORIES, self._calendar] = 0
        if rows.tokens is not None:
            found[_MISSING, self._categorical.stop :] = (rows.tokens[:, :, 0] == 0).mean(axis=0)
        (numbers := rows.numbers.T.copy()).sort()
        found[_MISSING, self._numeric], quantiles, sizes, factors = _numbers(numbers, state["sizes"])
        found[_UNIT, self._numeric] = np.fmax(np.abs(factors), 0)
        earlier = state["quantiles"].reshape(len(numbers), _KEPT_WINDOWS * _QUANTILES)
        found[_RANGE, self._numeric] = _distances(quantiles, earlier)

        beyond = (found > _limits(state["usual"])) & (state["windows"] >= _FEWEST_WINDOWS) & (not trusting)
        state["strikes"] = np.where(beyond.any(axis=0), state["strikes"] + 1, 0)
        alerts = []
        for column in np.flatnonzero((state["strikes"] >= _LASTING) & (state["strikes"] < _ACCEPTED)).tolist():
            kind = int(beyond[:, column].argmax())
            if kind in (_UNIT, _RANGE):
                text = _shift(kind, float(np.exp(factors[column])), quantiles[column], earlier[column])
            else:
                what = "is missing" if kind == _MISSING else "has a value that is new to the model"
                usual = state["usual"][kind, column]
                text = f"{what} in {found[kind, column]:.0%} of the events, and before in at most {usual:.0%}"
            alerts.append(Alert(KINDS[kind], self._names[column], f"the column {self._names[column]!r} {text}"))
        self._take_in(found, quantiles, sizes, newest_slots)
        return alerts

    def _take_in(self, found: Array, quantiles: Array, sizes: Array, newest_slots: Array) -> None:
        state = self._state
        anew = state["strikes"] >= _ACCEPTED
        state["windows"][anew], state["strikes"][anew], state["usual"][:, anew] = 0, 0, 0
        state["quantiles"][anew[self._numeric]] = state["sizes"][anew[self._numeric]] = np.nan
        found[_CATEGORIES, state["windows"] == 0] = 0  # to a first window everything is new
        steady = state["strikes"] == 0
        state["usual"] = np.where(steady, np.maximum(_FADING * state["usual"], found), state["usual"])
        columns = np.flatnonzero(steady[self._numeric])
        places = state["windows"][columns] % _KEPT_WINDOWS
        state["quantiles"][columns, places], state["sizes"][columns, places] = quantiles[columns], sizes[columns]
        newest = np.maximum(newest_slots, state["newest_slots"])
        state["newest_slots"] = np.where(steady[self._categorical], newest, state["newest_slots"])
        state["windows"] += steady


def _limits(usual: Array) -> Array:
    missing, unit, spread, categories = usual
    return np.array(
        [
            missing + np.maximum(0.4 * (1 - missing), 0.1),
            np.log(_LEAST_FACTOR) + 1.5 * unit,
            0.1 + 1.5 * spread,
            categories + np.maximum(0.4 * (1 - categories), 0.1),
        ]
    )


@compiled(error_model="numpy")
def _categories(values: Array, none: Array, slots: Array, unknown: Array, newest: Array) -> tuple[Array, Array, Array]:
    """For each column: the share that is missing, the share that is new, and the newest slot."""
    missing, new, latest = np.zeros(len(none)), np.zeros(len(none)), np.full(len(none), -1)
    for row in range(len(values)):
        for column in range(len(none)):
            absent, slot = values[row, column] == none[column], -1 if unknown[row, column] else slots[row, column]
            missing[column] += absent
            new[column] += (unknown[row, column] | (slot > newest[column])) & (not absent)
            latest[column] = max(latest[column], slot)
    for column in range(len(none)):
        missing[column], new[column] = missing[column] / len(values), new[column] / len(values)
    return missing, new, latest


@compiled(error_model="numpy")
def _numbers(columns: Array, earlier_sizes: Array) -> tuple[Array, Array, Array, Array]:
    """For each of the sorted `columns`: the share that is missing, its quantiles, the logarithm of its typical size,
    and how far that is from the earlier ones. NaN where it has few values."""
    missing, quantiles = np.empty(len(columns)), np.full((len(columns), _QUANTILES), np.nan, np.float32)
    sizes, factors = np.full(len(columns), np.nan), np.empty(len(columns))
    for column, values in enumerate(columns):
        negative = positive = present = 0
        for value in values:
            negative, positive, present = negative + (value < 0), positive + (value > 0), present + (value == value)
        missing[column] = (len(values) - present) / len(values)
        if present >= _FEWEST_VALUES:
            for place in range(_QUANTILES):
                quantiles[column, place] = values[int(present * (place + 0.5) / _QUANTILES)]
        if negative + positive >= _FEWEST_VALUES:  # walk outwards from 0, to the median size
            below, above, size = negative - 1, present - positive, 0.0
            for _ in range((negative + positive) // 2 + 1):
                if above == present or (below >= 0 and -values[below] < values[above]):
                    below, size = below - 1, -values[below]
                else:
                    above, size = above + 1, values[above]
            sizes[column] = np.log(size)
        factors[column] = sizes[column] - np.nanmean(earlier_sizes[column])
    return missing, quantiles, sizes, factors


@compiled(error_model="numpy")
def _distances(now: Array, earlier: Array) -> Array:
    """Kolmogorov and Smirnov's, for each column's two samples. NaN is no value."""
    distances = np.zeros(len(now))
    for column in range(len(now)):
        for value in now[column]:
            (below, up_to), (was_below, was_up_to) = _shares(now[column], value), _shares(earlier[column], value)
            distance = max(abs(below - was_below), abs(up_to - was_up_to))
            if distance > distances[column]:
                distances[column] = distance
    return distances


@compiled(allocates=False, error_model="numpy")
def _shares(sample: Array, value: float) -> tuple[float, float]:
    below = up_to = count = 0
    for place in range(len(sample)):
        below, up_to, count = (
            below + (sample[place] < value),
            up_to + (sample[place] <= value),
            count + (sample[place] == sample[place]),
        )
    return below / count, up_to / count


def _shift(kind: int, factor: float, now: Array, earlier: Array) -> str:
    (low, high), (was_low, was_high) = (np.nanquantile(own, [0.1, 0.9]).tolist() for own in (now, earlier))
    text = f"most values are from {low:.4g} to {high:.4g}, and were from {was_low:.4g} to {was_high:.4g}"
    if kind != _UNIT and max(abs(low - was_low), abs(high - was_high)) <= (was_high - was_low) / 4:
        now, earlier = (np.sort(own[~np.isnan(own)]) for own in (now, earlier))
        edges = np.union1d(now, earlier)
        shares, were = (own.searchsorted(edges, "right") / len(own) for own in (now, earlier))
        at = np.abs(shares - were).argmax()  # the range has hardly moved, so say where the values within it have
        text = f"{shares[at]:.0%} of its values are at most {edges[at]:.6g}, and {were[at]:.0%} were"
    if kind == _UNIT:
        return f"is {float(f'{factor:.2g}'):g} times its usual size, as if its unit had changed: {text}"
    return f"has shifted: {text}"
