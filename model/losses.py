"""The losses that a model can minimise. Every part takes one, and knows nothing else of the task.

A score is a model's raw output. The link turns it into the expected value of the target, such as a probability.

`outputs`, `link`, `gradient` and `curvature` are also compiled into the loops that step event by event, so they use
only what numba takes. A loss is a named tuple, on which numba knows no such methods. So each function named
`_compiled_...` is called at compile time with the loss's numba type, and returns the method of its class to inline.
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

_SMALLEST_PROBABILITY = 1e-15  # keeps a logarithm finite: one event's log loss is at most 35 nats
_SMALLEST_MEAN = 1e-9  # keeps the logarithm of a predicted count finite
_SMALLEST_VARIANCE = 1e-4  # so that one outcome which was thought impossible does not outweigh all others
_SMALLEST_WEIGHT = 1e-9  # keeps a division by an event's weight finite
_LARGEST_LOG = 15.0  # of a prediction over the mean label, so that `exp` cannot overflow
_LONGEST_TAIL = 30.0  # standard deviations. So far out, since a long tail is part of a count's mean

_LARGEST_LOGIT = 30.0  # beyond it a probability is within 1e-13 of 0 or 1
_LARGEST_STANDARD_SCORE = 1e6  # standard deviations; its square fits a float32
_MIN_LOG_LOSS_CURVATURE = 0.25  # times the squared error. It is the log loss's greatest curvature, at even odds
# LightGBM's max_delta_step. A lower one fits rare outcomes more slowly, and a higher one lets a leaf overshoot.
_LARGEST_LOGIT_LEAF = 2.0
_LARGEST_LOG_LEAF = 4.0


class _Constants(NamedTuple):
    """The numbers of a loss. A tuple, since that is what compiled code can be given."""

    # The label's variance is unknown, so a filter must estimate it, and `event_losses` are deviances.
    free_variance: bool
    # Times the squared error. A confident mistake has almost no curvature, and alone would send a Newton step far off.
    least_curvature: float
    largest_score: float  # in size, before the link
    largest_leaf: float  # LightGBM's max_delta_step, or 0
    log_link: bool = False  # effects multiply. The label is never negative, and is learned in units of its mean
    dispersion: float = 1.0  # the targets' variance, where they are not standardised


class Loss(_Constants):
    """A negative log likelihood, with its link."""

    __slots__ = ()
    name = ""
    tasks: tuple[str, ...] = ()  # that it suits
    metric = ""  # the name of the score that is reported, as metrics have it
    title = ""  # the same, in a sentence
    power = 1.0  # that score is the mean of `event_losses` to this power

    def outputs(self, count: int) -> int:
        """How many outputs a model has, given the `count` that its arrays show.

        A loss of one output returns the constant 1, so that the compiler can drop the loops over the outputs.
        """
        return 1

    def link(self, scores: Array) -> None:
        """Turn one event's scores into the target's expected values, in place."""
        raise NotImplementedError

    def gradient(self, expected: Any, target: Any) -> Any:
        """The loss's derivative by the score of one output, which has this expected value."""
        return expected - target

    def curvature(self, expected: Any, target: Any) -> Any:
        """The loss's second derivative by the score of one output: the diagonal of the Hessian."""
        raise NotImplementedError

    def margins(self, expected: Array) -> Array:
        """The inverse of the link, for each output by itself. The reasons for a prediction add up to it."""
        raise NotImplementedError

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        """Each event's loss [n], for predictions [n, outputs]."""
        raise NotImplementedError

    def objective(self, outputs: int) -> dict[str, Any]:
        """LightGBM's parameters."""
        raise NotImplementedError

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        """Each event's loss [n] in torch, for the network's offline training. Terms without a score may be absent."""
        raise NotImplementedError

    def variances(self, expected: Array) -> Array:
        """The variance of targets with these expected values, up to a factor. It is never 0."""
        if not self.log_link:
            return np.maximum(self.curvature(expected, expected), _SMALLEST_VARIANCE)
        means = np.maximum(expected, _SMALLEST_VARIANCE)
        return means**2 / self.curvature(means, means)

    def expected(self, scores: Array) -> Array:
        """The expected values for scores [n, outputs], as a new array."""
        expected = np.array(scores, np.float64, order="C")
        _link_each(self, expected)
        return expected


