"""corrected score = base margin + trust * (weights . signals), event by event."""

from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, copied, nest, section
from ..compiled import REORDERED, compiled
from ..losses import Loss, largest_surprise
from ..model import LoggedPredictions, Model
from . import signals as news
from . import weighing
from .signals import BASE, IDLE, SIGNALS, Signals
from .weighing import PROPOSAL, Weighing

# Rows of the loop's scratch array. Its steps share the first five, and from `_AGED` on there is one for each filter.
_BASE_SCORES, _EXPECTED, _SUMS, _INPUTS, _AGED = range(5, 10)


class _Events(NamedTuple):
    rows: Array  # uint64 [n, fields]: in the filters' table
    embeddings: Array  # float32 [n, embedding], or [n, 0] if they are not at hand
    signals: Array  # float32 [n, signals and the proposal, outputs]; the base margin is there from the start
    targets: Array  # NaN for an event that is not to be learned
    weights: Array
    fade: bool  # each one fades the signals, until the next label


class Correction:
    """It belongs to the learner: a model that is not told each label at once has no use for it."""

    def __init__(self, model: Model, state: State) -> None:
        """The correction works on `state` itself."""
        self._sizes = model.task.outputs, model.embedding_size
        self._signals = Signals(**section(state, "signals")) if state else Signals.start(*self._sizes)
        self._weighing, self._kept = (
            Weighing(**section(state, name)) if state else Weighing.start(bool(model.schema.monotone))
            for name in ("weighing", "kept")
        )

    def state(self) -> State:
        return nest(signals=self._signals._asdict(), weighing=self._weighing._asdict(), kept=self._kept._asdict())

    def keep(self) -> None:
        """The labels so far are good."""
        self._kept = Weighing(**copied(self._weighing._asdict()))

    def take_back(self) -> None:
        """Forget the labels since the last `keep`."""
        self._signals, self._weighing = Signals.start(*self._sizes), Weighing(**copied(self._kept._asdict()))

    def correct(self, model: Model, logged: LoggedPredictions, weights: Array | None = None) -> Array:
        """Add `signals` and `corrected` to new rows. With `weights`, each label counts from the next event on."""
        logged.signals = np.zeros((len(logged), SIGNALS + 1, model.task.outputs), np.float32)
        logged.signals[:, BASE] = model.base_margins(logged)
        logged.corrected = model.task.predictions(self._run(model, logged, weights, arriving=True), logged)
        return logged.corrected

    def preview(self, model: Model, logged: LoggedPredictions) -> Array:
        """The corrected predictions, without counting the events."""
        idle = self._signals.counts[IDLE]
        predictions = self.correct(model, logged)
        self._signals.counts[IDLE] = idle
        return predictions

    def learn(self, model: Model, logged: LoggedPredictions, weights: Array) -> None:
        """Labels that have come some time after their events were corrected."""
        if logged.signals is not None:
            self._run(model, logged, weights, arriving=False)

    def _run(self, model: Model, logged: LoggedPredictions, weights: Array | None, arriving: bool) -> Array:
        targets = model.task.targets(logged).astype(np.float64)
        targets[np.isnan(logged.labels) | (True if weights is None else weights <= 0)] = np.nan
        events = _Events(
            news.filter_rows(model.filter_keys(logged), len(self._signals.filters)),
            model.embeddings(logged),
            np.ascontiguousarray(logged.signals),
            targets,
            np.zeros(len(logged)) if weights is None else _weights(model, logged, weights),
            not model.schema.monotone,  # else two events that differ only in such a column would be corrected unlike
        )
        scores, width = np.zeros(targets.shape), max(SIGNALS + 5 * targets.shape[1], len(self._signals.covariance))
        room = np.empty((_AGED + events.rows.shape[1], width))
        _steps(self._signals, self._weighing, events, arriving, model.task.loss, scores, room)
        return scores


def _weights(model: Model, logged: LoggedPredictions, weights: Array) -> Array:
    task = model.task
    return task.unsampled_weights(weights) if model.settings.negative_rate < 1 else task.weights(logged, weights)


@compiled(allocates=False, nogil=True, error_model="numpy", fastmath=REORDERED)
def _steps(
    state: Signals,
    weighed: Weighing,
    events: _Events,
    arriving: bool,
    loss: Loss,
    scores: Array,
    room: Array,
) -> None:
    """Fill in the corrected `scores`, if the events are `arriving`."""
    count, outputs, limit = len(scores), loss.outputs(scores.shape[1]), loss.largest_score / 2
    embedded = events.embeddings.shape[1] > 0
    base, expected, sums, aged = room[_BASE_SCORES, :outputs], room[_EXPECTED, :outputs], room[_SUMS], room[_AGED:]
    inputs = room[_INPUTS, : len(state.centre) + 1 if embedded else 0]
    for event in range(count):
        signals, rows, target = events.signals[event], events.rows[event], events.targets[event]
        for output in range(outputs):
            base[output] = expected[output] = signals[BASE, output]
        loss.link(expected)
        if embedded:
            news.place(state, events.embeddings[event], inputs)
        idle = state.counts[IDLE]
        if arriving:
            news.age_filters(state, rows, idle, outputs, aged, sums)
            news.read(state, sums, inputs, base, expected, loss, signals)
            for output in range(outputs):
                signals[PROPOSAL, output] = min(max(weighing.propose(weighed, signals, output), -limit), limit)
                scores[event, output] = base[output] + weighing.trust(weighed) * signals[PROPOSAL, output]
            state.counts[IDLE] += events.fade
        if np.isnan(target[0] + base[0]):
            continue
        weight = events.weights[event]
        if loss.log_link:
            target[0] = min(target[0], expected[0] + largest_surprise(loss, expected[0], weight))
        elif loss.free_variance:
            target[0] = weighing.clipped(weighed, base[0], target[0])
        weighing.learn(weighed, signals, target, weight, loss, room)
        if idle or not arriving:
            news.age_filters(state, rows, 0.0, outputs, aged, sums)
        news.learn_filters(state, rows, aged, sums, base, target, weight, loss)
        if embedded:
            news.learn_readout(state, events.embeddings[event], inputs, base, target, weight, loss, room)
        news.learn_means(state, base, expected, target, weight, loss)
