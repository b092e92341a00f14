"""The losses that a model can minimise. Every part takes one, and knows nothing else of the task.

`outputs`, `link`, `gradient` and `curvature` are also compiled into the loops that step event by event, so they use
only what numba takes.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numba.core import types
from numba.extending import overload_method

from .arrays import Array
from .compiled import compiled
from .data.schema import Schema, TaskName

if TYPE_CHECKING:
    from torch import Tensor

_SMALLEST_PROBABILITY = 1e-15
_NEAREST_TO_SURE = 1e-15
_LARGEST_LOG = 15.0  # of a prediction over the mean label
_SMALLEST_MEAN = 1e-9
_LONGEST_TAIL = 30.0  # in standard deviations


class _Constants(NamedTuple):
    """A tuple, since that is what compiled code can be given."""

    # The label's variance is unknown, so a filter must estimate it, and `event_losses` are deviances.
    free_variance: bool
    # Times the squared error. A confident mistake has almost no curvature, and alone would send a Newton step far off.
    least_curvature: float
    largest_score: float
    largest_leaf: float  # LightGBM's max_delta_step, or 0
    log_link: bool = False  # effects multiply. The label is never negative, and is learned in units of its mean
    dispersion: float = 1.0  # the targets' variance, where they are not standardised


class Loss(_Constants):
    """A negative log likelihood, with its link."""

    __slots__ = ()
    name = ""
    tasks: tuple[str, ...] = ()  # that it suits
    metric = title = ""  # the name of the score that is reported: in metrics, and in a sentence
    power = 1.0  # that score is the mean of `event_losses` to this power

    def outputs(self, count: int) -> int:
        """`count`, in a form from which the compiler knows if it is 1, and can drop the loops over the outputs."""
        return 1

    def link(self, scores: Array) -> None:
        """Turn one event's scores into the target's expected values, in place."""
        raise NotImplementedError

    def gradient(self, expected: Any, target: Any) -> Any:
        """In the score of an output with that expected value."""
        return expected - target

    def curvature(self, expected: Any, target: Any) -> Any:
        """The Hessian's diagonal, likewise."""
        raise NotImplementedError

    def margins(self, expected: Array) -> Array:
        """The score that each expected value would have by itself. Reasons add up to it."""
        raise NotImplementedError

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        """[n], for predictions [n, outputs]."""
        raise NotImplementedError

    def objective(self, outputs: int) -> dict[str, Any]:
        """LightGBM's parameters."""
        raise NotImplementedError

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        """[n], for the network's offline training."""
        raise NotImplementedError

    def expected(self, scores: Array) -> Array:
        """`link` for [n, outputs]."""
        _link_each(self, expected := np.array(scores, np.float64, order="C"))
        return expected


class LogLoss(Loss):
    """For the sigmoid of one score."""

    __slots__ = ()
    name, tasks, metric, title = "log", ("binary",), "log_loss", "log loss"

    def link(self, scores: Array) -> None:
        scores[0] = 1 / (1 + np.exp(-scores[0]))

    def curvature(self, expected: Any, target: Any) -> Any:
        return expected * (1 - expected)

    def margins(self, expected: Array) -> Array:
        return np.log(np.maximum(expected, _NEAREST_TO_SURE) / np.maximum(1 - expected, _NEAREST_TO_SURE))

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        of_the_label = np.where(labels == 1, predictions[:, 0], 1 - predictions[:, 0])
        return -np.log(np.maximum(of_the_label, _SMALLEST_PROBABILITY))

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "binary"}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional  # a learner never loads torch

        return functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")[:, 0]


class SoftmaxLoss(LogLoss):
    """For a score for each class."""

    __slots__ = ()
    tasks = ("multiclass",)

    def outputs(self, count: int) -> int:
        return count

    def link(self, scores: Array) -> None:
        top, total = scores[0], 0.0
        for output in range(len(scores)):
            top = max(top, scores[output])
        for output in range(len(scores)):
            scores[output] = np.exp(scores[output] - top)
            total += scores[output]
        for output in range(len(scores)):
            scores[output] /= total

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        return -np.log(np.maximum(predictions[np.arange(len(labels)), labels.astype(int)], _SMALLEST_PROBABILITY))

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "multiclass", "num_class": outputs}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.cross_entropy(scores, targets, reduction="none")


class SquaredLoss(Loss):
    __slots__ = ()
    name, tasks, metric, title, power = "squared", ("regression",), "rmse", "RMSE", 0.5

    def link(self, scores: Array) -> None:
        pass

    def curvature(self, expected: Any, target: Any) -> Any:
        return 1.0

    def margins(self, expected: Array) -> Array:
        return expected

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        return (predictions[:, 0] - labels) ** 2

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "regression"}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        return (scores - targets)[:, 0] ** 2


