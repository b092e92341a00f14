"""How much each signal counts. It is learned from the signals as they were when each event arrived.

A recursive Newton step weighs the signals into a proposal, starting from none. Many weights pick up noise where no
signal helps, so one more, the trust, is learned from the proposals that were really made.
"""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..losses import Loss, centred_curvature
from .signals import BASE, OF_THE_BASE, SIGNALS

PROPOSAL = SIGNALS  # its place after the signals
_PRIOR, _DRIFT_EVENTS = 0.3, 1e5  # of the weights: a variance, and the events in which as much is added
_TRUST_EVENTS, _TRUST_RIDGE = 16_384, 4.0
_DOUBT = 2.0  # standard errors, which are taken off the trust
_NOISE_EVENTS, _LEAST_NOISE = 512, 1e-6
_LARGEST_SURPRISE = 6.0  # in standard deviations
_SEEN, _BASE_NOISE, _NOISE, _CURVATURE, _WEIGHTED, _BURST, _SCATTER = range(7)


class Weighing(NamedTuple):
    weights: Array
    covariance: Array
    sums: Array

    @classmethod
    def start(cls, monotone: bool) -> Self:
        """With `monotone` columns, a signal that could turn their effect round has no variance, and so no weight."""
        priors = np.full(SIGNALS, _PRIOR)
        priors[OF_THE_BASE] *= not monotone
        return cls(np.zeros(SIGNALS), np.diag(priors), np.array([0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]))


@compiled(error_model="numpy", inline="always")
def trust(state: Weighing) -> float:
    """Call it on an event's arrival. Labels that came between two arrivals tend to err together, and count as one."""
    sums = state.sums
    sums[_SCATTER], sums[_BURST] = sums[_SCATTER] + sums[_BURST] ** 2, 0.0
    sure = sums[_WEIGHTED] - _DOUBT * np.sqrt(sums[_SCATTER])
    return min(max(sure / (sums[_CURVATURE] + _TRUST_RIDGE), 0.0), 1.0)


@compiled(inline="always")
def _dot(first: Array, second: Array) -> float:
    total = 0.0
    for signal in range(SIGNALS):
        total += first[signal] * second[signal]
    return total


@compiled(inline="always")
def propose(state: Weighing, signals: Array, output: int) -> float:
    return _dot(state.weights, signals[:, output])


@compiled(error_model="numpy", inline="always")
def clipped(state: Weighing, base: float, target: float) -> float:
    """A regression's target, so near its base margin that one absurd label cannot throw the next prediction."""
    sums = state.sums
    limit = _LARGEST_SURPRISE * np.sqrt(sums[_BASE_NOISE] + _LEAST_NOISE)
    residual = min(max(target - base, -limit), limit)
    sums[_BASE_NOISE] += (residual * residual - sums[_BASE_NOISE]) / min(sums[_SEEN] + 2, _NOISE_EVENTS)
    return base + residual


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def learn(state: Weighing, signals: Array, target: Array, weight: float, loss: Loss, room: Array) -> None:
    """`signals` are one event's, with its proposal. It works in five rows of `room`."""
    outputs, covariance, sums = loss.outputs(len(target)), state.covariance, state.sums
    expected, centres, values, gain, slope = room[0, :outputs], room[1], room[2], room[3], room[4]
    for output in range(outputs):
        expected[output] = signals[BASE, output] + propose(state, signals, output)
    loss.link(expected)
    if loss.free_variance:
        before, square = (
            sums[_NOISE],
            loss.gradient(expected[0], target[0]) ** 2 / loss.curvature(expected[0], target[0]),
        )
        sums[_NOISE] += (square - before) / min(sums[_SEEN] + 2, _NOISE_EVENTS)
        # A skewed label must not set its own weight, or the large ones would count for less.
        weight /= (before if loss.log_link else sums[_NOISE]) + _LEAST_NOISE
    sums[_SEEN] += 1
    for signal in range(SIGNALS):
        centres[signal], slope[signal] = _centre(signals, signal, expected, loss), 0.0
    for output in range(outputs):
        error, variance = -weight * loss.gradient(expected[output], target[output]), 0.0
        for signal in range(SIGNALS):
            values[signal] = signals[signal, output] - centres[signal]
            slope[signal] += error * values[signal]
        for i in range(SIGNALS):
            gain[i] = _dot(covariance[i], values)
            variance += gain[i] * values[i]
        hessian = weight * centred_curvature(loss, expected, output, target[output])
        damping = 1 / (1 + hessian * variance)
        for i in range(SIGNALS):
            lost = gain[i] * hessian * damping
            for j in range(SIGNALS):
                covariance[i, j] -= lost * gain[j]
        if outputs == 1:  # a short way to the step below
            for i in range(SIGNALS):
                state.weights[i] += error * damping * gain[i]
    for i in range(SIGNALS):
        if outputs > 1:
            state.weights[i] += _dot(covariance[i], slope)
        if covariance[i, i]:
            covariance[i, i] += max(_PRIOR - covariance[i, i], 0.0) / _DRIFT_EVENTS
    _learn_trust(state, signals, target, weight, loss, expected)


@compiled(error_model="numpy", inline="always")
def _learn_trust(state: Weighing, signals: Array, target: Array, weight: float, loss: Loss, room: Array) -> None:
    sums, expected, left = state.sums, room, 1 - 1 / _TRUST_EVENTS
    share = min(max(sums[_WEIGHTED] / (sums[_CURVATURE] + _TRUST_RIDGE), 0.0), 1.0)
    for output in range(loss.outputs(len(target))):
        expected[output] = signals[BASE, output] + share * signals[PROPOSAL, output]
    loss.link(expected)
    centre = _centre(signals, PROPOSAL, expected, loss)
    sums[_CURVATURE] *= left
    sums[_WEIGHTED] *= left
    sums[_SCATTER] *= left * left
    for output in range(loss.outputs(len(target))):
        error, value = -loss.gradient(expected[output], target[output]), signals[PROPOSAL, output] - centre
        curvature = weight * centred_curvature(loss, expected, output, target[output]) * value * value
        sums[_CURVATURE] += curvature
        sums[_WEIGHTED] += curvature * share + weight * error * value
        sums[_BURST] += curvature * share + weight * error * value


@compiled(inline="always")
def _centre(signals: Array, signal: int, expected: Array, loss: Loss) -> float:
    """Softmax sees only the differences between the classes' scores."""
    total = 0.0
    if loss.outputs(len(expected)) > 1:
        for output in range(len(expected)):
            total += signals[signal, output] * expected[output]
    return total
