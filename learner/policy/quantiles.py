"""Adds quantiles of the label to a regression's predictions."""

from typing import Self

import numpy as np

from ...model.arrays import Array, State, copied, section, without
from ...model.correction.signals import filter_rows
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.numbers import Numbers
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.models import model_of
from ...store.version import Version
from ..labels.corrections import label_changes
from ..monitoring.recent_scores import still_valid
from ..stage import Answer, Arrival, Context, Stage
from ..training.replay_buffer import ReplayBuffer
from .calibration import Sample
from .conformal import CENTRE, KEY, OFFSETS, ROWS, SPREAD, Conformal, bounds
from .fading_counts import FadingCounts

_CELLS_PER_UNIT, _LAST_CELL = 4, 40  # into which predictions fall, in the unit of the scores
_LARGEST_CODE = 60  # a whole number up to this, such as an hour, has weights of its own. Others share their bucket's
_STEADY_PACE = 0.1  # for bounds that no later label will put right
_COVERAGE_EVENTS = 5000
_ENOUGH_TO_CALIBRATE = 500  # events, which set a median's coverage to within about 2%
_SIZE_MARGIN = 0.5  # over the root of the events: about the standard error of a mean error, as a share of it


def check_quantiles(levels: tuple[float, ...], schema: Schema) -> None:
    if levels and schema.classes:
        raise DeepGBMError(f"--quantiles is for a regression, and this model's task is {schema.task}")


def by_level(quantiles: Array | None) -> dict[str, Array]:
    """An answer's, as columns."""
    return {} if quantiles is None else {level: quantiles[level] for level in quantiles.dtype.names or ()}


def coverage(state: State) -> dict[str, float]:
    """For each level, the share of the latest labels that were at or below its bound."""
    if not state or not (events := state["covered"][-1]):
        return {}
    shares = (state["covered"][:-1] / events).clip(0, 1)
    return dict(zip(map(str, state["levels"].tolist()), shares.tolist(), strict=True))


