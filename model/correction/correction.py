"""The correction, which makes each label count for the very next prediction.

    corrected score = base margin + trust * (weights . signals)

The base margin is the stacker's score. `signals` says what the latest labels tell about an event, and `weighing` learns
the weights and the trust. This file runs both, event by event. An event is always corrected before its label is read.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..arrays import Array, State, nest, section
from ..compiled import REORDERED, compiled
from ..logged import LoggedPredictions
from ..losses import Loss, largest_surprise
from ..model import Model
from . import field_filters, readout, weighing
from .signals import BASE, SIGNALS, Signals, filter_row, learn_means, read
from .weighing import PROPOSAL, Weighing

Weigh = Callable[[LoggedPredictions], Array]  # gives the rows' weights, [n]


class ForeseenLabels(NamedTuple):
    """The labels that come while a batch of n new rows arrives. Each counts for the rows that come after it."""

    earlier: list[LoggedPredictions]  # m earlier rows in all, with their labels
    labels: Array  # [n]: those of the new rows
    times: Array  # [m + n]: when each of these may be learned. Those that come after the last row are not used
    event_times: Array  # [n]


class _Events(NamedTuple):
    """A batch, as the compiled loop takes it."""

    keys: Array  # uint64 [n, fields]: as `Model.filter_keys` gives them
    embeddings: Array  # float32 [n, embedding], or [n, 0] if they are not at hand
    signals: Array  # float32 [n, signals and the proposal, outputs]; the base margin is there from the start
    targets: Array  # [n, outputs]
    weights: Array  # [n]; 0 for an event that is not to be learned
    arriving: bool  # they are to be corrected. If not, they were corrected earlier, and now their labels have come
    fade_signals: bool  # each arrival fades the signals, until the next label


class _Scratch(NamedTuple):
    """Room for the loop over the events, which is quicker for allocating nothing."""

    rows: Array  # uint64 [fields]: an event's in the table of `field_filters`
    base: Array  # [outputs]: its base margin
    expected: Array  # [outputs]: that through the link
    readout_inputs: Array  # [axes + 1]
    readout_gain: Array  # [axes + 1]
    lookup: field_filters.Lookup
    weighing: weighing.Scratch


class Correction:
    """It belongs to the learner: a model that is not told each label at once has no use for it."""

    def __init__(self, model: Model, state: State) -> None:
        """An empty `state` starts afresh. A saved one is changed in place from here on."""
        self._outputs = model.task.outputs
        self._embedding_size = model.embedding_size
        if state:
            self._signals = Signals.restore(section(state, "signals"))
            self._weighing = Weighing.restore(section(state, "weighing"))
            self._last_good = Weighing.restore(section(state, "kept"))
        else:
            self._signals = Signals.start(self._outputs, self._embedding_size)
            self._weighing = Weighing.start(monotone=bool(model.schema.monotone))
            self._last_good = self._weighing.copy()

    def state(self) -> State:
        return nest(signals=self._signals.state(), weighing=self._weighing.state(), kept=self._last_good.state())

    def keep(self) -> None:
        """Mark the labels so far as good: `take_back` returns to the present weights and trust."""
        self._last_good = self._weighing.copy()

    def take_back(self) -> None:
        """Forget the labels since the last `keep`. The signals, whose memory is short, start afresh."""
        self._signals = Signals.start(self._outputs, self._embedding_size)
        self._weighing = self._last_good.copy()

    def correct(self, model: Model, logged: LoggedPredictions, weights: Array | None = None) -> Array:
        """Return the corrected predictions of new rows, and note them and their signals in `logged`.

        With the rows' `weights`, their labels are learned too, and each counts from the next event on.
        """
        events = self._events(model, logged, weights, arriving=True)
        scores = _run_batch(self._signals, self._weighing, events, model.task.loss)
        logged.corrected = model.mixed_with(logged, model.task.predictions(scores, logged))
        return logged.corrected

    def correct_among(self, model: Model, logged: LoggedPredictions, late: ForeseenLabels, weigh: Weigh) -> Array:
        """As `correct`, while each of the `late` labels is learned at its time. `weigh` gives rows' weights."""
        events = self._events(model, logged, None, arriving=True)
        labelled = LoggedPredictions.join([*late.earlier, logged.replace(labels=late.labels)])
        labels = self._events(model, labelled, weigh(labelled), arriving=False)
        labels = labels._replace(embeddings=np.empty((len(labelled), 0), np.float32))  # as for any row that has waited
        # A new row's label must find the signals that the row got on its arrival.
        logged.signals = labels.signals[-len(logged) :]
        events = events._replace(signals=logged.signals)
        order = late.times.argsort(kind="stable")
        heard = late.times[order].searchsorted(late.event_times)  # [n]: how many labels come before each row
        scores = _run_in_turns(self._signals, self._weighing, events, labels, order, heard, model.task.loss)
        logged.corrected = model.mixed_with(logged, model.task.predictions(scores, logged))
        return logged.corrected

    def preview(self, model: Model, logged: LoggedPredictions) -> Array:
        """As `correct`, for events that have not happened, and so must not fade the signals."""
        counts = self._signals.counts[0]
        idle = counts["idle"]
        predictions = self.correct(model, logged)
        counts["idle"] = idle
        return predictions

    def learn(self, model: Model, logged: LoggedPredictions, weights: Array) -> None:
        """Learn labels that have come some time after their events. Events that were never corrected are skipped."""
        if logged.signals is not None:
            labels = self._events(model, logged, weights, arriving=False)
            _run_batch(self._signals, self._weighing, labels, model.task.loss)

    def _events(self, model: Model, logged: LoggedPredictions, weights: Array | None, arriving: bool) -> _Events:
        """The rows as the compiled loop takes them. It corrects them if they are `arriving`, and learns their labels
        if there are `weights`. Arriving rows get room for their signals in `logged`."""
        if arriving:
            logged.signals = np.zeros((len(logged), SIGNALS + 1, model.task.outputs), np.float32)
            logged.signals[:, BASE] = model.base_margins(logged)
        if weights is None:
            targets = np.zeros(logged.predictions.shape)
            event_weights = np.zeros(len(targets))
        else:
            targets = model.task.targets(logged).astype(np.float64)
            event_weights = _event_weights(model, logged, weights)
            event_weights[np.isnan(logged.labels)] = 0
        return _Events(
            keys=model.filter_keys(logged),
            embeddings=model.embeddings(logged),
            signals=np.ascontiguousarray(logged.signals),
            targets=targets,
            weights=event_weights,
            arriving=arriving,
            # Fading would give unlike corrections to two events that differ only in a monotone column.
            fade_signals=not model.schema.monotone,
        )


