"""The DeepGBM network with its embeddings and optimiser: what gradient descent changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .arrays import Array, State, nest, section
from .descent import DenseOptimizer, Descent, Embeddings
from .network import DeepGBM, NetworkShape
from .settings import ModelSettings


@contextmanager
def one_thread() -> Iterator[None]:
    """Products this small gain nothing from threads, and one thread gives the same bits on any core count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Student:
    def __init__(self, network: DeepGBM, embeddings: Embeddings) -> None:
        self.network = network
        self.embeddings = embeddings
        self.optimizer = DenseOptimizer(network.parameters())

    def state(self, slots: int) -> State:
        return nest(
            network={name: tensor.numpy() for name, tensor in self.network.state_dict().items()},
            embeddings=self.embeddings.state(slots),
            optimizer=self.optimizer.state(),
        )

    @classmethod
    def restore(cls, state: State, shape: NetworkShape, settings: ModelSettings) -> "Student":
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
            network = DeepGBM(shape, settings)
        network.load_state_dict({name: torch.from_numpy(a) for name, a in section(state, "network").items()})
        student = cls(network, Embeddings(**section(state, "embeddings")))
        student.optimizer.restore(section(state, "optimizer"))
        return student

    def restart_optimizer(self) -> None:
        self.optimizer = DenseOptimizer(self.network.parameters())
        self.embeddings.forget_moments()

    def scores(self, dense: Array, slots: Array) -> Array:
        with torch.inference_mode():
            scores, _ = self.network(torch.from_numpy(dense), self.embeddings.look_up(slots))
        return scores.numpy().astype(np.float64)

    def step(self, dense: Array, slots: Array, loss: Callable[[Tensor, Tensor], Tensor], descent: Descent) -> None:
        """One update on `loss(scores, N(x))`."""
        looked_up = self.embeddings.look_up(slots).requires_grad_()
        value = loss(*self.network(torch.from_numpy(dense), looked_up))
        by_slot, *by_parameter = torch.autograd.grad(value, [looked_up, *self.optimizer.parameters])
        self.embeddings.step(slots, by_slot, descent.optimizer, descent.rate(self.optimizer.steps))
        self.optimizer.step(by_parameter, descent)
