"""How far the latest events are from the table that the model was made from."""

import numpy as np

from ...model.data.schema import Rows
from ...model.model import Model

_FEWEST_ROWS = 500  # with fewer, chance alone would look like drift
_SMOOTHING = 1e-3  # added to each bucket's share, so that an empty bucket has a logarithm


def feature_drift(model: Model, rows: Rows) -> dict[str, float]:
    """Each column's population stability index. Above 0.25 is usually called a large shift."""
    if len(rows) < _FEWEST_ROWS:
        return {}
    indices = {}
    related_features = model.schema.related_features
    shares_by_column = model.layout.shares(rows)
    for (column, shares), table_shares in zip(shares_by_column.items(), model.layout.table_shares, strict=False):
        if np.isnan(table_shares[0]):  # the column was added after the bootstrap
            continue
        if column in related_features:  # `rows` are as they came, without those
            continue
        log_ratios = np.log((shares + _SMOOTHING) / (table_shares + _SMOOTHING))
        indices[column] = float((shares - table_shares) @ log_ratios)
    return indices
