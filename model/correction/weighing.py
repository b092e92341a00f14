"""How much each signal counts. It is learned from the signals as they were when each event arrived.

A recursive Newton step weighs the signals into a proposal, starting from none. Many weights pick up noise where no
signal helps, so one more, the trust, is learned from the proposals that were really made.
"""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..task import link_in_place
from .signals import SIGNALS, SLOW

PROPOSAL = SIGNALS  # its place after the signals
_PRIOR, _DRIFT_EVENTS = 0.3, 1e5  # of the weights: a variance, and the events in which as much is added
_TRUST_EVENTS, _TRUST_PULL = 16_384, 4.0
_DOUBT = 2.0  # standard errors, which are taken off the trust
_NOISE_EVENTS, _LEAST_NOISE = 512, 1e-6
_LARGEST_SURPRISE = 6.0  # in standard deviations
_SEEN, _SLOW_NOISE, _NOISE, _CURVATURE, _WEIGHTED, _BURST, _SCATTER = range(7)


class Weighing(NamedTuple):
    weights: Array
    covariance: Array
    sums: Array

    @classmethod
    def start(cls) -> Self:
        return cls(np.zeros(SIGNALS), np.eye(SIGNALS) * _PRIOR, np.array([0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0]))


@compiled(error_model="numpy", inline="always")
def trust(state: Weighing) -> float:
    """Call it on an event's arrival. Labels that came between two arrivals tend to err together, and count as one."""
    sums = state.sums
    sums[_SCATTER], sums[_BURST] = sums[_SCATTER] + sums[_BURST] ** 2, 0.0
    sure = sums[_WEIGHTED] - _DOUBT * np.sqrt(sums[_SCATTER])
    return min(max(sure / (sums[_CURVATURE] + _TRUST_PULL), 0.0), 1.0)


@compiled(inline="always")
def propose(state: Weighing, signals: Array, output: int) -> float:
    total = 0.0
    for signal in range(SIGNALS):
        total += state.weights[signal] * signals[signal, output]
    return total


@compiled(error_model="numpy", inline="always")
def tempered(state: Weighing, slow: float, target: float) -> float:
    """A regression's target, so near its slow score that one absurd label cannot throw the next prediction."""
    sums = state.sums
    limit = _LARGEST_SURPRISE * np.sqrt(sums[_SLOW_NOISE] + _LEAST_NOISE)
    residual = min(max(target - slow, -limit), limit)
    sums[_SLOW_NOISE] += (residual * residual - sums[_SLOW_NOISE]) / min(sums[_SEEN] + 2, _NOISE_EVENTS)
    return slow + residual


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def learn(state: Weighing, signals: Array, target: Array, weight: float, classifies: bool, room: Array) -> None:
    """`signals` are one event's, with its proposal. It works in five rows of `room`."""
    outputs, covariance, sums = len(target), state.covariance, state.sums
    expected, centres, values, gain, slope = room[0, :outputs], room[1], room[2], room[3], room[4]
    for output in range(outputs):
        expected[output] = signals[SLOW, output] + propose(state, signals, output)
    link_in_place(expected, classifies)
    if not classifies:
        sums[_NOISE] += ((target[0] - expected[0]) ** 2 - sums[_NOISE]) / min(sums[_SEEN] + 2, _NOISE_EVENTS)
        weight /= sums[_NOISE] + _LEAST_NOISE
    sums[_SEEN] += 1
    for signal in range(SIGNALS):
        centres[signal], slope[signal] = _centre(signals, signal, expected), 0.0
    for output in range(outputs):
        error, variance = target[output] - expected[output], 0.0
        for signal in range(SIGNALS):
            values[signal] = signals[signal, output] - centres[signal]
            slope[signal] += weight * error * values[signal]
        for i in range(SIGNALS):
            total = 0.0
            for j in range(SIGNALS):
                total += covariance[i, j] * values[j]
            gain[i], variance = total, variance + total * values[i]
        bend = weight * _bend(expected, output, error, classifies)
        bend /= 1 + bend * variance
        for i in range(SIGNALS):
            lost = gain[i] * bend
            for j in range(SIGNALS):
                covariance[i, j] -= lost * gain[j]
    for i in range(SIGNALS):
        total = 0.0
        for j in range(SIGNALS):
            total += covariance[i, j] * slope[j]
        state.weights[i] += total
        covariance[i, i] += max(_PRIOR - covariance[i, i], 0.0) / _DRIFT_EVENTS
    _learn_trust(state, signals, target, weight, classifies, expected)


@compiled(error_model="numpy", inline="always")
def _learn_trust(state: Weighing, signals: Array, target: Array, weight: float, classifies: bool, room: Array) -> None:
    sums, expected, left = state.sums, room, 1 - 1 / _TRUST_EVENTS
    share = min(max(sums[_WEIGHTED] / (sums[_CURVATURE] + _TRUST_PULL), 0.0), 1.0)
    for output in range(len(target)):
        expected[output] = signals[SLOW, output] + share * signals[PROPOSAL, output]
    link_in_place(expected, classifies)
    centre = _centre(signals, PROPOSAL, expected)
    sums[_CURVATURE] *= left
    sums[_WEIGHTED] *= left
    sums[_SCATTER] *= left * left
    for output in range(len(target)):
        error, value = target[output] - expected[output], signals[PROPOSAL, output] - centre
        curvature = weight * _bend(expected, output, error, classifies) * value * value
        sums[_CURVATURE] += curvature
        sums[_WEIGHTED] += curvature * share + weight * error * value
        sums[_BURST] += curvature * share + weight * error * value


@compiled(inline="always")
def _centre(signals: Array, signal: int, expected: Array) -> float:
    """Softmax sees only the differences between the classes' scores."""
    total = 0.0
    for output in range(len(expected) if len(expected) > 1 else 0):
        total += signals[signal, output] * expected[output]
    return total


@compiled(inline="always")
def _bend(expected: Array, output: int, error: float, classifies: bool) -> float:
    """A confident mistake has almost no curvature, and alone would send the step far off."""
    spread = expected[output] if len(expected) > 1 else expected[0] * (1 - expected[0])
    return max(spread, 0.25 * error * error) if classifies else 1.0
