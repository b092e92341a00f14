"""How much each of the correction's signals counts: corrected score = base margin + trust * proposal.

The proposal is a weighted sum of the signals. A Kalman filter with a full covariance learns those weights, from zero.
Many weights pick up noise where no signal helps, so one more, the trust, is learned from the proposals that were really
made. It is their regression coefficient, less a margin for its standard error, and lies between 0 and 1.

Both learn from the signals as they were when each event arrived. Here an event's `signals` are [SIGNALS + 1, outputs]:
its base margin is among them, and the last row is its proposal.

The base margin is the model's score before the correction. A signal is something that the very latest labels say about
the event, such as their mean residual.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from .. import kalman
from ..arrays import Array, State
from ..compiled import REORDERED, compiled
from ..losses import Loss, centred_curvature
from .signals import BASE, OF_THE_BASE, SIGNALS

PROPOSAL = SIGNALS  # its row, after the signals
_PRIOR = 0.3  # the variance of a signal's weight. A wider one learns from fewer labels, and takes more noise for news
_DRIFT_LABELS = 1e5  # the time constant by which that variance comes back, so that the weights never stop learning
_TRUST_LABELS = 16_384  # the time constant of the trust's sums. Shorter follows a change sooner, with more noise
_TRUST_RIDGE = 4.0  # a curvature. It holds the trust near 0 while the proposals are few or small
_TRUST_MARGIN = 2.0  # standard errors that are taken off the trust, so that luck seldom earns any
_NOISE_LABELS = 512  # about how many of the latest labels give a regression's noise
_LEAST_NOISE = 1e-6  # a variance, so that a constant label divides nothing by zero
_LARGEST_SURPRISE = 6.0  # standard deviations, so that one absurd label cannot throw the next prediction

_SUMS = np.dtype(
    [
        ("labels", "f8"),  # learned so far
        ("base_noise", "f8"),  # a regression's recent squared error: of the base margin
        ("noise", "f8"),  # and of the base margin plus the proposal
        ("curvature", "f8"),  # of the discounted loss, in the trust
        ("support", "f8"),  # that curvature times the best trust
        ("burst_support", "f8"),  # what the labels since the last arrival of an event have added to the support
        ("support_variance", "f8"),  # the discounted sum of the squares of those bursts
    ],
    align=True,
)


class Weighing(NamedTuple):
    """The state, as the compiled loops take it."""

    weights: Array  # [SIGNALS]
    covariance: Array  # [SIGNALS, SIGNALS]
    sums: Array  # one record of `_SUMS`

    @classmethod
    def start(cls, monotone: bool) -> Self:
        """The state before any label."""
        priors = np.full(SIGNALS, _PRIOR)
        if monotone:  # these could reverse a monotone column's effect. Without variance, their weights stay 0
            priors[OF_THE_BASE] = 0
        sums = np.zeros(1, _SUMS)
        sums["base_noise"] = 1.0
        sums["noise"] = 1.0
        return cls(np.zeros(SIGNALS), np.diag(priors), sums)

    @classmethod
    def restore(cls, state: State) -> Self:
        """A view of a saved `state`, which learning then changes in place."""
        return cls(state["weights"], state["covariance"], state["sums"].view(_SUMS))

    def state(self) -> State:
        return self._asdict() | {"sums": self.sums.view(np.float64)}

    def copy(self) -> Self:
        return type(self)(self.weights.copy(), self.covariance.copy(), self.sums.copy())


class Scratch(NamedTuple):
    """Room for `learn`, which allocates nothing."""

    expected: Array  # [outputs]
    centres: Array  # [SIGNALS], as are the rest
    inputs: Array
    gain: Array
    slope: Array


@compiled()
def empty_scratch(outputs: int) -> Scratch:
    return Scratch(np.empty(outputs), np.empty(SIGNALS), np.empty(SIGNALS), np.empty(SIGNALS), np.empty(SIGNALS))


@compiled(inline="always")
def end_burst(state: Weighing) -> None:
    """Note that an event has arrived. Labels between two arrivals tend to err together, so they count as one draw."""
    sums = state.sums[0]
    sums.support_variance += sums.burst_support**2
    sums.burst_support = 0.0


@compiled(error_model="numpy", inline="always")
def trust(state: Weighing) -> float:
    """The share of a proposal to apply: a lower confidence bound on the share that would have done best of late."""
    sums = state.sums[0]
    sure_support = sums.support - _TRUST_MARGIN * np.sqrt(sums.support_variance)
    return min(max(sure_support / (sums.curvature + _TRUST_RIDGE), 0.0), 1.0)


@compiled(inline="always")
def _dot(first: Array, second: Array) -> float:
    """The dot product of the first `SIGNALS` entries."""
    total = 0.0
    for signal in range(SIGNALS):
        total += first[signal] * second[signal]
    return total


@compiled(inline="always")
def propose(state: Weighing, signals: Array, output: int) -> float:
    """The weighted sum of one event's signals for one output."""
    return _dot(state.weights, signals[:, output])


