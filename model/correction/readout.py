"""One of the correction's signals: the recent residual of the events that the trees treat like this one.

A Kalman filter with a full covariance explains the label as the base margin plus a linear readout of GBDT2NN's leaf
embedding. Its inputs are the embedding's first axes, standardised, and a constant. The weights are [outputs, inputs],
and the outputs share one covariance. They drift back to their prior with each label.

The correction adjusts a prediction by the very latest labels. The base margin is the model's score before that. GBDT2NN
is the branch of the network that imitates the trees.
"""

from typing import Any

import numpy as np

from .. import kalman
from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..fading import left_after
from ..losses import Loss

MOST_AXES = 64  # of the embedding. A step's CPU grows as their square
_TIME_CONSTANT_LABELS = 300.0  # shorter follows a change sooner, and noise too
_PRIOR = 10.0  # a variance of the score, which the axes share. A wider one moves further on each label
_CONSTANT_INPUT = 3.0  # so the stream's level has 9 times the prior variance of an axis
_LARGEST_INPUT = 10.0  # standard deviations, so that one odd embedding cannot throw the filter
_SCALE_LABELS = 4096  # about how many of the latest embeddings give their centre and variance


def prior_covariance(axes: int) -> Array:
    """The weights' covariance before any label, for so many axes and the constant: [axes + 1, axes + 1]."""
    return np.eye(axes + 1) * _PRIOR / max(axes, 1)


@compiled(error_model="numpy", inline="always")
def fill_inputs(embedding: Array, centre: Array, variance: float, inputs: Array) -> None:
    """Fill `inputs` [axes + 1] with one event's standardised embedding, and the constant. A NaN becomes 0."""
    scale = 1 / np.sqrt(variance) if variance > 0 else 0.0
    for axis in range(len(centre)):
        value = (embedding[axis] - centre[axis]) * scale
        inputs[axis] = 0.0 if np.isnan(value) else min(max(value, -_LARGEST_INPUT), _LARGEST_INPUT)
    inputs[-1] = _CONSTANT_INPUT


@compiled(error_model="numpy", inline="always")
def predict(weights: Array, inputs: Array, idle: float) -> float:
    """One output's signal, faded by the `idle` events since the last label. It is 0 if `inputs` is empty."""
    total = 0.0
    for place in range(len(inputs)):
        total += weights[place] * inputs[place]
    return total * left_after(idle, _TIME_CONSTANT_LABELS)


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def learn(
    weights: Array,
    covariance: Array,
    inputs: Array,
    base: Array,
    target: Array,
    event_weight: float,
    loss: Loss,
    expected: Array,
    gain: Array,
) -> None:
    """Step `weights` and `covariance` on one label, in place, and let them drift towards the prior.

    `base` and `target` are [outputs]: the event's base margin, and its label. `expected` and `gain` are scratch.
    """
    size = len(inputs)
    outputs = loss.outputs(len(base))
    variance = kalman.project(covariance, inputs, gain, size)
    for output in range(outputs):
        score = base[output]
        for place in range(size):
            score += weights[output, place] * inputs[place]
        expected[output] = score
    loss.link(expected)

    curvature = 0.0  # the shared covariance takes the largest of the outputs'
    for output in range(outputs):
        curvature = max(curvature, event_weight * loss.curvature(expected[output], target[output]))
    left = 1 - 1 / _TIME_CONSTANT_LABELS
    for output in range(outputs):
        error = -event_weight * loss.gradient(expected[output], target[output])
        kalman.full_step_means(weights[output], gain, size, kalman.innovation(error, curvature, variance))
        for place in range(size):
            weights[output, place] *= left

    shared_news = kalman.innovation(0.0, curvature, variance)  # a covariance's step does not depend on the error
    kalman.full_step_covariance(covariance, gain, size, shared_news, left * left)
    process_noise = _PRIOR / (size - 1) * (1 - left * left)
    for place in range(size):
        covariance[place, place] += process_noise


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def learn_scale(embedding: Array, centre: Array, counts: Any) -> None:
    """Move the running `centre` [axes], and the running variance in the record `counts`, towards one embedding."""
    rate = 1 / min(counts.embeddings + 1, _SCALE_LABELS)
    variance = 0.0
    for axis in range(len(centre)):
        if np.isfinite(embedding[axis]):
            centre[axis] += rate * (embedding[axis] - centre[axis])
            variance += (embedding[axis] - centre[axis]) ** 2 / len(centre)
    counts.embedding_variance += rate * (variance - counts.embedding_variance)
    counts.embeddings += 1
