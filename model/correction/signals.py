"""What the latest labels say about the next event, beside its base margin: the stacker's, which learns in mini-batches.

Time counts labels. Events that have come since the last label fade every signal, so that none outlives its news.
"""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array
from ..compiled import REORDERED, compiled
from ..fading import left_after
from ..losses import Loss

_HALF_LIVES = 0.25, 2.0, 16.0
_RATES = tuple(1 - 0.5 ** (1 / half_life) for half_life in _HALF_LIVES)
_FILTER_EVENTS, _FILTER_PRIORS = (20.0, 300.0), (3.0, 1.0)  # time constants, and variances that the fields share
_READOUT_EVENTS, _READOUT_PRIOR = 300.0, 10.0
_READOUT_LEVEL = 3.0  # the input that stands for a constant
_WIDEST_READOUT = 64
_CENTRE_EVENTS = 4096
_ROWS = 2**14

BASE, _CONSTANT, _MEANS = range(3)
_FILTERS = _MEANS + 3 * len(_HALF_LIVES)
READOUT = _FILTERS + len(_FILTER_EVENTS)
SIGNALS = READOUT + 1
# The signals that move with the event's own base margin.
OF_THE_BASE = [BASE, *(signal for signal in range(_MEANS, _FILTERS) if (signal - _MEANS) % 3)]
_LABELS, IDLE, _EMBEDDED, _SPREAD = range(4)


