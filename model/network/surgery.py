"""The network's weights for other columns and classes. What is added has no effect at first, and can be learned.

The arrays have the names and shapes of the torch modules in `gbdt2nn.py` and `catnn.py`. They are first carried as
`axes` says, and then `connected` to what is added.
"""

import itertools
from collections.abc import Hashable

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import NOWHERE, UNSEEN_SCORE, Added, Axes
from ..features.layout import Layout
from ..settings import ModelSettings

# The standard deviation of the weights on an added field's embedding. That starts at 0, so with weights of 0 the deep
# network would give neither a gradient.
_FIRST_SPREAD = 0.05


def axes(layout: Layout) -> dict[str, Axes]:
    """The layout of a `Student`'s state. An added feature's ramps are flat, and an added class has a low bias."""
    settings = layout.blueprint.settings
    outputs = range(layout.blueprint.task.outputs)
    encoding = dict.fromkeys(("encoding.centres", "encoding.slopes"), Axes(layout.features, "ramps"))
    gbdt2nn = encoding | {
        "feature_index": Axes("groups", "chosen features", places_in=layout.features),
        "group_outputs": Axes("groups", outputs),
    }
    catnn = {"bias": Axes(outputs, fill=UNSEEN_SCORE), "class_weights": Axes("embedding", outputs)}
    deep_inputs: list[Hashable] = list(itertools.product(layout.field_names, range(settings.embedding_size)))
    if settings.deep_features:
        deep_inputs += itertools.product(("value", "is missing"), layout.features)
    deep_axes = [deep_inputs, *["units"] * len(settings.deep_layers), outputs]
    for depth, (layer_inputs, layer_outputs) in enumerate(itertools.pairwise(deep_axes)):
        catnn[f"deep.{depth}.weight"] = Axes("one group", layer_inputs, layer_outputs)
        catnn[f"deep.{depth}.bias"] = Axes("one group", "one row", layer_outputs)
    return nest(constants=nest(gbdt2nn=gbdt2nn, catnn=encoding), weights=nest(catnn=catnn))


def connected(state: State, added: Added, settings: ModelSettings) -> State:
    """A `Student`'s carried state, whose first layers now take in what is added. Its optimiser starts anew."""
    weights = section(state, "weights")
    constants = section(state, "constants")
    if "gbdt2nn.feature_index" in constants:
        _read_added_features(weights, constants, added.features)
    if "catnn.bias" in weights:
        _draw_weights_on_fields(weights, added.fields, settings)
    return nest(weights=weights, constants=constants)


def _read_added_features(weights: State, constants: State, added: Array) -> None:
    """Edit GBDT2NN's arrays so that every group ignores the dropped features, and also reads the `added` ones."""
    feature_index = constants["gbdt2nn.feature_index"]
    groups, chosen = feature_index.shape
    is_dropped = feature_index == NOWHERE

    first_layer = weights["gbdt2nn.layers.0.weight"]
    units = first_layer.shape[2]
    by_feature = first_layer.reshape(groups, -1, chosen, units)  # [groups, encoded values, features, units]
    by_feature = np.where(is_dropped[:, None, :, None], 0, by_feature)
    by_feature = np.pad(by_feature, ((0, 0), (0, 0), (0, len(added)), (0, 0)))
    weights["gbdt2nn.layers.0.weight"] = by_feature.reshape(groups, -1, units)

    readable = np.where(is_dropped, 0, feature_index)
    constants["gbdt2nn.feature_index"] = np.hstack([readable, np.tile(added, (groups, 1))])


def _draw_weights_on_fields(weights: State, fields: Array, settings: ModelSettings) -> None:
    """Give CatNN's first layer random weights on the embeddings of these added fields."""
    first_layer = weights["catnn.deep.0.weight"].copy()
    inputs = fields[:, None] * settings.embedding_size + np.arange(settings.embedding_size)  # the embeddings come first
    first_layer[0, inputs] = np.random.default_rng(settings.seed).normal(0, _FIRST_SPREAD, first_layer[0, inputs].shape)
    weights["catnn.deep.0.weight"] = first_layer
