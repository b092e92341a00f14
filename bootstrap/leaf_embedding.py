"""The leaf embedding (Ke et al., KDD 2019): for each group of trees, a dense vector G of the leaves that a row reaches.

G is a linear layer on the one-hot leaves, trained so that a readout w . G + w0 gives the sum of the leaves' values.
GBDT2NN then learns to imitate G. `dense` is always float32 [n, features].
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from ..model.arrays import Array
from ..model.network.descent import Descent
from ..model.network.gbdt2nn import GroupedLinear
from ..model.parts.forest import Forest
from .groups import TreeGroups
from .workers import Optimizer, Workers

_DESCENT = Descent(
    "adamw", 0.01, "inverse-time", decay=0.03, offset=1.0
)  # the rate halves in 33 steps, as there are few
_FIRST_SPREAD = 1e-3  # a standard deviation. A small start keeps noise, which GBDT2NN would have to imitate, out of G
_ROWS_FOR_BIAS = 4096  # about; enough for a mean, from which the readout starts


class LeafEmbedding(nn.Module):
    """Multiplying one-hot leaves by a matrix adds up one of its rows for each tree, so that is how it is done."""

    def __init__(self, teacher: Forest, groups: TreeGroups, size: int) -> None:
        """`size` is the length of G."""
        super().__init__()
        self._teacher = teacher
        self._trees_by_group = np.argsort(groups.of_tree, kind="stable")
        self._group_starts = np.searchsorted(groups.of_tree[self._trees_by_group], np.arange(len(groups)))
        self.rows = nn.Parameter(torch.randn(len(teacher.values), size) * _FIRST_SPREAD)  # one for each node
        self.readout = GroupedLinear(len(groups), size, 1)

    def leaves(self, dense: Array) -> Array:
        """[n, trees]: the leaf that each row reaches in each tree, with each group's trees side by side."""
        return np.ascontiguousarray(self._teacher.leaves(dense)[self._trees_by_group].T, np.int64)

    def group_values(self, leaves: Array) -> Tensor:
        """[groups, n, 1]: for each group, the sum of the values of a row's `leaves`."""
        sums = np.add.reduceat(self._teacher.values[leaves], self._group_starts, axis=1)
        return torch.from_numpy(sums.T[:, :, None]).to(self.rows)

    def forward(self, leaves: Array) -> Tensor:
        """G [groups, n, size]: for each group, the sum of the embeddings of a row's `leaves` [n, trees]."""
        count, trees = leaves.shape
        # A bag is one row's leaves in one group.
        bag_starts = (np.arange(count)[:, None] * trees + self._group_starts).ravel()
        indices = torch.from_numpy(leaves.ravel()).to(self.rows.device)
        offsets = torch.from_numpy(bag_starts).to(self.rows.device)
        bags = nn.functional.embedding_bag(indices, self.rows, offsets, mode="sum")
        return bags.view(count, len(self._group_starts), -1).transpose(0, 1)

    def loss(self, leaves: Array) -> Tensor:
        """The squared error of w . G + w0 against the group's leaf values, summed over groups and rows."""
        return (self.readout(self(leaves)) - self.group_values(leaves)).square().sum()

    def fit(self, dense: Array, batches: Iterable[Array], workers: Workers) -> None:
        """Start the readout at each group's mean on `dense`, train on `batches` of such rows, and then freeze."""
        sample = dense[:: max(1, len(dense) // _ROWS_FOR_BIAS)]
        with torch.no_grad():
            self.readout.bias.copy_(self.group_values(self.leaves(sample)).mean(1, keepdim=True))
        optimizer = Optimizer(self.parameters(), _DESCENT, workers)
        for batch in batches:
            optimizer.step(batch, lambda rows: self.loss(self.leaves(rows)))
        self.requires_grad_(False)

    def targets(self, dense: Array) -> Tensor:
        """G [groups, n, size] for these rows: what GBDT2NN is to give for them."""
        return self(self.leaves(dense))
