"""Joint training: the whole network on alpha * task loss + beta * embedding losses."""

import numpy as np
import torch
from torch import Tensor

from ..model.arrays import Array
from ..model.losses import Loss
from ..model.network.deepgbm import DeepGBM, embedding_loss, offline_loss, task_loss
from ..model.network.descent import Descent
from ..model.parts.trees import Examples
from ..model.settings import ModelSettings
from .leaf_embedding import LeafEmbedding
from .workers import Optimizer, Workers


def offline_batches(count: int, settings: ModelSettings, random: np.random.Generator) -> list[Array]:
    """The rows of each update in one pass."""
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
        self._network, self._embeddings, self._leaf_embedding = network, embeddings, leaf_embedding
        self._loss = loss
        self._settings, self._workers = settings, workers
        self._optimizer = Optimizer(network.parameters(), Descent.offline(settings), workers, embeddings)

    def step(self, batch: Examples, slots: Array, passes_done: float) -> None:
        settings, tensor = self._settings, self._workers.tensor
        beta = settings.beta * settings.beta_decay**passes_done
        used, places = np.unique(slots, return_inverse=True)
        rows = self._embeddings[tensor(used)].requires_grad_()

        def loss(share: Array) -> Tensor:
            part = batch[share]
            scores, embedded = self._network(tensor(part.dense), torch.embedding(rows, tensor(places[share])))
            task = task_loss(self._loss, scores, tensor(part.targets), tensor(part.weights.astype(np.float32)))
            imitation = torch.zeros_like(task)
            if self._leaf_embedding and embedded is not None:
                imitation = embedding_loss(embedded, self._leaf_embedding.targets(part.dense))
            return offline_loss(task, imitation, settings.alpha, beta)

        self._optimizer.step(np.arange(len(batch)), loss, rows=(tensor(used), rows))
