"""Joint training of the whole network, GBDT2NN and CatNN, on alpha * task loss + beta * embedding loss.

The embedding loss holds GBDT2NN to the teacher's leaf embedding, and fades as training goes on (Ke et al., KDD 2019).
CatNN reads a table of embeddings, in which each value of each field has a row: its slot.
"""

import numpy as np
import torch
from torch import Tensor

from ..model.arrays import Array
from ..model.examples import Examples
from ..model.losses import Loss
from ..model.network.deepgbm import DeepGBM, embedding_loss, offline_loss, task_loss
from ..model.network.descent import Descent
from ..model.settings import ModelSettings
from .leaf_embedding import LeafEmbedding
from .workers import Optimizer, UsedRows, Workers

_FIRST_EMBEDDING_SPREAD = 0.02  # a standard deviation. At 0 their products would have no gradient; more adds noise


def first_embeddings(slots: int, outputs: int, settings: ModelSettings, random: np.random.Generator) -> Array:
    """float32 [slots, outputs + embedding size]: a weight of 0 for each output, and then a small random embedding."""
    table = np.zeros((slots, outputs + settings.embedding_size), np.float32)
    table[:, outputs:] = random.normal(0, _FIRST_EMBEDDING_SPREAD, (slots, settings.embedding_size))
    return table


def offline_batches(count: int, settings: ModelSettings, random: np.random.Generator) -> list[Array]:
    """For one pass over `count` rows, the numbers of the rows of each update. A batch size of 0 means all rows."""
    order = random.permutation(count) if settings.shuffle else np.arange(count)
    size = settings.batch_size or count
    return [order[start : start + size] for start in range(0, count, size)]


class JointTraining:
    def __init__(
        self,
        network: DeepGBM,
        embeddings: Tensor,
        leaf_embedding: LeafEmbedding | None,
        loss: Loss,
        settings: ModelSettings,
        workers: Workers,
    ) -> None:
        """`network` and `embeddings` are trained in place. Without a `leaf_embedding`, only the task loss counts."""
        self._network = network
        self._embeddings = embeddings
        self._leaf_embedding = leaf_embedding
        self._loss = loss
        self._settings = settings
        self._workers = workers
        self._optimizer = Optimizer(network.parameters(), Descent.offline(settings), workers, embeddings)

    def step(self, batch: Examples, slots: Array, passes_done: float) -> None:
        """One update on `batch`, whose values have the `slots` [n, fields]. Beta decays with `passes_done`."""
        settings = self._settings
        tensor = self._workers.tensor
        beta = settings.beta * settings.beta_decay**passes_done
        # Only the embeddings that the batch uses get a gradient.
        used_slots, places_among_used = np.unique(slots, return_inverse=True)
        used = UsedRows(tensor(used_slots), self._embeddings[tensor(used_slots)].requires_grad_())

        def summed_loss(chosen: Array) -> Tensor:
            examples = batch[chosen]
            embeddings = torch.embedding(used.values, tensor(places_among_used[chosen]))
            scores, imitated_leaves = self._network(tensor(examples.dense), embeddings)
            weights = tensor(examples.weights.astype(np.float32))
            task = task_loss(self._loss, scores, tensor(examples.targets), weights)
            imitation = torch.zeros_like(task)
            if self._leaf_embedding and imitated_leaves is not None:
                imitation = embedding_loss(imitated_leaves, self._leaf_embedding.targets(examples.dense))
            return offline_loss(task, imitation, settings.alpha, beta)

        self._optimizer.step(np.arange(len(batch)), summed_loss, used_rows=used)
