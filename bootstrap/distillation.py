"""Distillation of the LightGBM teacher into the network GBDT2NN (Ke et al., "DeepGBM", KDD 2019).

The trees are put in groups, and the leaves that a row reaches in a group are embedded as a vector G. For each group,
a network N then learns to give G from the features alone. `dense` is always float32 [rows, features].
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.arrays import Array
from ..model.network.backprop import fit_ramps
from ..model.network.deepgbm import embedding_loss
from ..model.network.descent import Descent
from ..model.network.gbdt2nn import GBDT2NN, InputEncoding
from ..model.parts.forest import Forest
from ..model.settings import ModelSettings
from .groups import TreeGroups, group_trees
from .leaf_embedding import LeafEmbedding
from .report import Observer
from .workers import Optimizer, Workers

_BATCH_ROWS = 256  # more give a steadier gradient, and each step costs more
_MIN_STEPS = 80  # however small the table. They are most of what a small bootstrap costs
_SQUARED_ROWS_PER_STEP = 40_000  # a small table has little to teach: 2,000 rows get 100 steps, and 10,000 get 2,500
_STEPS_PER_EMBEDDING_STEP = 6  # the leaf embedding is one linear layer, and so needs fewer steps than the networks
_FIRST_RATE = 0.005  # of AdamW, falling linearly to 0. A higher one learns sooner, and less steadily
_SWAPPED_SHARE = 0.3  # of a row's features. More cover more of the space, and spend more steps on unlikely rows
_ROWS_TO_FIT_ENCODING = 100_000  # about; more would only refine the quantiles


class Distilled(NamedTuple):
    network: GBDT2NN
    leaf_embedding: LeafEmbedding  # what it imitates, which joint training holds it to


def distil(
    teacher: Forest,
    dense: Array,
    outputs: int,
    settings: ModelSettings,
    random: np.random.Generator,
    observer: Observer,
    workers: Workers,
) -> Distilled:
    """Group the teacher's trees, embed their leaves, and fit GBDT2NN to that embedding, on rows drawn from `dense`."""
    feature_count = dense.shape[1]
    steps = min(settings.distill_steps, max(_MIN_STEPS, len(dense) ** 2 // _SQUARED_ROWS_PER_STEP))
    embedding_steps = max(_MIN_STEPS, steps // _STEPS_PER_EMBEDDING_STEP)

    def batches(title: str, count: int) -> Iterator[Array]:
        return observer.track(title, (_scrambled_batch(dense, random) for _ in range(count)), count)

    groups = group_trees(teacher, settings.groups, feature_count, settings.group_features)
    leaf_embedding = LeafEmbedding(teacher, groups, settings.leaf_embedding_size).to(workers.device)
    leaf_embedding.fit(dense, batches("Leaf embedding", embedding_steps), workers)

    network = GBDT2NN(feature_count, len(groups), outputs, settings)
    fit_encoding(network.encoding, dense, settings.input_pieces)
    network.to(workers.device)
    _fit_network(network, groups, leaf_embedding, batches("Distillation", steps), steps, workers)
    return Distilled(network, leaf_embedding)


def fit_encoding(encoding: InputEncoding, dense: Array, pieces: int) -> None:
    """Fit each feature's piecewise linear encoding to a sample of its values. `encoding` must still be on the CPU."""
    stride = max(1, len(dense) // _ROWS_TO_FIT_ENCODING)
    for feature, values in enumerate(dense[::stride].T):
        fit_ramps(encoding.centres[feature].numpy(), encoding.slopes[feature].numpy(), values, pieces)


def _scrambled_batch(dense: Array, random: np.random.Generator) -> Array:
    """Random rows of `dense`, with some features taken from other rows.

    The teacher can label any row. Without the swaps, the network would lean on features that only happen to move
    together in the table, and part from the teacher as soon as they no longer do.
    """
    rows = dense[random.integers(len(dense), size=_BATCH_ROWS)]
    others = dense[random.integers(len(dense), size=_BATCH_ROWS)]
    swapped = random.random(rows.shape, np.float32) < _SWAPPED_SHARE
    return np.where(swapped, others, rows)


def _fit_network(
    network: GBDT2NN,
    groups: TreeGroups,
    embedding: LeafEmbedding,
    batches: Iterable[Array],
    steps: int,
    workers: Workers,
) -> None:
    """Fit N(x) to G, with one of `steps` for each batch of dense rows.

    The readout, which turns G into a score, is copied from the leaf embedding and is not trained here.
    """
    network.feature_index.copy_(torch.from_numpy(groups.features.copy()))
    network.group_outputs[np.arange(len(groups)), groups.outputs] = 1
    network.readout.load_state_dict(embedding.readout.state_dict())

    def loss(rows: Array) -> Tensor:
        return embedding_loss(network.embed(workers.tensor(rows)), embedding.targets(rows))

    optimizer = Optimizer(network.layers.parameters(), Descent("adamw", _FIRST_RATE), workers)
    for step, batch in enumerate(batches):
        optimizer.step(batch, loss, rate_factor=1 - step / steps)