class LogLoss(Loss):
    """For the sigmoid of one score."""

    __slots__ = ()
    name = "log"
    tasks = ("binary",)
    metric = "log_loss"
    title = "log loss"

    def link(self, scores: Array) -> None:
        scores[0] = 1 / (1 + np.exp(-scores[0]))

    def curvature(self, expected: Any, target: Any) -> Any:
        return expected * (1 - expected)

    def margins(self, expected: Array) -> Array:
        return np.log(np.maximum(expected, _SMALLEST_PROBABILITY) / np.maximum(1 - expected, _SMALLEST_PROBABILITY))

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        label_probabilities = np.abs((labels != 1) - predictions[:, 0])
        return -np.log(np.maximum(label_probabilities, _SMALLEST_PROBABILITY))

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
        top = scores[0]  # it is subtracted, so that `exp` cannot overflow
        for output in range(len(scores)):
            top = max(top, scores[output])
        total = 0.0
        for output in range(len(scores)):
            scores[output] = np.exp(scores[output] - top)
            total += scores[output]
        for output in range(len(scores)):
            scores[output] /= total

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        label_probabilities = predictions[np.arange(len(labels)), labels.astype(int)]
        return -np.log(np.maximum(label_probabilities, _SMALLEST_PROBABILITY))

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "multiclass", "num_class": outputs}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.cross_entropy(scores, targets, reduction="none")


class SquaredLoss(Loss):
    """For any real number. The link is the identity."""

    __slots__ = ()
    name = "squared"
    tasks = ("regression",)
    metric = "rmse"
    title = "RMSE"
    power = 0.5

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
    name = "poisson"
    tasks = ("regression",)
    metric = "poisson_deviance"
    title = "Poisson deviance"

    def link(self, scores: Array) -> None:
        scores[0] = np.exp(min(max(scores[0], -_LARGEST_LOG), _LARGEST_LOG))

    def gradient(self, expected: Any, target: Any) -> Any:
        return (expected - target) / self.dispersion

    def curvature(self, expected: Any, target: Any) -> Any:
        """The Hessian, taken halfway between the mean and the target, so that no Newton step is longer than 2."""
        return (expected + target) / (2 * self.dispersion)

    def margins(self, expected: Array) -> Array:
        return np.log(np.maximum(expected, _SMALLEST_MEAN))

    def event_losses(self, predictions: Array, labels: Array) -> Array:
        means = np.maximum(predictions[:, 0], _SMALLEST_MEAN)
        return 2 * (labels * np.log(np.maximum(labels / means, _SMALLEST_MEAN)) - labels + means)

    def objective(self, outputs: int) -> dict[str, Any]:
        return {"objective": "poisson"}

    def torch_losses(self, scores: "Tensor", targets: "Tensor") -> "Tensor":
        scores = scores.clamp(-_LARGEST_LOG, _LARGEST_LOG)
        return 2 * (scores.exp() - targets * scores)[:, 0] / self.dispersion


class TweedieLoss(PoissonLoss):
    """For amounts that are often 0: the variance grows as the mean to the power of 1.5."""

    __slots__ = ()
    name = "tweedie"
    metric = "tweedie_deviance"
    title = "Tweedie deviance"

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


_FOR_CLASSES = _Constants(
    free_variance=False,
    least_curvature=_MIN_LOG_LOSS_CURVATURE,
    largest_score=_LARGEST_LOGIT,
    largest_leaf=_LARGEST_LOGIT_LEAF,
)
_FOR_COUNTS = _Constants(
    free_variance=True, least_curvature=0.0, largest_score=_LARGEST_LOG, largest_leaf=_LARGEST_LOG_LEAF, log_link=True
)

