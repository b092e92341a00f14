"""Why an event got its score: how much each column moved it from that of a typical event.

The typical event is turned into the real one column by column, and a column is credited with the step that it makes.
That is done in two opposite orders, so that two columns which matter only together share the credit. It asks the whole
model for nothing but predictions, and so covers every part.
"""

import numpy as np

from ...model.arrays import Array, State
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features import encoders_of
from ...model.model import Model

MOST_COLUMNS = 1000  # the work grows with their square
_CHOOSE_EVERY = 32_768  # learned events
_VALUES_AT_ONCE = 2**16


class Explainer:
    """For models with one schema."""

    def __init__(self, schema: Schema) -> None:
        by_array = {encoder.array: encoder.subjects(schema) for encoder in encoders_of(schema)}
        self.columns = list(dict.fromkeys(name for names in by_array.values() for name in names))
        if (count := len(self.columns)) > MOST_COLUMNS:
            raise DeepGBMError(f"--explain takes a model of up to {MOST_COLUMNS:,} columns, and this one has {count:,}")
        self._owners = {array: np.array([*map(self.columns.index, names)], int) for array, names in by_array.items()}
        # [steps, columns]: which are the event's own. None of them, the first few, all, and then the last few.
        first = np.tri(count + 1, count, -1, bool)
        self._steps = np.vstack([first, ~first[1:-1]])
        self._chosen_for: object = None

    def contributions(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """[n, columns], for rows with their entity features. With several classes, for the one in `predictions`."""
        if (state := (model.layout, model.counts.learned // _CHOOSE_EVERY)) != self._chosen_for:
            self._chosen_for, self._typical = state, self._typical_event(model)
        count, found = len(self.columns), np.empty((len(rows), len(self.columns)))
        size = max(1, _VALUES_AT_ONCE // self._steps.size)
        for span in (slice(start, start + size) for start in range(0, len(rows), size)):
            own = {array: getattr(rows, array)[span] for array in self._owners}
            classes = predictions[span].argmax(axis=1)
            walk = self._scores(model, self._steps, own, self._typical, classes)
            back = np.concatenate([walk[:, count:], walk[:, :1]], axis=1)
            found[span] = (np.diff(walk[:, : count + 1]) - np.diff(back)) / 2
        return found

    def _typical_event(self, model: Model) -> State:
        """For each column, the value of a sample that gives the middle score. The commonest may be the riskiest."""
        sample = model.layout.sample
        predictions, count = model.predictions(Rows(**sample)), len(self.columns)
        classes = np.full(len(predictions), predictions.mean(axis=0).argmax())
        middle = np.argsort(scores_of(model, predictions, classes), kind="stable")[len(classes) // 2]
        start = {array: values[middle : middle + 1] for array, values in sample.items()}
        tried = self._scores(model, np.eye(count, dtype=bool), sample, start, classes)
        chosen = np.argsort(tried, axis=0, kind="stable")[len(classes) // 2]
        return {array: sample[array][chosen[own], np.arange(len(own))][None] for array, own in self._owners.items()}

    def _scores(self, model: Model, steps: Array, own: State, other: State, classes: Array) -> Array:
        """[n, steps]: each event with its `own` values where a step says so, and else with those of the `other`."""
        mixed = {}
        for array, owners in self._owners.items():
            takes_own = steps[:, owners].reshape(len(steps), len(owners), *(1,) * (own[array].ndim - 2))
            values = np.where(takes_own, own[array][:, None], other[array])
            mixed[array] = values.reshape(len(classes) * len(steps), *values.shape[2:])
        predictions = model.predictions(Rows(**mixed))
        return scores_of(model, predictions, classes.repeat(len(steps))).reshape(len(classes), len(steps))


def scores_of(model: Model, predictions: Array, classes: Array) -> Array:
    """[n]: the value, or the log odds of each row's output in `classes`."""
    chosen = predictions[np.arange(len(predictions)), classes]
    return model.task.loss.margins(chosen)
