"""The stage that adds quantiles of the label to a regression's predictions.

`Conformal` does the mathematics, on a table of weights: each event has some rows of it, chosen by its values and by the
cell, or narrow range, into which its prediction falls. It returns a record of what was `given`, from which `bounds`
makes the quantiles. A label that has never been negative is handled as its square root, whose errors are more even.

A learner's quantiles learn from each label. A scorer's are fitted anew to the events in each version, and do not learn.

A scorer is a process that only predicts, and a version is a saved state of the learner. A level is a quantile's share,
such as 0.9. A stopped model is one made to serve without learning, whose recent statistics have faded.
"""

from typing import Self

import numpy as np

from ...model.arrays import Array, State, copied, section
from ...model.correction.signals import filter_rows
from ...model.data.sampling import draws
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features.numbers import Numbers
from ...model.logged import LoggedPredictions
from ...model.model import Model
from ...store.models import model_of
from ...store.version import Version
from ..answer import Answer, Arrival
from ..labels.censoring import drawn_labels
from ..labels.corrections import label_changes
from ..labels.slow_outcomes import SlowOutcomes
from ..stage import Context, JoinNews, Stage, optional
from .calibration import Sample
from .conformal import CENTRE, KEY, OFFSETS, ROWS, SPREAD, Conformal, bounds
from .fading_counts import FadingCounts
from .saved_events import learned_events, recent_events, replayed_events

_CELLS_PER_UNIT = 4  # of the model's score. Narrower cells follow the spread more closely, on fewer events each
_LAST_CELL = 40  # either side of 0. Further predictions share it
_LARGEST_CODE = 60  # a whole number up to this, such as an hour, has weights of its own. Others share their bucket's
_STEADY_PACE = 0.1  # times the usual steps, for quantiles that no later label will put right
_COVERAGE_EVENTS = 5000  # over which the coverage is reported. More make it steadier, and slower to move
_ENOUGH_TO_CALIBRATE = 500  # events, which set a median's coverage to within about 2%
_SIZE_MARGIN = 0.5  # over the root of the events: about the standard error of a mean error, as a share of it
_MEAN_ERROR_PER_RMSE = 0.8  # as for normal errors


def check_quantiles(levels: tuple[float, ...], schema: Schema) -> None:
    """Refuse quantiles for a model that is no regression."""
    if levels and schema.classes:
        raise DeepGBMError(f"--quantiles is for a regression, and this model's task is {schema.task}")


def by_level(quantiles: Array | None) -> dict[str, Array]:
    """An answer's structured array of quantiles as one column for each quantile level."""
    if quantiles is None:
        return {}
    return {level: quantiles[level] for level in quantiles.dtype.names or ()}


def coverage(state: State) -> dict[str, float]:
    """From the stage's state: for each level, the share of the latest labels that were at or below its quantile."""
    if not state:
        return {}
    covered = state["covered"][:-1]
    events = state["covered"][-1]
    if not events:
        return {}
    shares = (covered / events).clip(0, 1)
    return dict(zip(map(str, state["levels"].tolist()), shares.tolist(), strict=True))


