"""Columns of raw values to `Rows`, for tables and events alike.

Each kind of column has an encoder, whose reader makes one array of `Rows`. A bad value raises nothing: its reason is
noted in `faults`, by the position of its row.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array, State
from ..axes import NOWHERE, places_of
from ..data import columns, values
from ..data.choices import decode_choices, decode_groups
from ..data.column_change import as_first_named
from ..data.columns import Column, Reasons
from ..data.reading import category_hashes, event_times, label_reader, number_reader
from ..data.schema import Rows, Schema
from ..losses import loss_of
from . import encoders_of
from .numbers import Numbers


@dataclass
class Faults:
    """Why rows cannot be used, by their positions."""

    features: Reasons = field(default_factory=dict)  # cannot be predicted
    labels: Reasons = field(default_factory=dict)  # can be predicted, not learned


class RowDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._readers = {encoder.array: encoder.reader(schema) for encoder in encoders_of(schema)}
        self._keeps_times = schema.keeps_times
        self._join_hashes = {name: category_hashes(schema, name) for name in schema.join_columns}
        self._blanks = _blank_values(schema)
        self._read_label = label_reader(schema)
        # For a label that is written as an amount, such as "$1,200".
        self._read_amounts = number_reader(schema, schema.label) if schema.label in schema.reading.amounts else None

    def decode(self, count: int, column: Callable[[str], Column]) -> tuple[Rows, Faults]:
        """Decode `count` rows, whose values `column(name)` gives. A faulty value becomes a missing one."""
        schema = self._schema
        faults = Faults()
        features = self._features(count, column, faults.features)
        labels = self._labels(column(schema.label), faults.labels)
        weights = np.ones(count)
        if schema.weight:
            weights = _weights(column(schema.weight), schema.weight, faults.labels)
            is_faulty = np.isin(np.arange(count), list(faults.labels))
            labels = np.where(is_faulty, np.nan, labels)
        baselines = np.full(count, np.nan)
        if schema.baseline:
            baselines = _baselines(column(schema.baseline), schema.baseline, are_probabilities=bool(schema.classes))
        if schema.init_score:
            refused = _refused_init_scores(column(schema.init_score), schema.init_score, schema, faults.features)
            features["numbers"][refused, schema.numeric.index(schema.init_score)] = np.nan
        if schema.exposure:
            features["exposures"] = _exposures(column(schema.exposure), schema.exposure, faults.features)
        if schema.candidates:
            features["choices"] = decode_choices(count, column, schema.position, faults.features)
            features["groups"] = decode_groups(count, column)
        return Rows(**features, labels=labels, weights=weights, baselines=baselines), faults

    def blank(self, count: int) -> Rows:
        """Rows in which every value is missing."""
        return self.decode(count, lambda name: [None] * count)[0]

    def _features(self, count: int, column: Callable[[str], Column], faults: Reasons) -> dict[str, Array]:
        """Each encoder's array, by its name in `Rows`, and the `times` and `join_keys` that feature operators need."""
        if not (self._keeps_times or self._blanks):
            return {array: read(count, column, faults) for array, read in self._readers.items()}
        arrays = {}
        ready = {name: blank.repeat(count) for name, blank in self._blanks.items()}
        if self._keeps_times and self._schema.time:
            arrays["times"] = event_times(self._schema, column(self._schema.time), faults)
            ready[self._schema.time] = arrays["times"].view(columns.Seconds)  # so that they are not parsed again
        if self._join_hashes:
            hashed = [
                columns.categories(column(name), hashes, name, faults) for name, hashes in self._join_hashes.items()
            ]
            arrays["join_keys"] = np.array(hashed, np.uint64).T

        def ready_or_raw(name: str) -> Column:
            return ready[name] if name in ready else column(name)

        return {array: read(count, ready_or_raw, faults) for array, read in self._readers.items()} | arrays

    def _labels(self, raw: Column, faults: Reasons) -> Array:
        """The labels [n] as numbers, NaN where missing. They are read one by one only if some label is bad."""
        if self._read_amounts:
            raw = self._read_amounts(raw, faults)
        try:
            if type(raw) is columns.Coded:
                return self._read_label.all(raw.values)[raw.codes]
            return self._read_label.all(raw)
        except (TypeError, ValueError, OverflowError):
            return np.array(columns.each(self._read_label, raw, self._schema.label, faults), np.float64)


