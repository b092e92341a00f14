"""Distillation: GBDT2NN learns to give the leaf embeddings from the features alone."""

from collections.abc import Iterable

import numpy as np
import torch

from ..model.arrays import Array
from ..model.descent import DenseOptimizer, Descent
from ..model.features import quantiles
from ..model.gbdt2nn import GBDT2NN, InputEncoding
from ..model.network import embedding_loss
from .groups import TreeGroups
from .leaf_embedding import LeafEmbedding

_FIRST_RATE = 0.005


def fit_encoding(encoding: InputEncoding, dense: Array, pieces: int) -> None:
    """Each ramp runs from -1 to 1 between two quantiles. With no pieces, features are standardised."""
    for index, column in enumerate(dense.T):
        present = column[~np.isnan(column)].astype(np.float64)
        if pieces:
            edges = quantiles(present, pieces)
            centres, half_widths = (edges[1:] + edges[:-1]) / 2, np.diff(edges) / 2
        elif len(present) and present.std():
            centres, half_widths = present.mean(keepdims=True), present.std(keepdims=True)
        else:
            continue
        encoding.centres[index, : len(centres)] = torch.from_numpy(centres)
        encoding.slopes[index, : len(centres)] = torch.from_numpy(1 / np.maximum(half_widths, 1e-30))


def distil(
    network: GBDT2NN, groups: TreeGroups, embedding: LeafEmbedding, dense: Array, batches: Iterable[Array], steps: int
) -> None:
    """Fit N(x) to G. The readout, w and w0, is the leaf embedding's own."""
    network.feature_index.copy_(torch.from_numpy(groups.features.copy()))
    network.group_outputs[np.arange(len(groups)), groups.outputs] = 1
    network.readout.load_state_dict(embedding.readout.state_dict())
    optimizer = DenseOptimizer(network.layers.parameters())
    for step, batch in enumerate(batches):
        rows = dense[batch]
        loss = embedding_loss(network.embed(torch.from_numpy(rows)), embedding.targets(rows))
        optimizer.minimise(loss, Descent("adamw", _FIRST_RATE * (1 - step / steps)))
