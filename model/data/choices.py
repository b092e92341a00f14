"""The fields that say how a candidate came to be shown. They are logged with its event, and are never features."""

from collections.abc import Callable, Mapping

import numpy as np

from ..arrays import Array
from . import columns, values
from .columns import Column, Reasons

CANDIDATES, ID = "candidates", "id"  # the fields of a request. The second is for a model without --id
REQUEST_ID, REQUEST, MODEL_VERSION = "choice_id", "choice_request", "choice_model_version"
PROPENSITY, SLOT = "propensity", "choice_position"
INDEX, POSITION_COLUMN = "choice_index", "choice_position_column"  # among the logged candidates; and --position
REPORT = "position", "shown"  # the fields by which a caller says what it really showed
NUMBERS = "choice_count", "choice_prediction", "choice_explored", "choice_value", "choice_value_slope"
COLUMNS = REQUEST_ID, REQUEST, MODEL_VERSION, PROPENSITY, SLOT, INDEX, POSITION_COLUMN, *NUMBERS
# The columns of `Rows.choices`. All but the last are NaN for an event that was not logged as a choice.
COUNT, PREDICTION, EXPLORED, VALUE, VALUE_SLOPE, REQUEST_HASH, POSITION = range(7)
MOST_SLOTS = 100
_HASH_BITS = 52  # which a float holds


def decode_choices(count: int, column: Callable[[str], Column], position: str | None, faults: Reasons) -> Array:
    found = np.empty((count, POSITION + 1))
    for place, name in enumerate(NUMBERS):
        found[:, place] = columns.numbers(column(name), name, {})
    found[:, REQUEST_HASH] = np.nan
    if (logged := ~np.isnan(found[:, COUNT])).any():
        hashes = values.id_hashes([*column(REQUEST_ID)], repr) >> np.uint64(64 - _HASH_BITS)
        found[logged, REQUEST_HASH] = hashes[logged]
    slots = found[:, POSITION] = np.asarray(columns.numbers(column(name := position or SLOT), name, faults))
    for row in np.flatnonzero((slots < 1) | (slots != np.floor(slots)) & ~np.isnan(slots)).tolist():
        faults.setdefault(row, f"field {name!r} is not a position, which counts from 1: {slots[row]:g}")
    return found


def is_logged(fields: Mapping[str, object]) -> bool:
    """Whether this is the event of a chosen candidate."""
    return NUMBERS[COUNT] in fields


def reported_slots(positions: Array, shown: Array) -> Array:
    """From the fields of `REPORT`: 0 for a candidate that was not shown, and NaN where they say nothing."""
    return np.where(shown == 0, 0, np.where((positions >= 1) & (positions % 1 == 0), positions, np.nan))


def gains(choices: Array, labels: Array) -> Array:
    """Each event's value, with its label in place of the prediction."""
    return choices[:, VALUE] + choices[:, VALUE_SLOPE] * (labels - choices[:, PREDICTION])
