"""Columns of raw values to `Rows`, for tables and events alike."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..arrays import Array
from . import values
from .schema import Rows, Schema

Column = Sequence[Any] | Array


@dataclass
class Faults:
    """Why rows are unusable, by position. The first fault of a row is kept."""

    features: dict[int, str] = field(default_factory=dict)  # cannot be predicted
    labels: dict[int, str] = field(default_factory=dict)  # can be predicted, not learned


class RowDecoder:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._hashes = [values.CategoryHashes(name) for name in schema.category_names]
        self._label = values.LabelReader(schema.classes)

    def decode(self, count: int, column: Callable[[str], Column]) -> tuple[Rows, Faults]:
        """Decode `count` rows, whose values `column(name)` gives. A faulty value becomes a missing one."""
        schema, faults = self._schema, Faults()

        numbers = np.empty((count, len(schema.numeric)), np.float64)
        for index, name in enumerate(schema.numeric):
            numbers[:, index] = _numbers(column(name), name, faults.features)
        numbers = numbers.clip(-values.LARGEST_NUMBER, values.LARGEST_NUMBER).astype(np.float32)

        raw_categories = [column(name) for name in schema.categorical]
        if schema.time:
            seconds = self.times(column(schema.time), schema.time, schema.time_format, faults.features)
            raw_categories += _hour_and_weekday(seconds)
        categories = np.empty((count, len(raw_categories)), np.uint64)
        for index, (name, raw) in enumerate(zip(schema.category_names, raw_categories, strict=True)):
            categories[:, index] = _categories(raw, self._hashes[index], name, faults.features)

        labels = self.labels(column(schema.label), faults.labels)
        weights, baselines = np.ones(count), np.full(count, np.nan)
        if schema.weight:
            given = np.array(_numbers(column(schema.weight), schema.weight, faults.labels), np.float64)
            for position in np.flatnonzero((given < 0) | (given > values.LARGEST_NUMBER)).tolist():
                faults.labels.setdefault(position, f"field {schema.weight!r} is not a weight: {given[position]}")
            labels = np.where(np.isin(np.arange(count), list(faults.labels)), np.nan, labels)
            weights = np.nan_to_num(given, nan=1.0).clip(0, values.LARGEST_NUMBER)
        if schema.baseline:  # it is only compared with, so a bad one spoils nothing
            given = np.array(_numbers(column(schema.baseline), schema.baseline, {}), np.float64)
            usable = np.abs(given - 0.5) <= (0.5 if schema.classes else values.LARGEST_NUMBER)
            baselines[usable] = given[usable]
        return Rows(numbers, categories, labels, weights, baselines), faults

    def labels(self, raw: Column, faults: dict[int, str]) -> Array:
        try:
            return self._label.all(raw)
        except (TypeError, ValueError, OverflowError):
            return np.array(_each(self._label, raw, self._schema.label, faults), np.float64)

    @staticmethod
    def times(raw: Column, name: str, time_format: str | None, faults: dict[int, str]) -> Array:
        """A time column in seconds since 1970."""
        seconds = _each(lambda value: values.epoch_seconds(value, time_format), raw, name, faults)
        return np.array(seconds, np.float64)


def _each(
    read: Callable[[Any], float], raw: Column, name: str, faults: dict[int, str], missing: float = math.nan
) -> list[float]:
    results = []
    for position, value in enumerate(raw):
        try:
            results.append(read(value))
        except ValueError as error:
            faults.setdefault(position, f"field {name!r} {error}")
            results.append(missing)
    return results


def _numbers(raw: Column, name: str, faults: dict[int, str]) -> Column:
    try:
        converted = np.asarray(raw, np.float64)
        if converted.ndim == 1:
            return converted
    except (TypeError, ValueError, OverflowError):
        pass
    return _each(values.number, raw, name, faults)


def _categories(raw: Column, hashes: values.CategoryHashes, name: str, faults: dict[int, str]) -> Array:
    try:
        return np.fromiter(map(hashes.__getitem__, raw), np.uint64, len(raw))
    except TypeError:  # a list or an object, which `spelling` names
        hashed = _each(lambda value: hashes[values.spelling(value)], raw, name, faults, hashes[None])
        return np.array(hashed, np.uint64)


def _hour_and_weekday(seconds: Array) -> list[Column]:
    hours = np.floor(seconds / 3600)
    days_since_monday = np.floor(hours / 24) + 3  # 1970 began on a Thursday
    return [(hours % 24).tolist(), (days_since_monday % 7).tolist()]
