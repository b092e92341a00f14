"""The fields that say how a candidate came to be shown. They are logged with its event, and are never features.

A request offers candidates, and the model chooses some and gives each a position, or slot, from 1. A choice's value is
what --value makes of its prediction, such as the expected revenue.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ..arrays import Array
from . import columns, values
from .columns import Column, Reasons

# The fields of a request.
CANDIDATES = "candidates"
ID = "id"  # for a model without --id

# The fields that are logged with a chosen candidate.
REQUEST_ID = "choice_id"
REQUEST = "choice_request"  # the whole request, in the first of its events
MODEL_VERSION = "choice_model_version"
PROPENSITY = "propensity"
SLOT = "choice_position"
INDEX = "choice_index"  # among the logged candidates
POSITION_COLUMN = "choice_position_column"  # the name of the column of --position
NUMBERS = "choice_count", "choice_prediction", "choice_explored", "choice_value", "choice_value_slope"
GROUP_FIELDS = "choice_holdout", "choice_control", "choice_bucket"  # only with --holdout
COLUMNS = REQUEST_ID, REQUEST, MODEL_VERSION, PROPENSITY, SLOT, INDEX, POSITION_COLUMN, *NUMBERS, *GROUP_FIELDS

REPORT = "position", "shown"  # the fields by which a caller says what it really showed

# The columns of `Rows.choices`, which begin with `NUMBERS`. All but the last are NaN for an event that was no choice.
COUNT, PREDICTION, EXPLORED, VALUE, VALUE_SLOPE, REQUEST_HASH, POSITION = range(7)
# The columns of `Rows.groups`, which are `GROUP_FIELDS`: the control group's share, 1 if the request was in that group,
# and the bucket into which its id or its customer was hashed.
SHARE, CONTROL, BUCKET = range(3)
BUCKETS = 1024  # more give the uplift a steadier standard error, and make each version larger
MOST_SLOTS = 100  # in an answer; the work of ranking grows with them
_HASH_BITS = 52  # which a float holds exactly


def decode_choices(count: int, column: Callable[[str], Column], position: str | None, faults: Reasons) -> Array:
    """`Rows.choices` [count, 7], from the raw values that `column(name)` gives. A bad position is a fault.

    `position` names the column of --position, if the model has one.
    """
    decoded = np.empty((count, POSITION + 1))
    for place, name in enumerate(NUMBERS):
        decoded[:, place] = columns.numbers(column(name), name, {})
    decoded[:, REQUEST_HASH] = np.nan
    logged = ~np.isnan(decoded[:, COUNT])
    if logged.any():
        hashes = values.id_hashes([*column(REQUEST_ID)], repr) >> np.uint64(64 - _HASH_BITS)
        decoded[logged, REQUEST_HASH] = hashes[logged]
    name = position or SLOT
    slots = np.asarray(columns.numbers(column(name), name, faults))
    decoded[:, POSITION] = slots
    is_fraction = (slots != np.floor(slots)) & ~np.isnan(slots)
    for row in np.flatnonzero((slots < 1) | is_fraction).tolist():
        faults.setdefault(row, f"field {name!r} is not a position, which counts from 1: {slots[row]:g}")
    return decoded


def decode_groups(count: int, column: Callable[[str], Column]) -> Array:
    """`Rows.groups` [count, 3], from the raw values that `column(name)` gives. It is NaN without a control group."""
    decoded = np.full((count, len(GROUP_FIELDS)), np.nan)
    for place, name in enumerate(GROUP_FIELDS):
        decoded[:, place] = columns.numbers(column(name), name, {})
        if np.isnan(decoded[:, SHARE]).all():
            break
    return decoded


def is_logged(fields: Mapping[str, object]) -> bool:
    """Whether this is the event of a chosen candidate."""
    return NUMBERS[COUNT] in fields


def reported_slots(positions: Array, shown: Array) -> Array:
    """The slots [n] that callers report in the fields of `REPORT`: 0 for not shown, and NaN where they say nothing."""
    is_position = (positions >= 1) & (positions % 1 == 0)
    return np.where(shown == 0, 0, np.where(is_position, positions, np.nan))


def gains(choices: Array, labels: Array) -> Array:
    """What each choice gained [n]: its value, taken as linear in the prediction, with its label in place of that."""
    return choices[:, VALUE] + choices[:, VALUE_SLOPE] * (labels - choices[:, PREDICTION])
