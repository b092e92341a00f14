"""Rows that were decoded for one model, as one with other columns sees them."""

import math

import numpy as np

from ...model.arrays import Array
from ...model.column_map import ADDED, sources
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.decoding import RowDecoder, carried_arrays


def carried_over(rows: Rows, old: Schema, new: Schema) -> Rows:
    """A column that is new to the rows is missing."""
    carried = RowDecoder(new).blank(len(rows)).replace(**carried_arrays(rows.state(), old, new))
    if old.keys and new.keys and _same(old, new, "time"):
        carried.times = rows.times
    if new.candidates and old.candidates:
        carried.choices = rows.choices
    if new.exposure and _same(old, new, "exposure"):
        carried.exposures = rows.exposures
    return carried.replace(labels=carried_labels(rows.labels, old, new), weights=rows.weights, baselines=rows.baselines)


def _same(old: Schema, new: Schema, role: str) -> bool:
    before, after = getattr(old, role), getattr(new, role)
    return before == after or old.first_name(before) == new.first_name(after)


def can_carry_labels(old: Schema, new: Schema) -> bool:
    return bool(old.classes) == bool(new.classes) and set(old.classes) <= set(new.classes)


def carried_labels(labels: Array, old: Schema, new: Schema) -> Array:
    places = np.append(sources(new.classes, old.classes), math.nan)
    carried = places[np.nan_to_num(labels, nan=-1).astype(int)] if old.classes else labels
    if bool(old.classes) != bool(new.classes) or (old.classes and (carried == ADDED).any()):
        raise DeepGBMError("events are waiting to be learned, and the other model lacks their task or classes")
    return carried