class Signals(NamedTuple):
    counts: Array
    means: Array  # [half-lives, (residual, target, base margin), outputs]
    # Two diagonal Kalman filters of the residual by each field's hashed value, with rows as the linear part's.
    filters: Array
    # A full Kalman filter of the residual by GBDT2NN's leaf embedding: events that the trees treat alike move together.
    centre: Array
    readout: Array  # [outputs, embedding and a constant]
    covariance: Array

    @classmethod
    def start(cls, outputs: int, embedding_size: int) -> Self:
        width = min(embedding_size, _WIDEST_READOUT)
        means = np.zeros((len(_HALF_LIVES), 3, outputs))
        filters = np.zeros((max(_ROWS // outputs, 1024), 1 + 2 * len(_FILTER_EVENTS) * outputs))
        covariance = np.eye(width + 1) * _READOUT_PRIOR / max(width, 1)
        return cls(np.zeros(4), means, filters, np.zeros(width), np.zeros((outputs, width + 1)), covariance)


@compiled(nogil=True)
def filter_rows(keys: Array, rows: int) -> Array:
    u = np.uint64
    hashed = np.empty(keys.shape, np.uint64)
    for event in range(keys.shape[0]):
        for field in range(keys.shape[1]):
            mixed = (keys[event, field] + u(field)) * u(0x9E3779B97F4A7C15)
            hashed[event, field] = ((mixed >> u(32)) * u(rows)) >> u(32)
    return hashed


@compiled(error_model="numpy", inline="always")
def place(state: Signals, embedding: Array, inputs: Array) -> None:
    """Fill in the readout's `inputs`: the embedding, centred and scaled, and the constant."""
    scale = 1 / np.sqrt(state.counts[_SPREAD]) if state.counts[_SPREAD] > 0 else 0.0
    for i in range(len(state.centre)):
        value = (embedding[i] - state.centre[i]) * scale
        inputs[i] = min(max(value, -10.0), 10.0) if value == value else 0.0
    inputs[-1] = _READOUT_LEVEL


@compiled(allocates=False)
def _fading(rate: float, events: float) -> float:
    return (1 - rate) ** min(events, 1000.0)


@compiled(error_model="numpy", inline="always")
def _residual(loss: Loss, expected: float, target: float) -> float:
    """Where effects multiply, it is close to the logarithm of their ratio, and is bounded."""
    return 2 * (target - expected) / (target + expected) if loss.log_link else target - expected


@compiled(error_model="numpy", inline="always")
def age_filters(state: Signals, rows: Array, idle: float, outputs: int, aged: Array, sums: Array) -> None:
    """Fill in `aged` [fields, weights] with one event's rows as of now, and `sums` with their sums over the fields."""
    table, now = state.filters, state.counts[_LABELS] + idle
    for output in range(outputs):
        first, second = 2 * output, 2 * (outputs + output)
        total = 0.0, 0.0, 0.0, 0.0
        for field in range(len(rows)):
            row = table[rows[field]]
            fast, slow = left_after(now - row[0], _FILTER_EVENTS[0]), left_after(now - row[0], _FILTER_EVENTS[1])
            means = fast * row[1 + first], slow * row[1 + second]
            lost = fast * fast * row[2 + first], slow * slow * row[2 + second]
            aged[field, first], aged[field, first + 1] = means[0], lost[0]
            aged[field, second], aged[field, second + 1] = means[1], lost[1]
            total = total[0] + means[0], total[1] + lost[0], total[2] + means[1], total[3] + lost[1]
        sums[first], sums[first + 1], sums[second], sums[second + 1] = total


@compiled(error_model="numpy", inline="always")
def read(state: Signals, sums: Array, inputs: Array, base: Array, expected: Array, loss: Loss, signals: Array) -> None:
    """Fill in one event's `signals` [SIGNALS, outputs]. `expected` is its base margin through the link."""
    outputs, idle, means = loss.outputs(len(base)), state.counts[IDLE], state.means
    for output in range(outputs):
        signals[BASE, output], signals[_CONSTANT, output] = base[output], 1.0
        for span in range(len(_RATES)):
            left = _fading(_RATES[span], idle) if idle else 1.0
            left = left if left > 1e-6 and state.counts[_LABELS] else 0.0
            signals[_MEANS + 3 * span, output] = left * means[span, 0, output]
            signals[_MEANS + 3 * span + 1, output] = left * _residual(loss, expected[output], means[span, 1, output])
            signals[_MEANS + 3 * span + 2, output] = left * (means[span, 2, output] - base[output])
        for speed in range(len(_FILTER_EVENTS)):
            signals[_FILTERS + speed, output] = sums[2 * (speed * outputs + output)]
        total = 0.0
        for i in range(len(inputs)):
            total += state.readout[output, i] * inputs[i]
        signals[READOUT, output] = total * left_after(idle, _READOUT_EVENTS)


@compiled(error_model="numpy", inline="always")
def learn_means(state: Signals, base: Array, expected: Array, target: Array, weight: float, loss: Loss) -> None:
    """Call it last for each label, as it moves the time on."""
    means, seen = state.means, state.counts[_LABELS]
    for span in range(len(_RATES)):
        rate = max(_RATES[span] * min(weight, 1.0), 1 / (seen + 1))
        for output in range(loss.outputs(len(base))):
            means[span, 0, output] += rate * (
                _residual(loss, expected[output], target[output]) - means[span, 0, output]
            )
            means[span, 1, output] += rate * (target[output] - means[span, 1, output])
            means[span, 2, output] += rate * (base[output] - means[span, 2, output])
    state.counts[_LABELS], state.counts[IDLE] = seen + 1, 0


@compiled(error_model="numpy", inline="always")
def learn_filters(
    state: Signals, rows: Array, aged: Array, sums: Array, base: Array, target: Array, weight: float, loss: Loss
) -> None:
    """After `age_filters`. It overwrites `sums` with the steps."""
    outputs, table = loss.outputs(len(base)), state.filters
    expected = sums[4 * outputs : 5 * outputs]
    for speed in range(len(_FILTER_EVENTS)):
        prior = _FILTER_PRIORS[speed] / len(rows)
        for output in range(outputs):
            expected[output] = base[output] + sums[2 * (speed * outputs + output)]
        loss.link(expected)
        for output in range(outputs):
            place = 2 * (speed * outputs + output)
            curvature = weight * loss.curvature(expected[output], target[output])
            damping = prior / (1 + curvature * prior * (len(rows) - sums[place + 1]))
            sums[place] = -weight * loss.gradient(expected[output], target[output]) * damping
            sums[place + 1] = curvature * damping
    now = state.counts[_LABELS]
    for output in range(outputs):
        first, second = 2 * output, 2 * (outputs + output)
        steps = (first, sums[first], sums[first + 1]), (second, sums[second], sums[second + 1])
        for field in range(len(rows)):
            row = table[rows[field]]
            row[0] = now
            for place, step, certainty in steps:
                mean, lost = aged[field, place], aged[field, place + 1]
                row[1 + place], row[2 + place] = mean + (1 - lost) * step, lost + (1 - lost) ** 2 * certainty


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def learn_readout(
    state: Signals,
    embedding: Array,
    inputs: Array,
    base: Array,
    target: Array,
    weight: float,
    loss: Loss,
    room: Array,
) -> None:
    """The outputs share one covariance."""
    readout, covariance, width, outputs = state.readout, state.covariance, len(inputs), loss.outputs(len(base))
    expected, gain, variance = room[0, :outputs], room[1], 0.0
    for i in range(width):
        total = 0.0
        for j in range(width):
            total += covariance[i, j] * inputs[j]
        gain[i], variance = total, variance + total * inputs[i]
    for output in range(outputs):
        expected[output] = base[output]
        for i in range(width):
            expected[output] += readout[output, i] * inputs[i]
    loss.link(expected)
    curvature = 0.0
    for output in range(outputs):
        curvature = max(curvature, weight * loss.curvature(expected[output], target[output]))
    damping, left = 1 / (1 + curvature * variance), 1 - 1 / _READOUT_EVENTS
    for output in range(outputs):
        step = -weight * loss.gradient(expected[output], target[output]) * damping
        for i in range(width):
            readout[output, i] = left * (readout[output, i] + gain[i] * step)
    for i in range(width):
        lost = gain[i] * curvature * damping
        for j in range(width):
            covariance[i, j] = (covariance[i, j] - lost * gain[j]) * (left * left)
        covariance[i, i] += _READOUT_PRIOR / (width - 1) * (1 - left * left)

    rate, spread = 1 / min(state.counts[_EMBEDDED] + 1, _CENTRE_EVENTS), 0.0
    for i in range(width - 1):
        if np.isfinite(embedding[i]):
            state.centre[i] += rate * (embedding[i] - state.centre[i])
            spread += (embedding[i] - state.centre[i]) ** 2 / (width - 1)
    state.counts[_SPREAD] += rate * (spread - state.counts[_SPREAD])
    state.counts[_EMBEDDED] += 1
