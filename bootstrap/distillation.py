"""Distillation: GBDT2NN learns to give the leaf embeddings from the features alone."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ..model.arrays import Array
from ..model.network.backprop import fit_ramps
from ..model.network.deepgbm import embedding_loss
from ..model.network.descent import Descent
from ..model.network.gbdt2nn import GBDT2NN, InputEncoding
from .groups import TreeGroups
from .leaf_embedding import LeafEmbedding
from .workers import Optimizer, Workers

_FIRST_RATE = 0.005
_SWAPPED_SHARE = 0.3


def fit_encoding(encoding: InputEncoding, dense: Array, pieces: int) -> None:
    """While the network is still on the CPU."""
    for index, column in enumerate(dense[:: max(1, len(dense) // 100_000)].T):
        fit_ramps(encoding.centres[index].numpy(), encoding.slopes[index].numpy(), column, pieces)


def scrambled(dense: Array, count: int, random: np.random.Generator) -> Array:
    """Random rows, with some features taken from other rows.

    The teacher can label any row. Without these, the network would lean on features that only happen to move
    together in the table, and part from the teacher as soon as they no longer do.
    """
    rows = dense[random.integers(len(dense), size=count)]
    others = dense[random.integers(len(dense), size=count)]
    return np.where(random.random(rows.shape, np.float32) < _SWAPPED_SHARE, others, rows)


def distil(
    network: GBDT2NN,
    groups: TreeGroups,
    embedding: LeafEmbedding,
    batches: Iterable[Array],
    steps: int,
    workers: Workers,
) -> None:
    """Fit N(x) to G on `batches` of dense rows. The readout, w and w0, is the leaf embedding's own."""
    network.feature_index.copy_(torch.from_numpy(groups.features.copy()))
    network.group_outputs[np.arange(len(groups)), groups.outputs] = 1
    network.readout.load_state_dict(embedding.readout.state_dict())

    def loss(rows: Array) -> Tensor:
        return embedding_loss(network.embed(workers.tensor(rows)), embedding.targets(rows))

    optimizer = Optimizer(network.layers.parameters(), Descent("adamw", _FIRST_RATE), workers)
    for step, batch in enumerate(batches):
        optimizer.step(batch, loss, scale=1 - step / steps)
