"""Rows that were decoded for one bootstrap's model, as another's sees them."""

import math

import numpy as np

from ...model.arrays import Array
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features import encoders_of
from ...model.features.decoding import RowDecoder


def carried_over(rows: Rows, old: Schema, new: Schema) -> Rows:
    """A column that is new to the rows is missing."""
    carried = RowDecoder(new).blank(len(rows))
    for encoder in encoders_of(new):
        places = {name: index for index, name in enumerate(encoder.columns(old) or ())}
        for index, name in enumerate(encoder.columns(new) or ()):
            if name in places:
                given, wanted = getattr(rows, encoder.array)[:, places[name]], getattr(carried, encoder.array)[:, index]
                shared = tuple(map(slice, np.minimum(given.shape, wanted.shape)))  # the room for tokens may differ
                wanted[shared] = given[shared]
    if old.keys and new.keys and old.time == new.time:
        carried.times = rows.times
    if new.candidates and old.candidates:
        carried.choices = rows.choices
    if new.exposure and old.exposure == new.exposure:
        carried.exposures = rows.exposures
    return carried.replace(labels=carried_labels(rows.labels, old, new), weights=rows.weights, baselines=rows.baselines)


def carried_labels(labels: Array, old: Schema, new: Schema) -> Array:
    if bool(old.classes) != bool(new.classes) or not set(old.classes) <= set(new.classes):
        raise DeepGBMError("events are waiting to be learned, and the other model lacks their task or classes")
    if not old.classes:
        return labels
    places = np.array([*map(new.classes.index, old.classes), math.nan])
    return places[np.nan_to_num(labels, nan=-1).astype(int)]
