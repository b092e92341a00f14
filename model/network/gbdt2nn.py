"""GBDT2NN: one small network per tree group, all evaluated as one batched product.

It is the branch of DeepGBM that is distilled from the teacher's trees, in torch for offline training. A group's
network N(x) reads the features that its trees use most, and gives an embedding of the leaves that the row would reach.
"""

import itertools

import torch
from torch import Tensor, nn

from ..settings import ModelSettings

_LARGEST_Z_SCORE = 5.0  # standard deviations, at which a standardised input is clipped so that no outlier rules


class InputEncoding(nn.Module):
    """Each feature becomes clipped linear ramps and a flag for a missing value.

    Ramps between quantiles are the piecewise-linear encoding; one wide ramp is standardisation.
    """

    centres: Tensor  # [features, ramps]
    slopes: Tensor  # [features, ramps]
    limit: Tensor  # [1]: a ramp is (value - centre) * slope, clipped to this size

    def __init__(self, features: int, pieces: int) -> None:
        """`pieces` is the number of ramps for each feature, or 0 to standardise it."""
        super().__init__()
        ramps = max(pieces, 1)
        self.register_buffer("limit", torch.tensor([1.0 if pieces else _LARGEST_Z_SCORE]))
        self.register_buffer("centres", torch.zeros(features, ramps))
        self.register_buffer("slopes", torch.zeros(features, ramps))
        self.width = ramps + 1  # values for each feature

    def forward(self, dense: Tensor, chosen: Tensor) -> Tensor:
        """Encode each group's features: [n, features] and their numbers [groups, chosen] -> [groups, n, inputs]."""
        values = dense[:, chosen].transpose(0, 1).unsqueeze(2).contiguous()  # [groups, n, 1, chosen]
        centres = self.centres[chosen].mT.unsqueeze(1).contiguous()  # [groups, 1, ramps, chosen]
        slopes = self.slopes[chosen].mT.unsqueeze(1).contiguous()
        limit = float(self.limit)
        ramps = (values - centres).mul_(slopes).clamp_(-limit, limit).nan_to_num_(0.0)
        return torch.cat([ramps, values.isnan().float()], dim=2).flatten(2)


class GroupedLinear(nn.Module):
    """An independent linear layer for each group."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups, 1, outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        """[groups, n, inputs] -> [groups, n, outputs]"""
        return torch.baddbmm(self.bias, inputs, self.weight)


class GroupedLayers(nn.ModuleList):
    """Grouped linear layers with ReLU between them."""

    def __init__(self, groups: int, sizes: list[int]) -> None:
        super().__init__(GroupedLinear(groups, *pair) for pair in itertools.pairwise(sizes))

    def forward(self, hidden: Tensor) -> Tensor:
        for depth, layer in enumerate(self):
            hidden = layer(hidden.relu() if depth else hidden)
        return hidden


class GBDT2NN(nn.Module):
    """y(x) = sum over groups j of w_j . N_j(x[features_j]) + w0_j"""

    feature_index: Tensor  # [groups, features per group]
    group_outputs: Tensor  # [groups, outputs], one-hot: the class that a group's trees belong to

    def __init__(self, features: int, groups: int, outputs: int, settings: ModelSettings) -> None:
        super().__init__()
        chosen = min(features, settings.group_features)
        self.encoding = InputEncoding(features, settings.input_pieces)
        self.register_buffer("feature_index", torch.zeros(groups, chosen, dtype=torch.int64))
        self.register_buffer("group_outputs", torch.zeros(groups, outputs))
        sizes = [chosen * self.encoding.width, *settings.group_layers, settings.leaf_embedding_size]
        self.layers = GroupedLayers(groups, sizes)
        self.readout = GroupedLinear(groups, settings.leaf_embedding_size, 1)

    def embed(self, dense: Tensor) -> Tensor:
        """Each group's embedding N(x): [n, features] -> [groups, n, leaf embedding]"""
        return self.layers(self.encoding(dense, self.feature_index))

    def read_out(self, embedded: Tensor) -> Tensor:
        """Score each group's embedding, and add the scores by class: [groups, n, leaf embedding] -> [n, outputs]."""
        return self.readout(embedded).squeeze(2).T @ self.group_outputs

    def forward(self, dense: Tensor) -> Tensor:
        return self.read_out(self.embed(dense))