def _event_weights(model: Model, logged: LoggedPredictions, weights: Array) -> Array:
    """The rows' `weights`, scaled for learning. The correction sees every event, even where the model samples them."""
    if model.settings.negative_rate < 1:
        return model.task.unsampled_weights(weights)
    return model.task.weights(logged, weights)


@compiled(nogil=True)
def _run_in_turns(
    state: Signals, weighed: Weighing, events: _Events, labels: _Events, order: Array, heard: Array, loss: Loss
) -> Array:
    """Correct each of `events` once the first `heard[event]` `labels`, by `order`, are learned. Return the scores."""
    scores = np.empty(events.targets.shape)
    learned = 0
    for event in range(len(scores)):
        for label in order[learned : heard[event]]:
            _run_batch(state, weighed, _one(labels, label), loss)
        learned = heard[event]
        scores[event] = _run_batch(state, weighed, _one(events, event), loss)[0]
    return scores


@compiled()
def _one(events: _Events, place: int) -> _Events:
    """A batch of views of that one event."""
    span = slice(place, place + 1)
    return _Events(
        events.keys[span],
        events.embeddings[span],
        events.signals[span],
        events.targets[span],
        events.weights[span],
        events.arriving,
        events.fade_signals,
    )


@compiled(nogil=True)
def _run_batch(state: Signals, weighed: Weighing, events: _Events, loss: Loss) -> Array:
    """Make room for `_run_events` and call it. Return the corrected scores [n, outputs]."""
    outputs = events.targets.shape[1]
    scratch = _Scratch(
        rows=np.empty(events.keys.shape[1], np.uint64),
        base=np.empty(outputs),
        expected=np.empty(outputs),
        readout_inputs=np.empty(len(state.covariance)),
        readout_gain=np.empty(len(state.covariance)),
        lookup=field_filters.empty_lookup(outputs, events.keys.shape[1]),
        weighing=weighing.empty_scratch(outputs),
    )
    scores = np.zeros(events.targets.shape)
    _run_events(state, weighed, events, loss, scratch, scores)
    return scores