@compiled(error_model="numpy", inline="always")
def clip_target(state: Weighing, base: float, target: float) -> float:
    """Return a regression's target, pulled to within some standard deviations of `base`, and update that deviation."""
    sums = state.sums[0]
    limit = _LARGEST_SURPRISE * np.sqrt(sums.base_noise + _LEAST_NOISE)
    residual = min(max(target - base, -limit), limit)
    sums.base_noise += (residual * residual - sums.base_noise) / min(sums.labels + 2, _NOISE_LABELS)
    return base + residual


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED, forceinline=True)
def learn(state: Weighing, signals: Array, target: Array, weight: float, loss: Loss, scratch: Scratch) -> None:
    """Learn the signals' weights, and then the trust, from one event's label `target` [outputs]."""
    sums = state.sums[0]
    expected = scratch.expected
    for output in range(loss.outputs(len(target))):
        expected[output] = signals[BASE, output] + propose(state, signals, output)
    loss.link(expected)
    if loss.free_variance:
        weight /= _learn_noise(sums, expected[0], target[0], loss)
    sums.labels += 1
    _step_weights(state, signals, target, weight, loss, scratch)
    for signal in range(SIGNALS):
        variance = state.covariance[signal, signal]
        if variance != 0:  # a signal that started without variance is left out for good
            state.covariance[signal, signal] += max(_PRIOR - variance, 0.0) / _DRIFT_LABELS
    _learn_trust(sums, signals, target, weight, loss, expected)


@compiled(error_model="numpy", inline="always")
def _learn_noise(sums: Any, expected: float, target: float, loss: Loss) -> float:
    """Update a regression's running noise in the record `sums`. Return the variance by which to weigh this label."""
    noise_before = sums.noise
    squared_error = loss.gradient(expected, target) ** 2 / loss.curvature(expected, target)
    sums.noise += (squared_error - noise_before) / min(sums.labels + 2, _NOISE_LABELS)
    # A skewed label must not set its own weight, or the large ones would count for less.
    noise = noise_before if loss.log_link else sums.noise
    return noise + _LEAST_NOISE


@compiled(error_model="numpy", inline="always")
def _step_weights(state: Weighing, signals: Array, target: Array, weight: float, loss: Loss, scratch: Scratch) -> None:
    """Take the Kalman step of the signals' weights on one label. `scratch.expected` holds their prediction of it.

    The classes share the weights. So each class first narrows the covariance, and the means then take one Newton step.
    """
    outputs = loss.outputs(len(target))
    expected, centres, inputs, gain, slope = scratch
    for signal in range(SIGNALS):
        centres[signal] = _centre(signals, signal, expected, loss)
        slope[signal] = 0.0
    for output in range(outputs):
        error = -weight * loss.gradient(expected[output], target[output])
        curvature = weight * centred_curvature(loss, expected, output, target[output])
        for signal in range(SIGNALS):
            inputs[signal] = signals[signal, output] - centres[signal]
            slope[signal] += error * inputs[signal]
        variance = kalman.project(state.covariance, inputs, gain, SIGNALS)
        news = kalman.innovation(error, curvature, variance)
        kalman.full_step_covariance(state.covariance, gain, SIGNALS, news, 1.0)
        if outputs == 1:  # the same as the Newton step below, and cheaper
            kalman.full_step_means(state.weights, gain, SIGNALS, news)
    if outputs > 1:
        for signal in range(SIGNALS):
            state.weights[signal] += _dot(state.covariance[signal], slope)


@compiled(error_model="numpy", inline="always")
def _learn_trust(sums: Any, signals: Array, target: Array, weight: float, loss: Loss, expected: Array) -> None:
    """Add one label to the record `sums`, which holds the discounted loss as a quadratic in the trust.

    The label's loss is expanded around the trust that has been best so far. `expected` [outputs] is scratch.
    """
    outputs = loss.outputs(len(target))
    best_trust = min(max(sums.support / (sums.curvature + _TRUST_RIDGE), 0.0), 1.0)
    for output in range(outputs):
        expected[output] = signals[BASE, output] + best_trust * signals[PROPOSAL, output]
    loss.link(expected)
    centre = _centre(signals, PROPOSAL, expected, loss)
    discount = 1 - 1 / _TRUST_LABELS
    sums.curvature *= discount
    sums.support *= discount
    sums.support_variance *= discount * discount
    for output in range(outputs):
        proposal = signals[PROPOSAL, output] - centre
        error = -loss.gradient(expected[output], target[output])
        curvature = weight * centred_curvature(loss, expected, output, target[output]) * proposal * proposal
        support = curvature * best_trust + weight * error * proposal
        sums.curvature += curvature
        sums.support += support
        sums.burst_support += support


@compiled(inline="always")
def _centre(signals: Array, signal: int, expected: Array, loss: Loss) -> float:
    """A signal's mean over the classes, under their `expected` probabilities, or 0 if there is one output.

    It is taken off the signal, since softmax sees only the differences between the classes' scores.
    """
    total = 0.0
    if loss.outputs(len(expected)) > 1:
        for output in range(len(expected)):
            total += signals[signal, output] * expected[output]
    return total
