"""How far the latest events are from the table that the model was made from."""

import numpy as np

from ..model.data.schema import Rows
from ..model.model import Model

_FEWEST_ROWS = 500  # with fewer, chance alone would look like drift
_FLOOR = 1e-3


def feature_drift(model: Model, rows: Rows) -> dict[str, float]:
    """Each column's population stability index. Above 0.25 is usually called a large shift."""
    if len(rows) < _FEWEST_ROWS:
        return {}
    now, then = model.features.shares(rows) + _FLOOR, model.features.table_shares + _FLOOR
    indices = ((now - then) * np.log(now / then)).sum(axis=1).tolist()
    # The hour and the weekday come last and are left out: a short window never covers them evenly.
    return dict(zip(model.schema.numeric + model.schema.categorical, indices, strict=False))