@compiled(allocates=False, error_model="numpy", fastmath=REORDERED)
def _run_events(
    state: Signals, weighed: Weighing, events: _Events, loss: Loss, scratch: _Scratch, scores: Array
) -> None:
    """For each event in turn: if it is arriving, fill in its signals and its row of `scores`; then learn its label."""
    outputs = loss.outputs(scores.shape[1])
    largest_proposal = loss.largest_score / 2
    counts = state.counts[0]
    rows = scratch.rows
    base = scratch.base
    expected = scratch.expected
    lookup = scratch.lookup
    has_embeddings = events.embeddings.shape[1] > 0
    input_count = len(state.centre) + 1 if has_embeddings else 0
    inputs = scratch.readout_inputs[:input_count]
    for event in range(len(scores)):
        signals = events.signals[event]
        for field in range(len(rows)):
            rows[field] = filter_row(events.keys[event, field], field, len(state.filters))
        for output in range(outputs):
            base[output] = signals[BASE, output]
            expected[output] = base[output]
        loss.link(expected)
        if has_embeddings:
            readout.fill_inputs(events.embeddings[event], state.centre, counts.embedding_variance, inputs)

        # Correct the event.
        idle = counts.idle
        if events.arriving:
            field_filters.look_up(state.filters, rows, counts.labels + idle, outputs, lookup)
            read(state, lookup.sums, inputs, base, expected, loss, signals)
            weighing.end_burst(weighed)
            trust = weighing.trust(weighed)
            for output in range(outputs):
                proposal = weighing.propose(weighed, signals, output)
                signals[PROPOSAL, output] = min(max(proposal, -largest_proposal), largest_proposal)
                scores[event, output] = base[output] + trust * signals[PROPOSAL, output]
            if events.fade_signals:
                counts.idle += 1

        # Learn its label, if it has one.
        target = events.targets[event]
        weight = events.weights[event]
        if weight <= 0 or np.isnan(target[0] + base[0]):
            continue
        if loss.log_link:
            target[0] = min(target[0], expected[0] + largest_surprise(loss, expected[0], weight))
        elif loss.free_variance:
            target[0] = weighing.clip_target(weighed, base[0], target[0])
        weighing.learn(weighed, signals, target, weight, loss, scratch.weighing)
        if idle or not events.arriving:  # learning needs the weights without the fading of idle events
            field_filters.look_up(state.filters, rows, counts.labels, outputs, lookup)
        field_filters.learn(state.filters, rows, counts.labels, lookup, base, target, weight, loss)
        learn_means(state, base, expected, target, weight, loss)
        if has_embeddings:
            gain = scratch.readout_gain
            readout.learn(state.readout, state.covariance, inputs, base, target, weight, loss, expected, gain)
            readout.learn_scale(events.embeddings[event], state.centre, counts)
        counts.labels += 1
        counts.idle = 0
