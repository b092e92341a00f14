"""CatNN: a factorisation machine plus a deep network, over the same embeddings.

It is the branch of DeepGBM for categories and buckets, in torch for offline training. A field is one such column.
"""

import torch
from torch import Tensor, nn

from ..settings import ModelSettings
from .gbdt2nn import GroupedLayers


class CatNN(nn.Module):
    """Its input is the looked-up rows [n, fields, outputs + embedding]: linear weights, then the embedding."""

    def __init__(self, fields: int, outputs: int, settings: ModelSettings) -> None:
        super().__init__()
        self.split = [outputs, settings.embedding_size]
        self.bias = nn.Parameter(torch.zeros(outputs))
        # Softmax cancels a term that all classes share, so each class weighs the inner product's terms.
        self.class_weights = nn.Parameter(torch.randn(settings.embedding_size, outputs)) if outputs > 1 else None
        self.deep = GroupedLayers(1, [fields * settings.embedding_size, *settings.deep_layers, outputs])
        for parameter in self.deep[-1].parameters():
            nn.init.zeros_(parameter)  # the joint model then starts as the distilled teacher

    def fm(self, linear: Tensor, embeddings: Tensor) -> Tensor:
        """The factorisation machine's scores [n, outputs].

        They are w0 + sum_i w_i + sum_{i<j} <v_i, v_j>, the pairs in linear time as ((sum v)^2 - sum v^2) / 2.
        """
        pairs = (embeddings.sum(1).square() - embeddings.square().sum(1)) / 2  # [n, embedding]
        interaction = pairs.sum(1, keepdim=True) if self.class_weights is None else pairs @ self.class_weights
        return self.bias + linear.sum(1) + interaction

    def forward(self, looked_up: Tensor) -> Tensor:
        """The scores [n, outputs]: the factorisation machine's plus the deep network's."""
        linear, embeddings = looked_up.split(self.split, dim=2)
        embeddings = embeddings.contiguous()
        fm_scores = self.fm(linear, embeddings)
        as_one_group = embeddings.flatten(1)[None]
        return fm_scores + self.deep(as_one_group)[0]
