"""Gradient descent on one process, or data-parallel on several that `torchrun` started.

Every worker holds the same weights and draws the same batches. It computes the gradient of its share of each batch,
and the workers add those up.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim.adamw import adamw

from ..model.arrays import Array
from ..model.errors import DeepGBMError
from ..model.network.descent import BETA1, BETA2, EPSILON, Descent

_PATIENCE = timedelta(minutes=30)  # a worker may reach a step long after the others, behind its own LightGBM
_ROWS_AT_ONCE = 4096  # of a batch, so that descent on a whole table need not hold every row's activations


@dataclass(frozen=True)
class Workers:
    """This process's place among the workers."""

    device: torch.device
    rank: int = 0
    count: int = 1

    def tensor(self, array: Array) -> Tensor:
        """`array` on this worker's device."""
        return torch.from_numpy(array).to(self.device)

    def share(self, batch: Array) -> Array:
        """This worker's rows of `batch`."""
        return np.array_split(batch, self.count)[self.rank]

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the workers."""
        if self.count == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors])  # so that one message carries them all
        try:
            distributed.all_reduce(flat)
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise DeepGBMError(f"another worker has stopped, so no version was written ({cause})") from None
        totals = flat.split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view_as(tensor))


@contextmanager
def join_workers(device_name: str) -> Iterator[Workers]:
    """Be one of the workers that `torchrun` started, for the time of the block, or else the only one."""
    device = _usable_device(device_name)
    if not distributed.is_torchelastic_launched():
        yield Workers(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield Workers(device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _usable_device(name: str) -> torch.device:
    """The device of that name, once it is seen to work. Plain "cuda" gives each worker of a machine its own GPU."""
    try:
        device = torch.device(name)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeepGBMError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from None
    return device


class UsedRows(NamedTuple):
    """The rows of an embedding table that one batch uses."""

    slots: Tensor  # [used]: their places in the table
    values: Tensor  # [used, width]: a copy of them, which takes the gradient


class _Moments(NamedTuple):
    """AdamW's running means of a tensor's gradient, and of its square."""

    mean: Tensor
    square: Tensor

    @classmethod
    def zeros_like(cls, tensor: Tensor) -> "_Moments":
        return cls(torch.zeros_like(tensor), torch.zeros_like(tensor))


class Optimizer:
    """SGD or AdamW. It adds the workers' gradient sums and divides by the batch's rows, so shares may be unequal."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], descent: Descent, workers: Workers, table: Tensor | None = None
    ) -> None:
        """Of the embedding `table`, a step changes only the rows that it uses, and never decays them."""
        self._parameters = list(parameters)
        self._moments = [_Moments.zeros_like(parameter) for parameter in self._parameters]
        self._table = table
        self._table_moments = None if table is None else _Moments.zeros_like(table)
        self._descent = descent
        self._workers = workers
        self._steps = 0

    def step(
        self,
        batch: Array,
        summed_loss: Callable[[Array], Tensor],
        rate_factor: float = 1.0,
        used_rows: UsedRows | None = None,
    ) -> None:
        """Update the parameters, and the table's `used_rows`. `summed_loss` gives the loss of any rows of `batch`."""
        inputs: list[Tensor] = [*self._parameters]
        if used_rows:
            inputs.append(used_rows.values)
        gradients = self._mean_gradients(batch, summed_loss, inputs)
        rate = self._descent.rate(self._steps) * rate_factor
        with torch.no_grad():
            of_parameters = gradients[: len(self._parameters)]
            self._update(self._parameters, of_parameters, self._moments, rate, self._descent.weight_decay)
            if used_rows:
                self._update_table(used_rows, gradients[-1], rate)
        self._steps += 1

    def _mean_gradients(
        self, batch: Array, summed_loss: Callable[[Array], Tensor], inputs: list[Tensor]
    ) -> list[Tensor]:
        """For each of `inputs`, the gradient of the whole batch's mean loss. This worker computes its share of it."""
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        share = self._workers.share(batch)
        for start in range(0, len(share), _ROWS_AT_ONCE):
            loss = summed_loss(share[start : start + _ROWS_AT_ONCE])
            gradients = torch.autograd.grad(loss, inputs, materialize_grads=True)
            for total, gradient in zip(totals, gradients, strict=True):
                total.add_(gradient)
        self._workers.add_up(totals)
        return [total.div_(len(batch)) for total in totals]

    def _update_table(self, used: UsedRows, gradient: Tensor, rate: float) -> None:
        """Take a step on copies of the used rows and of their moments, and write those back."""
        assert self._table is not None and self._table_moments is not None
        moments = _Moments(self._table_moments.mean[used.slots], self._table_moments.square[used.slots])
        self._update([used.values], [gradient], [moments], rate, decay=0.0)
        self._table[used.slots] = used.values
        self._table_moments.mean[used.slots] = moments.mean
        self._table_moments.square[used.slots] = moments.square

    def _update(
        self, weights: Sequence[Tensor], gradients: list[Tensor], moments: list[_Moments], rate: float, decay: float
    ) -> None:
        """Take one step of SGD or AdamW in place.

        It calls torch's function, since torch's optimiser classes import its compiler, which takes seconds.
        """
        if self._descent.optimizer == "sgd":
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.sub_(gradient, alpha=rate)
            return
        adamw(
            params=list(weights),
            grads=gradients,
            exp_avgs=[moment.mean for moment in moments],
            exp_avg_sqs=[moment.square for moment in moments],
            max_exp_avg_sqs=[],
            state_steps=[torch.full((), float(self._steps), device=self._workers.device) for _ in weights],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=BETA1,
            beta2=BETA2,
            eps=EPSILON,
            lr=rate,
            weight_decay=decay,
        )