class PoissonLoss(Loss):
    """For counts: the variance grows as the mean does."""

    __slots__ = ()
    name, tasks, metric, title = "poisson", ("regression",), "poisson_deviance", "Poisson deviance"

    def link(self, scores: Array) -> None:
        scores[0] = np.exp(min(max(scores[0], -_LARGEST_LOG), _LARGEST_LOG))

    def gradient(self, expected: Any, target: Any) -> Any:
        return (expected - target) / self.dispersion

    def curvature(self, expected: Any, target: Any) -> Any:
        """The Hessian on average. With the target in it, no Newton step is longer than 2."""
        return (expected + target) / (2 * self.dispersion)

    def margins(self, expected: Array) -> Array:
        return np.log(np.maximum(expected, _SMALLEST_MEAN))

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        means = np.maximum(predictions[:, 0], _SMALLEST_MEAN)
        return 2 * (labels * self.margins(labels / means) - labels + means)

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "poisson"}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        scores = scores.clamp(-_LARGEST_LOG, _LARGEST_LOG)
        return 2 * (scores.exp() - targets * scores)[:, 0] / self.dispersion


class TweedieLoss(PoissonLoss):
    """For amounts that are often 0: the variance grows as the mean to the power of 1.5."""

    __slots__ = ()
    name, metric, title = "tweedie", "tweedie_deviance", "Tweedie deviance"

    def gradient(self, expected: Any, target: Any) -> Any:
        return (expected - target) / (self.dispersion * np.sqrt(expected))

    def curvature(self, expected: Any, target: Any) -> Any:
        return (expected + target) / (2 * self.dispersion * np.sqrt(expected))

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        roots = np.sqrt(np.maximum(predictions[:, 0], _SMALLEST_MEAN))
        return 4 * (np.sqrt(np.maximum(labels, 0)) - roots) ** 2 / roots

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "tweedie", "tweedie_variance_power": 1.5}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        roots = (scores.clamp(-_LARGEST_LOG, _LARGEST_LOG) / 2).exp()
        return 4 * (roots + targets / roots)[:, 0] / self.dispersion


# A task's default is the first that suits it.
LOSSES: list[Loss] = [
    LogLoss(free_variance=False, least_curvature=0.25, largest_score=30.0, largest_leaf=2.0),
    SoftmaxLoss(free_variance=False, least_curvature=0.25, largest_score=30.0, largest_leaf=2.0),
    SquaredLoss(free_variance=True, least_curvature=0.0, largest_score=1e6, largest_leaf=0.0),
    PoissonLoss(free_variance=True, least_curvature=0.0, largest_score=_LARGEST_LOG, largest_leaf=4.0, log_link=True),
    TweedieLoss(free_variance=True, least_curvature=0.0, largest_score=_LARGEST_LOG, largest_leaf=4.0, log_link=True),
]


def loss_for(task: TaskName, name: str = "") -> Loss:
    return next(loss for loss in LOSSES if task in loss.tasks and name in ("", loss.name))


def loss_of(schema: Schema) -> Loss:
    return loss_for(schema.task, schema.loss)


def shared_loss(*schemas: Schema) -> Loss:
    """By which to compare models of one task. A deviance would be unfair to one that may predict 0."""
    losses = {loss_of(schema).name for schema in schemas}
    return loss_for(schemas[0].task, losses.pop() if len(losses) == 1 else "")


@overload_method(types.BaseNamedTuple, "outputs", inline="always")
def _compiled_outputs(self: Any, count: Any) -> Any:
    return _with_any_types(self.instance_class.outputs)


@overload_method(types.BaseNamedTuple, "link", inline="always")
def _compiled_link(self: Any, scores: Any) -> Any:
    return _with_any_types(self.instance_class.link)


@overload_method(types.BaseNamedTuple, "gradient", inline="always")
def _compiled_gradient(self: Any, expected: Any, target: Any) -> Any:
    return _with_any_types(self.instance_class.gradient)


@overload_method(types.BaseNamedTuple, "curvature", inline="always")
def _compiled_curvature(self: Any, expected: Any, target: Any) -> Any:
    return _with_any_types(self.instance_class.curvature)


def _with_any_types(method: Any) -> Any:
    """numba wants the signature of the function that chose it."""
    code = method.__code__
    copy = type(method)(code, method.__globals__)
    copy.__annotations__ = dict.fromkeys([*code.co_varnames[: code.co_argcount], "return"], Any)
    return copy


@compiled(inline="always")
def safe_curvature(loss: Loss, curvature: float, error: float) -> float:
    return max(curvature, loss.least_curvature * error * error)


@compiled(inline="always")
def centred_curvature(loss: Loss, expected: Array, output: int, target: float) -> float:
    """For inputs from which their mean under `expected` is taken, which gives softmax its full Hessian."""
    curvature = expected[output] if loss.outputs(len(expected)) > 1 else loss.curvature(expected[0], target)
    return safe_curvature(loss, curvature, target - expected[output])


@compiled(error_model="numpy", inline="always")
def largest_surprise(loss: Loss, expected: Any, weight: Any) -> Any:
    """How far above `expected` a target is believed, under a log link. A long tail is part of its mean."""
    return _LONGEST_TAIL * np.sqrt(loss.dispersion) * np.maximum(expected, 1.0) / np.minimum(weight + 1e-9, 1.0)


@compiled(allocates=False, error_model="numpy")
def _link_each(loss: Loss, scores: Array) -> None:
    for row in scores:
        loss.link(row)
