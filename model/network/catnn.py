"""CatNN: a factorisation machine plus a deep network, over the same embeddings.

It is the branch of DeepGBM for categories and buckets, in torch for offline training. A field is one such column.
Unlike the paper's, the deep network may read the dense features too, so that ids and numbers meet in it.
"""

import torch
from torch import Tensor, nn

from ..settings import ModelSettings
from .gbdt2nn import GroupedLayers, InputEncoding


class CatNN(nn.Module):
    """It reads the dense features, and the looked-up rows: for each field, linear weights and then the embedding."""

    def __init__(self, fields: int, features: int, outputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.encoding = InputEncoding(features, pieces=0) if settings.deep_features else None
        self.split = [outputs, settings.embedding_size]
        self.bias = nn.Parameter(torch.zeros(outputs))
        # Softmax cancels a term that all classes share, so each class weighs the inner product's terms.
        self.class_weights = nn.Parameter(torch.randn(settings.embedding_size, outputs)) if outputs > 1 else None
        deep_inputs = fields * settings.embedding_size
        if self.encoding:
            deep_inputs += features * self.encoding.width
        self.deep = GroupedLayers(1, [deep_inputs, *settings.deep_layers, outputs])
        for parameter in self.deep[-1].parameters():
            nn.init.zeros_(parameter)  # the joint model then starts as the distilled teacher

    def fm(self, linear: Tensor, embeddings: Tensor) -> Tensor:
        """The factorisation machine's scores [n, outputs].

        They are w0 + sum_i w_i + sum_{i<j} <v_i, v_j>, the pairs in linear time as ((sum v)^2 - sum v^2) / 2.
        """
        pairs = (embeddings.sum(1).square() - embeddings.square().sum(1)) / 2  # [n, embedding]
        interaction = pairs.sum(1, keepdim=True) if self.class_weights is None else pairs @ self.class_weights
        return self.bias + linear.sum(1) + interaction

    def forward(self, dense: Tensor, looked_up: Tensor) -> Tensor:
        """The scores [n, outputs], for `dense` [n, features] and `looked_up` [n, fields, outputs + embedding]."""
        linear, embeddings = looked_up.split(self.split, dim=2)
        embeddings = embeddings.contiguous()
        deep_inputs = embeddings.flatten(1)[None]  # as one group
        if self.encoding:
            all_features = torch.arange(dense.shape[1], device=dense.device)[None]
            deep_inputs = torch.cat([deep_inputs, self.encoding(dense, all_features)], dim=2)
        return self.fm(linear, embeddings) + self.deep(deep_inputs)[0]