class Quantiles(Stage):
    name = "quantiles"
    _slow_outcomes = optional(SlowOutcomes)

    def __init__(
        self, levels: tuple[float, ...], model: Model, version: Version, learner: Context | None = None
    ) -> None:
        """A `learner` goes on from its saved state, if that has these levels. Else they are fitted to `version`."""
        check_quantiles(levels, model.schema)
        self._learner = learner
        self._columns = np.dtype([(str(level), np.float64) for level in levels])
        # A scorer predicts with the live model or with the decayed one, whose errors differ. This is for the second.
        self._for_stopped: Conformal | None = None
        state = copied(section(version.arrays, self.name)) if learner else {}
        if state and state["levels"].tolist() == list(levels):
            self._conformal = Conformal(state["levels"], state["densities"], state["table"])
            self._kept = state["kept"]  # the table at the last `keep`
            self._rooted = state["rooted"]  # bool [1]: labels are handled as their square roots
            self._cell_range = state["cells"]  # the lowest cell and the highest
            self._covered = FadingCounts(_COVERAGE_EVENTS, state["covered"], state["covered_keys"])
        else:
            self._covered = FadingCounts(_COVERAGE_EVENTS, np.zeros(len(levels) + 1))
            self._cell_range = np.array([-_LAST_CELL, _LAST_CELL])
            self._fit(np.array(levels), model, version)
            self.keep()

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        """The stage, if quantiles are asked for and there is a version to fit them to."""
        levels = context.policy.quantiles
        if not levels or context.version is None:
            return None
        return cls(levels, context.model, context.version, context if context.role.learns else None)

    # Fitting to a version

    def _fit(self, levels: Array, model: Model, version: Version) -> None:
        """Fit the table to the version's replay buffer, and calibrate it on the recent events.

        The buffer shows how the spread varies. The trees have seen it, so the width needs events that they have not.
        """
        fitting = replayed_events(model, version)
        recent = recent_events(version, corrected=self._learner is not None)
        if recent and not fitting:
            half = len(recent) // 2
            fitting = recent[:half]
            recent = recent[half:]
        self._rooted = np.array([model.task.nonnegative and bool(fitting)])
        if not fitting:
            if model.schema.monotone:
                self._cell_range[:] = 0
            mean_error = _MEAN_ERROR_PER_RMSE * version.header.scores.get("rmse", 0)
            self._conformal = Conformal.start(levels, mean_error or model.task.label_scale)
            return
        if model.schema.monotone:  # `_monotone_floor` visits each cell, so keep to those that have been seen
            seen_cells = self._cells(model, fitting.predictions)
            self._cell_range = np.quantile(seen_cells, [0.01, 0.99], method="nearest")
        table_rows, centres = self._inputs(model, fitting, fitting.predictions)
        labels = self._root(fitting.labels)
        errors = np.abs(labels - centres)
        mean_error = float(errors.clip(max=np.quantile(errors, 0.99)).mean())
        self._conformal = Conformal.start(levels, mean_error or 1e-9)
        self._conformal.give(table_rows, centres, labels, 1.0 if self._learner else _STEADY_PACE)
        if recent:
            self._calibrate(model, version, recent)

    def _calibrate(self, model: Model, version: Version, recent: LoggedPredictions) -> None:
        """Shift the quantiles to cover their share of the `recent` labels: for the live model, and a stopped one.

        Quantiles hold only around the predictions that they were calibrated on, so those must be that model's.
        """
        as_logged = self._sample(model, recent)
        error_size = as_logged.error_size() * (1 + _SIZE_MARGIN / np.sqrt(len(as_logged)))
        if not self._learner:
            stopped = model if model.has_stopped else model_of(version).for_serving()
            sample = self._filled_up(self._predicted_again(stopped, recent, error_size), stopped, error_size)
            self._for_stopped = self._conformal.calibrated(sample, by_group=True)
        by_another_model = recent.inherited is not None and bool((recent.inherited == 1).all())
        sample = self._predicted_again(model, recent, error_size) if by_another_model else as_logged
        sample = self._filled_up(sample, model, error_size)
        # A stream starts an unknown while after the table, and a learner's labels soon say how its groups differ.
        self._conformal = self._conformal.calibrated(sample, by_group=not (by_another_model and self._learner))

    def _predicted_again(self, model: Model, events: LoggedPredictions, error_size: float) -> Sample:
        """`events` as `model` predicts them. It has learned them, so their errors are scaled to those of new events."""
        predicted = events.replace(predictions=model.predictions(events))
        return self._sample(model, predicted).with_errors_of(error_size)

    def _filled_up(self, sample: Sample, model: Model, error_size: float) -> Sample:
        """`sample`, and if it is too small to calibrate on, learned events with errors scaled to `error_size`."""
        lacking = _ENOUGH_TO_CALIBRATE - len(sample)
        learned = learned_events(model) if lacking > 0 else None
        if not learned:
            return sample
        more = self._sample(model, learned, weight=min(lacking / len(learned), 1.0))
        return Sample.join([sample, more.with_errors_of(error_size)])

    def _sample(self, model: Model, events: LoggedPredictions, weight: float = 1.0) -> Sample:
        """`events` in the form for calibrating. One whose quantiles are narrower than usual weighs that much less.

        A group with one label, such as tips in cash, falls on one side of a quantile as a whole. It loses next to
        nothing by a shift, and must not decide the shift of the others.
        """
        table_rows, centres = self._inputs(model, events, events.predictions)
        widths = self._conformal.give(table_rows, centres, _no_labels(events))[:, SPREAD]
        if self._rooted[0]:  # back in the label's unit
            widths = widths * (widths + 2 * np.abs(centres))
        weights = weight * np.minimum(widths / widths.mean(), 1)
        return Sample(table_rows, centres, self._root(events.labels), weights)

    # Giving quantiles

    def answer(self, answer: Answer) -> None:
        """Add the quantiles to `answer`. A row that brings its label counts for the rows after it.

        Each row keeps a record of what it was given, for a label that comes later, or to another learner.
        """
        model = answer.model
        logged = answer.logged
        brings_labels = answer.arrival is Arrival.LABELLED_EVENT
        labels = self._labels_to_learn(logged) if brings_labels else _no_labels(logged)
        floor = self._monotone_floor(model, logged, answer.predictions)
        table_rows, centres = self._inputs(model, logged, answer.predictions)
        given = self._conformal_for(model).give(table_rows, centres, self._root(labels))
        quantiles = np.maximum(self._quantiles(model, given), floor)
        answer.quantiles = quantiles.view(self._columns)[:, 0]
        logged.bounds = given
        if brings_labels:
            labelled = ~np.isnan(labels)
            self._covered.add(_covered(quantiles[labelled], labels[labelled]))

    def _conformal_for(self, model: Model) -> Conformal:
        """The table that was calibrated for this kind of model: a stopped one, or the live one."""
        return self._for_stopped if self._for_stopped and model.has_stopped else self._conformal

    def _root(self, values: Array) -> Array:
        """Labels or predictions in the table's unit: their signed square roots, if it works on those."""
        return np.sign(values) * np.sqrt(np.abs(values)) if self._rooted[0] else values

    def _quantiles(self, model: Model, given: Array) -> Array:
        """[n, levels]: the quantiles in the label's unit, from the record of what was `given`."""
        quantiles = bounds(given)
        if self._rooted[0]:
            quantiles = quantiles * np.abs(quantiles)
        return np.maximum(quantiles, 0) if model.task.nonnegative else quantiles

    def _cells(self, model: Model, predictions: Array) -> Array:
        """int [n, 1]: the cell into which each of `predictions` [n, 1] falls."""
        scores = model.task.loss.margins((predictions - model.task.label_mean) / model.task.label_scale)
        return np.floor(scores * _CELLS_PER_UNIT).clip(*self._cell_range).astype(int)

    def _inputs(self, model: Model, rows: Rows, predictions: Array) -> tuple[Array, Array]:
        """What `Conformal` needs of events: their rows in its table [n, keys], and their quantiles' centres [n].

        An event has a row for each number and each category, and two for its prediction: a coarse one and a fine one.
        """
        rows = model.held(rows)
        numbers = rows.numbers
        is_code = (np.abs(numbers) <= _LARGEST_CODE) & (numbers == np.floor(numbers))
        buckets = model.layout.locate(Numbers)[0].slots(rows) + 2 * _LARGEST_CODE  # apart from the codes
        number_keys = np.where(is_code, numbers, buckets).astype(int)
        cells = self._cells(model, predictions)
        groups = number_keys, model.layout.category_keys(rows.categories), cells // _CELLS_PER_UNIT, cells
        # Only the low half of each hash counts, since a released version's replay buffer has no more.
        low_halves = np.concatenate([keys.astype(np.uint32) for keys in groups], axis=1)
        keys = low_halves.astype(np.uint64) << np.uint64(16)
        table_rows = 1 + filter_rows(keys, ROWS - 1)  # row 0 is the whole stream's
        return table_rows, self._root(predictions[:, 0])

    def _monotone_floor(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """[n, levels]: the highest quantiles that each event would get with a prediction in a lower cell.

        With monotone columns, no quantile may be below these. Without any, they are minus infinity.
        """
        floor = np.full((len(rows), len(self._conformal.levels)), -np.inf)
        if not model.schema.monotone:
            return floor
        for cell in range(*self._cell_range):
            top_of_cell = model.task.predictions(np.full((1, 1), (cell + 1) / _CELLS_PER_UNIT - 1e-9))
            above = predictions[:, 0] > top_of_cell[0, 0]
            if count := np.count_nonzero(above):
                lower = self._around(model, rows[above], top_of_cell.repeat(count, axis=0))
                floor[above] = np.maximum(floor[above], lower)
        return floor

    def _around(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """[n, levels]: the quantiles that `rows` would get with these `predictions`. It changes nothing."""
        table_rows, centres = self._inputs(model, rows, predictions)
        return self._quantiles(model, self._conformal_for(model).give(table_rows, centres, _no_labels(rows)))

    # Learning

    def _labels_to_learn(self, logged: LoggedPredictions) -> Array:
        """[n]: the labels, but NaN for an event without weight, and for all in a scorer or during a pause."""
        if not self._learner or self._learner.progress.paused:
            return _no_labels(logged)
        return np.where(logged.weights > 0, logged.labels, np.nan)

    def note_join(self, news: JoinNews) -> None:
        """Count the events whose waits have ended, each with a label that is drawn from beyond the wait.

        Where the label is a duration, those are the longest. The quantiles would else cover too few, and not know it.
        """
        expired = news.joined.expired
        delays = self._slow_outcomes.delays if self._slow_outcomes else None
        if not (expired and delays and self._learner):
            return
        progress = self._learner.progress
        earlier = progress.outcomes["expired"]
        serials = earlier + np.arange(len(expired))
        uniform = np.column_stack([draws(serials), draws(serials * 2**0.5)])  # two unrelated sequences
        labelled = progress.label_outcomes["joined"]
        labels = drawn_labels(delays, labelled, earlier + len(expired), self._learner.join.label_wait, uniform)
        self.note_labels(expired.replace(labels=labels), None)

    def note_labels(self, logged: LoggedPredictions, serials: Array | None) -> None:
        """Set late labels, or corrections of them, against the quantiles that their events were given, and learn."""
        if logged.bounds is None or not self._learner:
            return
        has_these_levels = logged.bounds[:, KEY] == self._conformal.key  # a restart may have changed them
        usable = has_these_levels & ~np.isnan(self._labels_to_learn(logged))
        if not usable.any():
            return
        model = self._learner.model
        given = logged.bounds[usable]
        logged = logged[usable]
        table_rows, _ = self._inputs(model, logged, logged.as_answered().predictions)
        quantiles = self._quantiles(model, given)
        event_keys = given[:, OFFSETS] + given[:, CENTRE]  # the same for an event's first label and its corrections
        changes = label_changes(logged)
        if len(changes.places):  # corrections never come together with first labels
            self._conformal.correct(table_rows, given, self._root(changes.earlier), self._root(changes.latest))
            difference = _covered(quantiles, changes.latest) - _covered(quantiles, changes.earlier)
            self._covered.change(difference, event_keys)
        else:
            self._conformal.learn(table_rows, given, self._root(logged.labels))
            self._covered.add(_covered(quantiles, logged.labels), event_keys)

    def warm_up(self) -> None:
        """Compile the loops by running them on no events."""
        no_rows = filter_rows(np.zeros((0, 1), np.uint64), ROWS)
        no_values = np.zeros(0)
        given = self._conformal.give(no_rows, no_values, no_values)
        if self._learner:
            self._conformal.correct(no_rows, given, no_values, no_values)

    def keep(self) -> None:
        """Copy the table, for `roll_back` to go back to."""
        self._kept = self._conformal.table.copy()

    def roll_back(self, undone: int) -> None:
        """Go back to the table as it was at the last `keep`."""
        self._conformal.table[:] = self._kept

    def state(self) -> State:
        return self._conformal._asdict() | {
            "kept": self._kept,
            "rooted": self._rooted,
            "cells": self._cell_range,
            "covered": self._covered.sums,
            "covered_keys": self._covered.keys,
        }

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """After a rollback or a new bootstrap, the table is the one that was saved with that model."""
        return section(source.arrays, cls.name)


def _no_labels(rows: Rows) -> Array:
    """[n] of NaN, from which `Conformal` learns nothing."""
    return np.full(len(rows), np.nan)


def _covered(quantiles: Array, labels: Array) -> Array:
    """[n, levels + 1]: whether each label is at or below each quantile, and then a 1 that counts the event."""
    return np.column_stack([labels[:, None] <= quantiles, np.ones(len(labels))])
