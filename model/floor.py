"""The floor: what is published is a mixture of a few whole predictors, weighed by their loss on settled events.

The predictors are the model itself, plain LightGBM trees, and the user's own score if there is one. A forecast is what
one of them predicted when an event arrived. The weights are not negative and add up to 1, so the mixture can always
become the best predictor alone. They are Bates and Granger's (1969): those with the least squared error, here in
Pearson residuals, which agree with the task's loss to second order. A prior leans to LightGBM while evidence is scarce.

An event is settled when either outcome would have been known by now, and only such events are learned. Where the label
grows with its own delay, the open events count too, with their expected labels.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array, State
from .compiled import compiled
from .data.schema import Rows
from .task import Task

PREDICTORS: tuple[str, ...] = ("model", "lightgbm", "init_score")
MODEL, LIGHTGBM, INIT_SCORE = range(3)

_HALF_LIFE_EVENTS = 4096.0  # of the evidence: it sets a weight to about 0.1, whose error costs 0.01% of the loss
_PRIOR_SHARES = np.array([1.0, 1.0, 2.0])  # of the predictors that are there. The user's score is proven in use
_PRIOR_PRECISION = 5.0  # of each weight, so that all from 0 to 1 are likely enough
_LEAST_GAIN = 0.003  # the share of the loss that the trees must save to be worth their CPU
_GAIN_TO_WAKE = 0.006  # and to get weight again after a rest. It is higher, so that chance sets off no refit
_TRIAL_ONE_IN = 16  # updates, after which trees without weight are still asked, so that they can earn some
_LARGEST_RESIDUAL = 1e3  # standard deviations, so that one absurd forecast is soon forgotten
_SWEEPS = 32  # over the pairs of weights; three weights settle in far fewer


class PredictorScore(NamedTuple):
    weight: float
    loss: float  # on recent settled events, as the task reports it. NaN before there are any


class Evidence(NamedTuple):
    """Weighted sums over events."""

    products: Array  # [predictors, predictors]: of their Pearson residuals
    losses: Array  # [predictors]: in the label's unit
    events: Array  # [1]

    @classmethod
    def none(cls) -> "Evidence":
        count = len(PREDICTORS)
        return cls(np.zeros((count, count)), np.zeros(count), np.zeros(1))

    @classmethod
    def of(cls, task: Task, rows: Rows, forecasts: Array, targets: Array, weights: Array) -> "Evidence":
        """What labelled `rows` say of their `forecasts` [n, predictors, outputs]. `weights` are for training."""
        expected = np.stack([task.scaled(forecasts[:, place], rows) for place in range(len(PREDICTORS))])
        variances = task.loss.variances(expected.mean(axis=0))
        residuals = ((targets - expected) / np.sqrt(variances)).clip(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        products = np.einsum("n,pno,qno->pq", weights / task.outputs, residuals, residuals)
        losses = [weights @ task.loss.event_losses(forecast, rows.labels) for forecast in forecasts.swapaxes(0, 1)]
        return cls(products, np.array(losses), weights.sum(keepdims=True, dtype=float))

    def plus(self, other: "Evidence") -> "Evidence":
        return Evidence(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def times(self, factor: float) -> "Evidence":
        return Evidence(*(sums * factor for sums in self))


class Floor:
    def __init__(self, state: State) -> None:
        """An empty `state` makes one that has no evidence, and publishes the model alone until it has."""
        state = state or _first_state()
        self.weights = state["weights"]  # [predictors]
        self._settled = Evidence(state["products"], state["losses"], state["events"])
        # What the open events add for each settled one.
        self._open = Evidence(state["open_products"], state["open_losses"], state["open_events"])
        self._updates = int(state["updates"][0])

    def state(self) -> State:
        of_open = {f"open_{name}": sums for name, sums in self._open._asdict().items()}
        return self._settled._asdict() | of_open | {"weights": self.weights, "updates": np.array([self._updates])}

    @property
    def tries_trees(self) -> bool:
        """Whether it is the turn of trees without weight to predict."""
        return self._updates % _TRIAL_ONE_IN == 0

    def mixture(self, forecasts: Array) -> Array:
        """The predictions [n, outputs] for `forecasts` [n, predictors, outputs]. One without weight may be NaN."""
        weights = self.weights.tolist()
        predictions = weights[MODEL] * forecasts[:, MODEL]
        for place in (LIGHTGBM, INIT_SCORE):
            if weights[place]:
                predictions += weights[place] * forecasts[:, place]
        return predictions

    def learn(self, task: Task, rows: Rows, forecasts: Array, targets: Array, weights: Array) -> bool:
        """Add settled events to the evidence, and fade what was there. False if the trees had predicted none."""
        self._updates += 1
        judged = ~np.isnan(forecasts[:, LIGHTGBM, 0])
        count = np.count_nonzero(judged)
        if not count:
            return False
        places = slice(None) if count == len(judged) else judged
        news = Evidence.of(task, rows[places], forecasts[places], targets[places], weights[places])
        fading = 0.5 ** (count / _HALF_LIFE_EVENTS)
        self._settled = self._settled.times(fading).plus(news)
        return True

    def note_open_events(self, evidence: Evidence) -> None:
        """Replace what the open events say. `evidence` is scaled to how much they weigh beside one settled event."""
        self._open = evidence

    @property
    def has_evidence(self) -> bool:
        return bool(self._settled.events[0])

    @property
    def counts_open_events(self) -> bool:
        return bool(self._open.events[0])

    def forget(self) -> None:
        """Drop the evidence, and keep the weights until there is more."""
        self._settled = Evidence.none()
        self._open = Evidence.none()

    def _evidence(self) -> Evidence:
        return self._settled.plus(self._open.times(float(self._settled.events[0])))

    def weigh(self, task: Task, present: Array, may_rest: bool) -> None:
        """Set the weights of those that the mask `present` marks. Trees that `may_rest` get 0 if they gain little."""
        evidence = self._evidence()
        events = float(evidence.events[0])
        deviances = evidence.products
        least_squares = deviances.diagonal()[present].min()
        if task.loss.free_variance and least_squares:  # the best predictor's errors give the label's variance
            deviances = deviances * events / least_squares
        prior = _PRIOR_SHARES * present / (_PRIOR_SHARES @ present)
        least_gain = _LEAST_GAIN if self.weights[LIGHTGBM] else _GAIN_TO_WAKE
        self.weights, best = _best_weights(deviances, prior, present)
        if not (may_rest and self.weights[LIGHTGBM]):
            return
        others = present.copy()
        others[LIGHTGBM] = False
        weights_of_others, without_trees = _best_weights(deviances, prior, others)
        total_deviance = events if task.loss.free_variance else 2 * evidence.losses[MODEL]
        if without_trees - best < least_gain * total_deviance:
            self.weights = weights_of_others

    def scores(self, task: Task) -> Array:
        """[predictors]: each one's recent loss, as the task reports it. NaN before there is any evidence."""
        evidence = self._evidence()
        if not evidence.events[0]:
            return np.full(len(PREDICTORS), np.nan)
        return (evidence.losses / evidence.events[0]) ** task.loss.power


