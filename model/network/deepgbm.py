"""DeepGBM (Ke et al., KDD 2019) and its losses, in torch for offline training.

GBDT2NN is distilled from groups of trees: a group's network N(x) learns G, an embedding of the leaves that a row
reaches. CatNN reads the categories' embeddings. Losses are sums over rows, which workers can add up.
"""

import torch
from torch import Tensor, nn

from ..arrays import State, nest
from ..losses import Loss
from .catnn import CatNN
from .gbdt2nn import GBDT2NN


class DeepGBM(nn.Module):
    """score = w1 * GBDT2NN(x) + w2 * CatNN(x). An ablation leaves a branch out."""

    def __init__(self, gbdt2nn: GBDT2NN | None, catnn: CatNN | None) -> None:
        super().__init__()
        self.gbdt2nn = gbdt2nn
        self.catnn = catnn
        self.w1 = nn.Parameter(torch.ones(1))
        self.w2 = nn.Parameter(torch.ones(1))

    def forward(self, dense: Tensor, looked_up: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores [n, outputs], and N(x) for the embedding loss."""
        scores = dense.new_zeros(())
        embedded = None
        if self.gbdt2nn:
            embedded = self.gbdt2nn.embed(dense)
            scores = scores + self.w1 * self.gbdt2nn.read_out(embedded)
        if self.catnn:
            scores = scores + self.w2 * self.catnn(dense, looked_up)
        return scores, embedded

    def export(self) -> State:
        """The state of a `Student` that computes the same."""
        return nest(
            weights={name: tensor.numpy(force=True) for name, tensor in self.named_parameters()},
            constants={name: tensor.numpy(force=True) for name, tensor in self.named_buffers()},
        )


def task_loss(loss: Loss, scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the rows' losses on their labels. Online, the network minimises this alone."""
    return weights @ loss.torch_losses(scores, targets)


def embedding_loss(embedded: Tensor, leaf_embeddings: Tensor) -> Tensor:
    """The sum over groups of MSE(N(x), G), both [groups, n, leaf embedding]."""
    return (embedded - leaf_embeddings).square().mean(dim=2).sum()


def offline_loss(task: Tensor, embedding: Tensor, alpha: float, beta: float) -> Tensor:
    """The paper's loss for joint training: a weighted sum of the task loss and the embedding loss."""
    return alpha * task + beta * embedding