# A task's default is the first that suits it.
LOSSES: list[Loss] = [
    LogLoss(*_FOR_CLASSES),
    SoftmaxLoss(*_FOR_CLASSES),
    SquaredLoss(free_variance=True, least_curvature=0.0, largest_score=_LARGEST_STANDARD_SCORE, largest_leaf=0.0),
    PoissonLoss(*_FOR_COUNTS),
    TweedieLoss(*_FOR_COUNTS),
]


def loss_for(task: TaskName, name: str = "") -> Loss:
    """The loss of that name for the task, or without a name the task's default."""
    return next(loss for loss in LOSSES if task in loss.tasks and name in ("", loss.name))


def loss_of(schema: Schema) -> Loss:
    return loss_for(schema.task, schema.loss)


def shared_loss(*schemas: Schema) -> Loss:
    """The loss by which to compare models of one task: theirs if they all have the same, and else the task's default.

    One model's deviance would be unfair to another that may predict 0.
    """
    task = schemas[0].task
    names = {loss_of(schema).name for schema in schemas}
    return loss_for(task, names.pop()) if len(names) == 1 else loss_for(task)


@overload_method(types.BaseNamedTuple, "outputs", inline="always")
def _compiled_outputs(self: Any, count: Any) -> Any:
    """Let compiled code call `loss.outputs`."""
    return _with_any_types(self.instance_class.outputs)


@overload_method(types.BaseNamedTuple, "link", inline="always")
def _compiled_link(self: Any, scores: Any) -> Any:
    """Let compiled code call `loss.link`."""
    return _with_any_types(self.instance_class.link)


@overload_method(types.BaseNamedTuple, "gradient", inline="always")
def _compiled_gradient(self: Any, expected: Any, target: Any) -> Any:
    """Let compiled code call `loss.gradient`."""
    return _with_any_types(self.instance_class.gradient)


@overload_method(types.BaseNamedTuple, "curvature", inline="always")
def _compiled_curvature(self: Any, expected: Any, target: Any) -> Any:
    """Let compiled code call `loss.curvature`."""
    return _with_any_types(self.instance_class.curvature)


def _with_any_types(method: Any) -> Any:
    """A copy of `method` with every annotation `Any`, since numba wants it to match its `_compiled_...` function."""
    code = method.__code__
    copy = type(method)(code, method.__globals__)
    copy.__annotations__ = dict.fromkeys([*code.co_varnames[: code.co_argcount], "return"], Any)
    return copy


@compiled(inline="always")
def safe_curvature(loss: Loss, curvature: float, error: float) -> float:
    """`curvature`, with a floor that grows with the error, so that a confident mistake takes no huge Newton step."""
    return max(curvature, loss.least_curvature * error * error)


@compiled(inline="always")
def centred_curvature(loss: Loss, expected: Array, output: int, target: float) -> float:
    """The safe curvature of one output, for a filter whose inputs are centred on their mean under `expected`.

    With such inputs the softmax's full Hessian is a sum over the classes, each weighed by its probability.
    """
    is_softmax = loss.outputs(len(expected)) > 1
    curvature = expected[output] if is_softmax else loss.curvature(expected[0], target)
    return safe_curvature(loss, curvature, target - expected[output])


@compiled(error_model="numpy", inline="always")
def largest_surprise(loss: Loss, expected: Any, weight: Any) -> Any:
    """How far above `expected` a target is believed, under a log link. An event of little exposure varies more."""
    tail = _LONGEST_TAIL * np.sqrt(loss.dispersion) * np.maximum(expected, 1.0)
    return tail / np.minimum(weight + _SMALLEST_WEIGHT, 1.0)


@compiled(allocates=False, error_model="numpy")
def _link_each(loss: Loss, scores: Array) -> None:
    """Apply the link to each row of `scores` [n, outputs], in place."""
    for row in scores:
        loss.link(row)