def _first_state() -> State:
    none = Evidence.none()._asdict()
    of_open = {f"open_{name}": sums for name, sums in none.items()}
    return none | of_open | {"weights": np.eye(len(PREDICTORS))[MODEL], "updates": np.zeros(1, int)}


@compiled()
def _best_weights(deviances: Array, prior: Array, allowed: Array) -> tuple[Array, float]:
    """The weights of the `allowed` predictors that minimise `w @ deviances @ w` plus a ridge towards `prior`.

    Also returns that minimum. Each step moves weight from one predictor to another, as far as that helps.
    """
    count = len(prior)
    weights = np.zeros(count)
    weights[MODEL] = 1.0
    slopes = np.empty(count)  # half the objective's derivative by each weight
    for place in range(count):
        slopes[place] = deviances[place, MODEL] + _PRIOR_PRECISION * (weights[place] - prior[place])
    for _ in range(_SWEEPS):
        for giver in range(count):
            for taker in range(giver):
                if not (allowed[giver] and allowed[taker]):
                    continue
                disagreement = deviances[giver, giver] + deviances[taker, taker] - 2 * deviances[giver, taker]
                step = (slopes[giver] - slopes[taker]) / (max(disagreement, 0.0) + 2 * _PRIOR_PRECISION)
                step = min(max(step, -weights[taker]), weights[giver])
                weights[giver] -= step
                weights[taker] += step
                for place in range(count):
                    slopes[place] += step * (deviances[place, taker] - deviances[place, giver])
                slopes[taker] += step * _PRIOR_PRECISION
                slopes[giver] -= step * _PRIOR_PRECISION
    minimum = 0.0
    for place in range(count):
        minimum += weights[place] * slopes[place] - _PRIOR_PRECISION * prior[place] * (weights[place] - prior[place])
    return weights, minimum
