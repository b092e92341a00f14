"""The network's weights for other columns and classes. What is added has no effect at first, and can be learned."""

import numpy as np

from ..arrays import State, nest, section
from ..column_map import ADDED, UNSEEN_SCORE, ColumnMap, destinations, taken

_FIRST_SPREAD = 0.05  # of the weights on an added field's embedding, which itself starts at 0


def with_columns(state: State, columns: ColumnMap) -> State:
    """For a `Student`, whose optimiser starts anew."""
    weights, constants = section(state, "weights"), section(state, "constants")
    if constants:
        _change_gbdt2nn(weights, constants, columns)
    if "catnn.bias" in weights:
        _change_catnn(weights, columns)
    return nest(weights=weights, constants=constants)


def _change_gbdt2nn(weights: State, constants: State, columns: ColumnMap) -> None:
    """Every group reads the added features. Their ramps are flat until their first values have come."""
    index, first = (
        destinations(columns.features, constants["gbdt2nn.feature_index"]),
        weights["gbdt2nn.layers.0.weight"],
    )
    added, (groups, chosen) = np.flatnonzero(columns.features == ADDED), index.shape
    by_feature = first.reshape(groups, -1, chosen, first.shape[2]) * (index >= 0)[:, None, :, None]
    by_feature = np.pad(by_feature, ((0, 0), (0, 0), (0, len(added)), (0, 0)))
    weights["gbdt2nn.layers.0.weight"] = by_feature.reshape(groups, -1, first.shape[2])
    constants["gbdt2nn.feature_index"] = np.hstack([index.clip(0), np.tile(added, (groups, 1))])
    for name in ("gbdt2nn.encoding.centres", "gbdt2nn.encoding.slopes"):
        constants[name] = taken(constants[name], columns.features)
    constants["gbdt2nn.group_outputs"] = columns.with_classes(constants["gbdt2nn.group_outputs"], columns.outputs)


def _change_catnn(weights: State, columns: ColumnMap) -> None:
    first, random = weights["catnn.deep.0.weight"], np.random.default_rng(columns.new.settings.seed)
    by_field = taken(first.reshape(-1, columns.new.settings.embedding_size, first.shape[2]), columns.fields)
    by_field[columns.fields == ADDED] = random.normal(0, _FIRST_SPREAD, by_field[columns.fields == ADDED].shape)
    weights["catnn.deep.0.weight"] = by_field.reshape(1, -1, first.shape[2])
    if columns.added_classes:
        last = f"catnn.deep.{len(columns.new.settings.deep_layers)}"
        for name in (f"{last}.weight", f"{last}.bias", "catnn.class_weights"):
            weights[name] = columns.with_classes(weights[name], columns.outputs)
        weights["catnn.bias"] = columns.with_classes(weights["catnn.bias"], columns.outputs, fill=UNSEEN_SCORE)
