"""The leaf embedding: per group, a one-layer network from one-hot leaf indices to a dense vector G."""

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

_DESCENT = Descent("adamw", 0.01, "inverse-time", a2=0.03, a3=1.0)


class LeafEmbedding(nn.Module):
    """Multiplying one-hot leaf indices by a matrix adds up one row for each tree, so that is how it is done."""

    def __init__(self, teacher: Forest, groups: TreeGroups, size: int) -> None:
        super().__init__()
        self._teacher = teacher
        self._by_group = np.argsort(groups.of_tree, kind="stable")
        self._group_starts = np.searchsorted(groups.of_tree[self._by_group], np.arange(len(groups)))
        # A small start keeps noise, which GBDT2NN would have to imitate, out of G.
        self.rows = nn.Parameter(torch.randn(len(teacher.values), size) * 1e-3)
        self.readout = GroupedLinear(len(groups), size, 1)

    def leaves(self, dense: Array) -> Array:
        """[n, trees], each group's trees side by side."""
        return np.ascontiguousarray(self._teacher.leaves(dense)[self._by_group].T, np.int64)

    def group_values(self, leaves: Array) -> Tensor:
        """[groups, n, 1]: the sum of each group's leaf values."""
        sums = np.add.reduceat(self._teacher.values[leaves], self._group_starts, axis=1)
        return torch.from_numpy(sums.T[:, :, None]).to(self.rows)

    def forward(self, leaves: Array) -> Tensor:
        """G: [groups, n, size]"""
        count, trees = leaves.shape
        starts = (np.arange(count)[:, None] * trees + self._group_starts).ravel()
        indices, offsets = (torch.from_numpy(array).to(self.rows.device) for array in (leaves.ravel(), starts))
        bags = nn.functional.embedding_bag(indices, self.rows, offsets, mode="sum")
        return bags.view(count, len(self._group_starts), -1).transpose(0, 1)

    def loss(self, leaves: Array) -> Tensor:
        """The squared error of w . G + w0 against the group's leaf values, summed over groups and rows."""
        return (self.readout(self(leaves)) - self.group_values(leaves)).square().sum()

    def fit(self, dense: Array, batches: Iterable[Array], workers: Workers) -> None:
        """Train on `batches` of rows like `dense`, then freeze."""
        sample = dense[:: max(1, len(dense) // 4096)]
        with torch.no_grad():
            self.readout.bias.copy_(self.group_values(self.leaves(sample)).mean(1, keepdim=True))
        optimizer = Optimizer(self.parameters(), _DESCENT, workers)
        for batch in batches:
            optimizer.step(batch, lambda rows: self.loss(self.leaves(rows)))
        self.requires_grad_(False)

    def targets(self, dense: Array) -> Tensor:
        return self(self.leaves(dense))