def _blank_values(schema: Schema) -> dict[str, Array]:
    """For each related feature, a column of one missing value. The related sources' operator fills them in."""
    blanks: dict[str, Array] = {}
    for name in schema.related_features:
        if name in schema.categorical:
            blanks[name] = np.array([category_hashes(schema, name)[None]], np.uint64).view(columns.Hashed)
        else:
            blanks[name] = np.array([np.nan])
    return blanks


def carried_arrays(arrays: State, old: Schema, new: Schema) -> State:
    """The encoders' arrays of rows that were decoded for `old`, as `new` has them. A column new to them is missing."""
    blank = RowDecoder(new).blank(len(arrays["numbers"])).state()
    carried = {encoder.array: blank[encoder.array] for encoder in encoders_of(new)}
    old_names = as_first_named(old)  # so that a renamed column is still matched
    new_names = as_first_named(new)
    for encoder in encoders_of(new):
        old_places = places_of(encoder.columns(new_names) or (), encoder.columns(old_names) or ())
        if encoder is Numbers:  # they are not hashed, so a new bootstrap's can be had by their present names too
            old_places = np.where(old_places == NOWHERE, places_of(new.numeric, old.numeric), old_places)
        for place in np.flatnonzero(old_places != NOWHERE).tolist():
            source = arrays[encoder.array][:, old_places[place]]
            target = carried[encoder.array][:, place]
            overlap = tuple(map(slice, np.minimum(source.shape, target.shape)))  # the room for tokens may differ
            target[overlap] = source[overlap]
    return carried


def _weights(raw: Column, name: str, faults: Reasons) -> Array:
    """The rows' weights [n]. A missing one is 1, and a negative or a huge one is a fault."""
    given = np.array(columns.numbers(raw, name, faults), np.float64)
    for position in np.flatnonzero((given < 0) | (given > values.LARGEST_NUMBER)).tolist():
        faults.setdefault(position, f"field {name!r} is not a weight: {given[position]}")
    return np.nan_to_num(given, nan=1.0).clip(0, values.LARGEST_NUMBER)


def _baselines(raw: Column, name: str, are_probabilities: bool) -> Array:
    """Another model's predictions [n]. They are only compared with, so a bad one is NaN and no fault."""
    given = np.array(columns.numbers(raw, name, {}), np.float64)
    lowest, highest = (0, 1) if are_probabilities else (-values.LARGEST_NUMBER, values.LARGEST_NUMBER)
    return np.where((given >= lowest) & (given <= highest), given, np.nan)


def _refused_init_scores(raw: Column, name: str, schema: Schema, faults: Reasons) -> Array:
    """The positions of the init scores that are outside the label's range. Each is a fault; a missing one is not."""
    # Read again, since `Rows.numbers` has rounded them and clipped the infinite ones.
    given = np.array(number_reader(schema, name)(raw, faults), np.float64)
    if schema.classes:
        outside = (given < 0) | (given > 1)
        expected = "a probability from 0 to 1"
    elif loss_of(schema).log_link:
        outside = (given < 0) | np.isinf(given)
        expected = f"a finite number of 0 or more, under the {loss_of(schema).name} loss"
    else:
        outside = np.isinf(given)
        expected = "a finite number"
    refused = np.flatnonzero(outside)
    for position in refused.tolist():
        faults.setdefault(position, f"field {name!r} is not an init score, which is {expected}: {given[position]}")
    return refused


def _exposures(raw: Column, name: str, faults: Reasons) -> Array:
    """The rows' exposures [n]. One that is missing or not above 0 is a fault, and reads as 1."""
    given = np.array(columns.numbers(raw, name, faults), np.float64)
    usable = (given >= 1 / values.LARGEST_NUMBER) & (given <= values.LARGEST_NUMBER)
    for position in np.flatnonzero(~usable).tolist():
        why = "is missing" if np.isnan(given[position]) else f"is not an exposure above 0: {given[position]:g}"
        faults.setdefault(position, f"field {name!r} {why}")
    return np.where(usable, given, 1.0)
