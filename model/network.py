"""DeepGBM (Ke et al., KDD 2019) and its losses."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .catnn import CatNN
from .gbdt2nn import GBDT2NN
from .schema import TaskName
from .settings import ModelSettings


@dataclass(frozen=True)
class NetworkShape:
    features: int  # dense features, for GBDT2NN
    fields: int  # slots per row, for CatNN
    groups: int
    outputs: int


class DeepGBM(nn.Module):
    """score = w1 * GBDT2NN(x) + w2 * CatNN(x)"""

    def __init__(self, shape: NetworkShape, settings: ModelSettings) -> None:
        super().__init__()
        self.shape = shape
        self.gbdt2nn = GBDT2NN(shape.features, shape.groups, shape.outputs, settings)
        self.catnn = CatNN(shape.fields, shape.outputs, settings)
        self.w1 = nn.Parameter(torch.ones(1))
        self.w2 = nn.Parameter(torch.ones(1))

    def forward(self, dense: Tensor, looked_up: Tensor) -> tuple[Tensor, Tensor]:
        """The scores [n, outputs], and N(x) for the embedding loss."""
        embedded = self.gbdt2nn.embed(dense)
        return self.w1 * self.gbdt2nn.read_out(embedded) + self.w2 * self.catnn(looked_up), embedded


def task_loss(task: TaskName, scores: Tensor, targets: Tensor) -> Tensor:
    """The mean over rows. It is all of the online loss."""
    if task == "binary":
        return functional.binary_cross_entropy_with_logits(scores, targets)
    if task == "multiclass":
        return functional.cross_entropy(scores, targets)
    return functional.mse_loss(scores, targets)


def embedding_loss(embedded: Tensor, leaf_embeddings: Tensor) -> Tensor:
    """The sum over groups of MSE(N(x), G), both [groups, n, leaf embedding]."""
    return (embedded - leaf_embeddings).square().mean(dim=(1, 2)).sum()


def offline_loss(task: Tensor, embedding: Tensor, alpha: float, beta: float) -> Tensor:
    return alpha * task + beta * embedding
