"""Gradient descent on one process, or on several that `torchrun` started."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim.adamw import adamw

from ..model.arrays import Array
from ..model.errors import DeepGBMError
from ..model.network.descent import BETA1, BETA2, EPSILON, Descent

_PATIENCE = timedelta(minutes=30)  # a worker may reach a step long after the others, behind its own LightGBM


@dataclass(frozen=True)
class Workers:
    """Every worker holds the same weights and draws the same batches, and takes its share of each."""

    device: torch.device
    rank: int = 0
    count: int = 1

    def tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def share(self, batch: Array) -> Array:
        return np.array_split(batch, self.count)[self.rank]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the workers."""
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        try:
            distributed.all_reduce(flat)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise DeepGBMError(f"another worker has stopped, so no version was written ({cause})") from None
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


@contextmanager
def join_workers(device_name: str) -> Iterator[Workers]:
    try:
        device = torch.device(device_name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeepGBMError(f"--device {device_name} cannot be used: {str(error).splitlines()[0]}") from None
    if not distributed.is_torchelastic_launched():
        yield Workers(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Workers(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


class Optimizer:
    """Adds the workers' gradient sums and divides by the batch's rows, so unequal shares change nothing."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], descent: Descent, workers: Workers, table: Tensor | None = None
    ) -> None:
        """Of the embedding `table`, a step changes only the rows that it uses, and never decays them."""
        self._parameters, self._descent, self._workers, self._table = list(parameters), descent, workers, table
        self._moments = [(torch.zeros_like(own), torch.zeros_like(own)) for own in self._parameters]
        self._table_moments = [] if table is None else [torch.zeros_like(table), torch.zeros_like(table)]
        self._steps = 0

    def step(
        self,
        batch: Array,
        loss_sum: Callable[[Array], Tensor],
        scale: float = 1.0,
        rows: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """`loss_sum` gives the summed loss of some of `batch`. `rows` are the table's used slots and values."""
        inputs = [*self._parameters, *(rows[1:] if rows else ())]
        sums = [torch.zeros_like(tensor) for tensor in inputs]
        own = self._workers.share(batch)
        for start in range(0, len(own), 4096):  # batch descent must not hold every row's activations
            loss = loss_sum(own[start : start + 4096])
            for total, gradient in zip(sums, torch.autograd.grad(loss, inputs, materialize_grads=True), strict=True):
                total.add_(gradient)
        self._workers.add_up(sums)
        sums = [total.div_(len(batch)) for total in sums]
        rate = self._descent.rate(self._steps) * scale
        with torch.no_grad():
            self._update(
                self._parameters, sums[: len(self._parameters)], self._moments, rate, self._descent.weight_decay
            )
            if rows and self._table is not None:
                (slots, values), (means, squares) = rows, self._table_moments
                self._update([values], sums[-1:], [moments := (means[slots], squares[slots])], rate, 0.0)
                self._table[slots], means[slots], squares[slots] = values, *moments
        self._steps += 1

    def _update(
        self,
        weights: Sequence[Tensor],
        gradients: list[Tensor],
        moments: list[tuple[Tensor, Tensor]],
        rate: float,
        decay: float,
    ) -> None:
        """By torch's functions, since its optimiser classes import its compiler, which takes seconds."""
        if self._descent.optimizer == "sgd":
            for own, gradient in zip(weights, gradients, strict=True):
                own.sub_(gradient, alpha=rate)
            return
        means, squares = map(list, zip(*moments, strict=True))
        steps = [torch.full((), float(self._steps), device=self._workers.device) for _ in weights]
        rule: dict[str, Any] = {"beta1": BETA1, "beta2": BETA2, "eps": EPSILON, "lr": rate, "weight_decay": decay}
        adamw([*weights], gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **rule)
