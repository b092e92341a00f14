"""How far the latest events are from the table that the model was made from."""

import numpy as np

from ...model.data.schema import Rows
from ...model.model import Model

_FEWEST_ROWS = 500  # with fewer, chance alone would look like drift
_FLOOR = 1e-3


def feature_drift(model: Model, rows: Rows) -> dict[str, float]:
    """Each column's population stability index. Above 0.25 is usually called a large shift."""
    if len(rows) < _FEWEST_ROWS:
        return {}
    indices = {}
    for (column, now), then in zip(model.layout.shares(rows).items(), model.layout.table_shares, strict=False):
        if not np.isnan(then[0]):  # else the column was added since
            indices[column] = float((now - then) @ np.log((now + _FLOOR) / (then + _FLOOR)))
    return indices
