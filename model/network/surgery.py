"""The network's weights for other columns and classes. What is added has no effect at first, and can be learned.

The arrays have the names and shapes of the torch modules in `gbdt2nn.py` and `catnn.py`. A `ColumnMap` gives the old
place of each new feature and field, or ADDED.
"""

import numpy as np

from ..arrays import State, nest, section
from ..column_map import ADDED, UNSEEN_SCORE, ColumnMap, destinations, taken

# The standard deviation of the weights on an added field's embedding. That starts at 0, so with weights of 0 the deep
# network would give neither a gradient.
_FIRST_SPREAD = 0.05


def with_columns(state: State, columns: ColumnMap) -> State:
    """A `Student`'s state for the new columns. Its optimiser starts anew."""
    weights = section(state, "weights")
    constants = section(state, "constants")
    if constants:
        _change_gbdt2nn(weights, constants, columns)
    if "catnn.bias" in weights:
        _change_catnn(weights, columns)
    return nest(weights=weights, constants=constants)


def _change_gbdt2nn(weights: State, constants: State, columns: ColumnMap) -> None:
    """Edit GBDT2NN's arrays so that every group ignores the dropped features, and also reads the added ones.

    The added features' ramps are flat until their first values have come.
    """
    feature_index = destinations(columns.features, constants["gbdt2nn.feature_index"])  # -1 if dropped
    groups, chosen = feature_index.shape
    added = np.flatnonzero(columns.features == ADDED)

    first_layer = weights["gbdt2nn.layers.0.weight"]
    units = first_layer.shape[2]
    by_feature = first_layer.reshape(groups, -1, chosen, units)  # [groups, encoded values, features, units]
    by_feature = np.where((feature_index >= 0)[:, None, :, None], by_feature, 0)
    by_feature = np.pad(by_feature, ((0, 0), (0, 0), (0, len(added)), (0, 0)))
    weights["gbdt2nn.layers.0.weight"] = by_feature.reshape(groups, -1, units)

    constants["gbdt2nn.feature_index"] = np.hstack([feature_index.clip(0), np.tile(added, (groups, 1))])
    for name in ("gbdt2nn.encoding.centres", "gbdt2nn.encoding.slopes"):
        constants[name] = taken(constants[name], columns.features)
    constants["gbdt2nn.group_outputs"] = columns.with_classes(constants["gbdt2nn.group_outputs"], columns.outputs)


def _change_catnn(weights: State, columns: ColumnMap) -> None:
    """Edit CatNN's weights: its first layer follows the fields, and its outputs follow the classes."""
    settings = columns.new.settings
    first_layer = weights["catnn.deep.0.weight"]
    units = first_layer.shape[2]
    by_field = taken(first_layer.reshape(-1, settings.embedding_size, units), columns.fields)
    is_added = columns.fields == ADDED
    by_field[is_added] = np.random.default_rng(settings.seed).normal(0, _FIRST_SPREAD, by_field[is_added].shape)
    weights["catnn.deep.0.weight"] = by_field.reshape(1, -1, units)
    if columns.added_classes:
        last = f"catnn.deep.{len(settings.deep_layers)}"
        for name in (f"{last}.weight", f"{last}.bias", "catnn.class_weights"):
            weights[name] = columns.with_classes(weights[name], columns.outputs)
        weights["catnn.bias"] = columns.with_classes(weights["catnn.bias"], columns.outputs, fill=UNSEEN_SCORE)
