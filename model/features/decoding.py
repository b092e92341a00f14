"""Columns of raw values to `Rows`, for tables and events alike."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array, State
from ..column_map import ADDED, sources
from ..data import columns, values
from ..data.choices import decode_choices
from ..data.column_change import as_first_named
from ..data.columns import Column, Reasons
from ..data.reading import event_times, label_reader, number_reader
from ..data.schema import Rows, Schema
from . import encoders_of
from .numbers import Numbers


@dataclass
class Faults:
    features: Reasons = field(default_factory=dict)  # cannot be predicted
    labels: Reasons = field(default_factory=dict)  # can be predicted, not learned


class RowDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._readers = {encoder.array: encoder.reader(schema) for encoder in encoders_of(schema)}
        self._label = label_reader(schema)
        self._amount = number_reader(schema, schema.label) if schema.label in schema.reading.amounts else None

    def decode(self, count: int, column: Callable[[str], Column]) -> tuple[Rows, Faults]:
        """Decode `count` rows, whose values `column(name)` gives. A faulty value becomes a missing one."""
        schema, faults = self._schema, Faults()
        features = self._features(count, column, faults.features)
        labels = self._labels(column(schema.label), faults.labels)
        weights, baselines = np.ones(count), np.full(count, np.nan)
        if schema.weight:
            given = np.array(columns.numbers(column(schema.weight), schema.weight, faults.labels), np.float64)
            for position in np.flatnonzero((given < 0) | (given > values.LARGEST_NUMBER)).tolist():
                faults.labels.setdefault(position, f"field {schema.weight!r} is not a weight: {given[position]}")
            labels = np.where(np.isin(np.arange(count), list(faults.labels)), np.nan, labels)
            weights = np.nan_to_num(given, nan=1.0).clip(0, values.LARGEST_NUMBER)
        if schema.baseline:  # it is only compared with, so a bad one spoils nothing
            given = np.array(columns.numbers(column(schema.baseline), schema.baseline, {}), np.float64)
            usable = np.abs(given - 0.5) <= (0.5 if schema.classes else values.LARGEST_NUMBER)
            baselines[usable] = given[usable]
        if schema.exposure:
            features["exposures"] = _exposures(column(schema.exposure), schema.exposure, faults.features)
        if schema.candidates:
            features["choices"] = decode_choices(count, column, schema.position, faults.features)
        return Rows(**features, labels=labels, weights=weights, baselines=baselines), faults

    def blank(self, count: int) -> Rows:
        """Rows in which every value is missing."""
        return self.decode(count, lambda name: [None] * count)[0]

    def _features(self, count: int, column: Callable[[str], Column], faults: Reasons) -> dict[str, Array]:
        schema = self._schema
        if not (schema.keys and schema.time):
            return {array: read(count, column, faults) for array, read in self._readers.items()}
        times = event_times(schema, column(schema.time), faults)

        def read_once(name: str) -> Column:
            return times.view(columns.Seconds) if name == schema.time else column(name)

        return {array: read(count, read_once, faults) for array, read in self._readers.items()} | {"times": times}

    def _labels(self, raw: Column, faults: Reasons) -> Array:
        raw = self._amount(raw, faults) if self._amount else raw
        try:
            return self._label.all(raw.values)[raw.codes] if isinstance(raw, columns.Coded) else self._label.all(raw)
        except (TypeError, ValueError, OverflowError):
            return np.array(columns.each(self._label, raw, self._schema.label, faults), np.float64)


def carried_arrays(arrays: State, old: Schema, new: Schema) -> State:
    """The encoders' arrays of rows that were decoded for `old`, as `new` has them. A column new to them is missing."""
    carried, firsts = RowDecoder(new).blank(len(arrays["numbers"])).state(), (as_first_named(old), as_first_named(new))
    for encoder in encoders_of(new):
        before, after = (encoder.columns(own) or () for own in firsts)
        places = sources(before, after)
        if encoder is Numbers:  # they are not hashed, so a new bootstrap's can be had by their present names too
            places = np.where(places == ADDED, sources(old.numeric, new.numeric), places)
        for index in np.flatnonzero(places != ADDED).tolist():
            given, wanted = arrays[encoder.array][:, places[index]], carried[encoder.array][:, index]
            shared = tuple(map(slice, np.minimum(given.shape, wanted.shape)))  # the room for tokens may differ
            wanted[shared] = given[shared]
    return {encoder.array: carried[encoder.array] for encoder in encoders_of(new)}


def _exposures(raw: Column, name: str, faults: Reasons) -> Array:
    given = np.array(columns.numbers(raw, name, faults), np.float64)
    usable = (given >= 1 / values.LARGEST_NUMBER) & (given <= values.LARGEST_NUMBER)
    for position in np.flatnonzero(~usable).tolist():
        why = "is missing" if np.isnan(given[position]) else f"is not an exposure above 0: {given[position]:g}"
        faults.setdefault(position, f"field {name!r} {why}")
    return np.where(usable, given, 1.0)