class Quantiles(Stage):
    """A label that has never been negative is bounded by way of its square root, whose errors are more even.

    Scorers and servers have one too, which is made anew from each version and does not learn. They predict with the
    live model or with the decayed one, which may lag far behind the labels. So each has bounds of its own.
    """

    name = "quantiles"

    def __init__(
        self, levels: tuple[float, ...], model: Model, version: Version, learner: Context | None = None
    ) -> None:
        """A `learner` goes on from its saved state for these levels. Any other starts from the events in `version`."""
        check_quantiles(levels, model.schema)
        self._learner, self._columns = learner, np.dtype([(str(level), np.float64) for level in levels])
        self._for_stopped: Conformal | None = None
        state = copied(section(version.arrays, self.name)) if learner else {}
        if state and state["levels"].tolist() == list(levels):
            self._rooted, self._kept = state["rooted"], state["kept"]
            self._covered = FadingCounts(_COVERAGE_EVENTS, state["covered"], state.get("covered_keys"))
            self._cells = state["cells"]
            self._conformal = Conformal(state["levels"], state["densities"], state["table"])
        else:
            self._covered = FadingCounts(_COVERAGE_EVENTS, np.zeros(len(levels) + 1))
            self._cells = np.array([-_LAST_CELL, _LAST_CELL])
            self._fit(np.array(levels), model, version)
            self.keep()

    def _fit(self, levels: Array, model: Model, version: Version) -> None:
        """The replay buffer shows how the spread varies. The trees have seen it, so later events set the width."""
        examples, recent = _replayed(model, version), _recent(version, corrected=bool(self._learner))
        if recent and not examples:
            examples, recent = recent[: len(recent) // 2], recent[len(recent) // 2 :]
        self._rooted = np.array([model.task.nonnegative and bool(examples)])
        if not examples:
            self._cells *= not model.schema.monotone
            self._conformal = Conformal.start(
                levels, 0.8 * version.header.scores.get("rmse", 0) or model.task.label_scale
            )
            return
        if model.schema.monotone:  # `_least` looks at each cell, so only at those that have been seen
            self._cells = np.quantile(self._cells_of(model, examples.predictions), [0.01, 0.99], method="nearest")
        (rows, centres), labels = self._inputs(model, examples, examples.predictions), self._root(examples.labels)
        sizes = np.abs(labels - centres)
        self._conformal = Conformal.start(levels, float(sizes.clip(max=np.quantile(sizes, 0.99)).mean()) or 1e-9)
        self._conformal.give(rows, centres, labels, 1.0 if self._learner else _STEADY_PACE)
        if recent:
            self._calibrate(model, version, recent)

    def _calibrate(self, model: Model, version: Version, recent: LoggedPredictions) -> None:
        """Bounds hold only around the predictions that they were calibrated on, so those must be the model's own."""
        logged = self._sample(model, recent)
        error_size = logged.error_size() * (1 + _SIZE_MARGIN / np.sqrt(len(logged)))

        def predicted_again(by: Model) -> Sample:
            return self._sample(by, recent.replace(predictions=by.predictions(recent))).with_errors_of(error_size)

        if not self._learner:
            stopped = model if model.has_stopped else model_of(version).for_serving()
            sample = self._filled_up(predicted_again(stopped), stopped, error_size)
            self._for_stopped = self._conformal.calibrated(sample, by_group=True)
        inherited = recent.inherited is not None and bool((recent.inherited == 1).all())
        sample = self._filled_up(predicted_again(model) if inherited else logged, model, error_size)
        # A stream starts an unknown while after the table, and a learner's labels soon say how its groups differ.
        self._conformal = self._conformal.calibrated(sample, by_group=not (inherited and self._learner))

    def _filled_up(self, sample: Sample, model: Model, error_size: float) -> Sample:
        """If it is small, with events that `model` has learned. `error_size` is its error on new ones."""
        lacking = _ENOUGH_TO_CALIBRATE - len(sample)
        learned = _learned(model) if lacking > 0 else None
        if not learned:
            return sample
        more = self._sample(model, learned, min(lacking / len(learned), 1.0))
        return Sample.join([sample, more.with_errors_of(error_size)])

    def _sample(self, model: Model, events: LoggedPredictions, weight: float = 1.0) -> Sample:
        """An event whose bounds are narrower than usual weighs that much less.

        A group with one label, such as tips in cash, falls on one side of a bound as a whole. It loses next to nothing
        by a shift, and must not decide the shift of the others.
        """
        rows, centres = self._inputs(model, events, events.predictions)
        widths = self._conformal.give(rows, centres, np.full(len(events), np.nan))[:, SPREAD]
        if self._rooted[0]:  # back in the label's unit
            widths = widths * (widths + 2 * np.abs(centres))
        return Sample(rows, centres, self._root(events.labels), weight * np.minimum(widths / widths.mean(), 1))

    def _conformal_of(self, model: Model) -> Conformal:
        return self._for_stopped if self._for_stopped and model.has_stopped else self._conformal

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        levels, version = context.policy.quantiles, context.version
        return cls(levels, context.model, version, context) if levels and version else None

    def _root(self, values: Array) -> Array:
        return np.sign(values) * np.sqrt(np.abs(values)) if self._rooted[0] else values

    def _bounds(self, model: Model, given: Array) -> Array:
        found = bounds(given)
        found = found * np.abs(found) if self._rooted[0] else found
        return np.maximum(found, 0) if model.task.nonnegative else found

    def _cells_of(self, model: Model, predictions: Array) -> Array:
        scores = model.task.loss.margins((predictions - model.task.label_mean) / model.task.label_scale)
        return np.floor(scores * _CELLS_PER_UNIT).clip(*self._cells).astype(int)

    def _inputs(self, model: Model, rows: Rows, predictions: Array) -> tuple[Array, Array]:
        """Each event's rows in the table, and the centre of its bounds."""
        numbers, cells = (rows := model.held(rows)).numbers, self._cells_of(model, predictions)
        codes = (np.abs(numbers) <= _LARGEST_CODE) & (numbers == np.floor(numbers))
        buckets = np.where(codes, numbers, model.layout.locate(Numbers)[0].slots(rows) + 2 * _LARGEST_CODE).astype(int)
        keys = buckets, rows.categories, cells // _CELLS_PER_UNIT, cells
        # The replay buffer keeps the low half of each hash.
        keys = np.concatenate([own.astype(np.uint32) for own in keys], axis=1).astype(np.uint64) << np.uint64(16)
        return 1 + filter_rows(keys, ROWS - 1), self._root(predictions[:, 0])

    def _unlearned(self, model: Model, rows: Rows, predictions: Array) -> Array:
        given = self._conformal_of(model).give(*self._inputs(model, rows, predictions), np.full(len(rows), np.nan))
        return self._bounds(model, given)

    def _least(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """With monotone columns, no bound may be below the one that a lower prediction for that event would get."""
        least = np.full((len(rows), len(self._conformal.levels)), -np.inf)
        for cell in range(*self._cells) if model.schema.monotone else ():
            top = model.task.predictions(np.full((1, 1), (cell + 1) / _CELLS_PER_UNIT - 1e-9))
            if count := np.count_nonzero(above := predictions[:, 0] > top[0, 0]):
                least[above] = np.maximum(least[above], self._unlearned(model, rows[above], top.repeat(count, axis=0)))
        return least

    def _labels(self, logged: LoggedPredictions, wanted: bool) -> Array:
        learns = wanted and self._learner and not self._learner.progress.paused
        return np.where(logged.weights > 0, logged.labels, np.nan) if learns else np.full(len(logged), np.nan)

    def answer(self, answer: Answer) -> None:
        model, logged = answer.model, answer.logged
        labels = self._labels(logged, answer.arrival is Arrival.LABELLED_EVENT)
        least = self._least(model, logged, answer.predictions)
        given = self._conformal_of(model).give(*self._inputs(model, logged, answer.predictions), self._root(labels))
        found = np.maximum(self._bounds(model, given), least)
        answer.quantiles = found.view(self._columns)[:, 0]
        if answer.arrival is Arrival.LABELLED_EVENT:
            labelled = ~np.isnan(labels)
            self._covered.add(_covered(found[labelled], labels[labelled]))
        else:
            logged.bounds = given

    def around(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """[n, levels]. It changes nothing."""
        return np.maximum(self._unlearned(model, rows, predictions), self._least(model, rows, predictions))

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        if logged.bounds is None or not self._learner:
            return
        model, labels = self._learner.model, self._labels(logged, True)
        usable = (logged.bounds[:, KEY] == self._conformal.key) & ~np.isnan(labels)
        if not usable.any():
            return
        logged, labels, given = logged[usable], labels[usable], logged.bounds[usable]
        rows, _ = self._inputs(model, logged, logged.as_answered().predictions)
        found = self._bounds(model, given)
        keys = given[:, OFFSETS] + given[:, CENTRE]  # the same for an event's first label and its corrections
        changes = label_changes(logged)
        if len(changes.places):  # they never come together with first labels
            self._conformal.correct(rows, given, self._root(changes.earlier), self._root(changes.latest))
            self._covered.change(_covered(found, changes.latest) - _covered(found, changes.earlier), keys)
        else:
            self._conformal.learn(rows, given, self._root(labels))
            self._covered.add(_covered(found, labels), keys)

    def warm_up(self) -> None:
        rows, none = filter_rows(np.zeros((0, 1), np.uint64), ROWS), np.zeros(0)
        given = self._conformal.give(rows, none, none)
        if self._learner:
            self._conformal.correct(rows, given, none, none)

    def keep(self) -> None:
        self._kept = self._conformal.table.copy()

    def roll_back(self, undone: int) -> None:
        self._conformal.table[:] = self._kept

    def state(self) -> State:
        return self._conformal._asdict() | {
            "kept": self._kept,
            "rooted": self._rooted,
            "cells": self._cells,
            "covered": self._covered.sums,
            "covered_keys": self._covered.keys,
        }

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        return section(source.arrays, cls.name)


def _covered(found: Array, labels: Array) -> Array:
    """[n, levels + 1]: whether each bound covers its label, and then a 1 that counts the event."""
    return np.column_stack([labels[:, None] <= found, np.ones(len(labels))])


def _recent(version: Version, corrected: bool) -> LoggedPredictions | None:
    """The latest labelled events, with what was predicted before they were learned."""
    if not (arrays := section(version.arrays, "recent")):
        return None
    events = still_valid(LoggedPredictions(**arrays))
    if not corrected and events.uncorrected is not None:
        events.predictions = np.where(np.isnan(events.uncorrected), events.predictions, events.uncorrected)
    return events[events.weights > 0]


def _learned(model: Model) -> LoggedPredictions | None:
    """The model's own sample of the events that it has learned, with what it now makes of them."""
    sample = model.fallback.sample
    if not sample or not _knows_sizes(model):
        return None
    rows = Rows(**without(sample, "targets"))
    sizes = _sizes(model, rows.weights)
    labels = _labels(model, sample["targets"], sizes)
    events = LoggedPredictions(**rows.state(), labels=labels, predictions=model.predictions(rows) * sizes)
    return events[events.weights > 0]


def _knows_sizes(model: Model) -> bool:
    """Of a learned event, only the product of its weight and its exposure is kept."""
    return not (model.schema.weight and model.schema.exposure)


def _sizes(model: Model, weights: Array) -> Array | float:
    """The exposures of learned events."""
    return weights[:, None] * model.task.mean_weight if model.schema.exposure else 1.0


def _labels(model: Model, targets: Array, sizes: Array | float) -> Array:
    return ((targets * model.task.label_scale + model.task.label_mean) * sizes)[:, 0]


def _replayed(model: Model, version: Version) -> LoggedPredictions | None:
    """The replay buffer's events, with what the trees make of them."""
    buffer, task = ReplayBuffer(model.settings.replay_buffer_rows, section(version.arrays, "replay_buffer")), model.task
    if not _knows_sizes(model) or not (kept := buffer.for_refit()):
        return None
    sizes = _sizes(model, kept.weights)
    return LoggedPredictions(
        numbers=kept.dense[:, : len(model.schema.numeric)],
        categories=kept.categories,
        labels=_labels(model, kept.targets, sizes),
        predictions=task.predictions(model.trees.teacher.forest.scores(kept.dense)) * sizes,
    )
