"""Rows that were decoded for one model, as one with other columns sees them."""

import math
from collections.abc import Callable

import numpy as np

from ...model.arrays import Array
from ...model.axes import NOWHERE, places_of
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.decoding import RowDecoder, carried_arrays
from ...model.logged import LoggedPredictions


def carried_over(rows: Rows, old: Schema, new: Schema) -> Rows:
    """Rows of the `old` schema, as the `new` one would have them. A column that is new to them is missing."""
    carried = RowDecoder(new).blank(len(rows)).replace(**carried_arrays(rows.state(), old, new))
    if new.related:  # their features are made, so what they are made from is not kept
        carried = carried.replace(join_keys=None, times=carried.times if new.keys else None)
    if old.keys and new.keys and _same_column(old, new, "time"):
        carried.times = rows.times
    if new.candidates and old.candidates:
        carried.choices = rows.choices
        carried.groups = rows.groups
    if new.exposure and _same_column(old, new, "exposure"):
        carried.exposures = rows.exposures
    return carried.replace(labels=carried_labels(rows.labels, old, new), weights=rows.weights, baselines=rows.baselines)


def predicted_anew(
    logged: LoggedPredictions, old: Schema, new: Schema, predict: Callable[[Rows], LoggedPredictions]
) -> LoggedPredictions:
    """Events that a model with the `old` schema has predicted, as the one with the `new` schema does."""
    predicted = predict(carried_over(logged, old, new))
    predicted.uniform_factors = logged.uniform_factors
    if new.classes[: len(old.classes)] == old.classes:  # then their decisions and corrections still count
        predicted.flagged = logged.flagged
        predicted.relabelled = logged.relabelled
    return predicted


def _same_column(old: Schema, new: Schema, role: str) -> bool:
    """Whether one column has this `role`, such as "time", in both schemas, even if it was renamed."""
    before = getattr(old, role)
    after = getattr(new, role)
    return before == after or old.first_name(before) == new.first_name(after)


def can_carry_labels(old: Schema, new: Schema) -> bool:
    """Whether `new` has every class of `old`, or both are regressions."""
    return bool(old.classes) == bool(new.classes) and set(old.classes) <= set(new.classes)


def carried_labels(labels: Array, old: Schema, new: Schema) -> Array:
    """The labels with their classes numbered as in the `new` schema. It raises if that lacks their task or a class."""
    carried = labels
    lacks_class = False
    if old.classes:
        new_numbers = np.append(places_of(old.classes, new.classes), math.nan)  # the last is for no label
        carried = new_numbers[np.nan_to_num(labels, nan=-1).astype(int)]
        lacks_class = (carried == NOWHERE).any()
    if lacks_class or bool(old.classes) != bool(new.classes):
        raise DeepGBMError("events are waiting to be learned, and the other model lacks their task or classes")
    return carried
