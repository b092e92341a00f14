"""Why an event got its score: how much each column moved it from that of a typical event.

The typical event is turned into the real one column by column, and a column is credited with the step that it makes.
That is done in two opposite orders, so that two columns which matter only together share the credit: it is a Shapley
value from one antithetic pair of permutations. It asks the whole model for nothing but predictions, and so covers every
part. Features are handled as dicts of the arrays of `Rows`, in which one column may have several places.
"""

import numpy as np

from ...model.arrays import Array, State
from ...model.data.schema import Rows, Schema
from ...model.errors import DeepGBMError
from ...model.features import encoders_of
from ...model.model import Model

MOST_COLUMNS = 1000  # the work grows with their square
_TYPICAL_FOR_EVENTS = 32_768  # that are learned before the typical event is chosen anew: fewer follow drift sooner
_VALUES_AT_ONCE = 2**16  # in the mixed rows of one call, which bounds the working memory


class Explainer:
    """For models with one schema."""

    def __init__(self, schema: Schema) -> None:
        names_by_array = {encoder.array: encoder.subjects(schema) for encoder in encoders_of(schema)}
        self.columns = list(dict.fromkeys(name for names in names_by_array.values() for name in names))
        count = len(self.columns)
        if count > MOST_COLUMNS:
            raise DeepGBMError(f"--explain takes a model of up to {MOST_COLUMNS:,} columns, and this one has {count:,}")
        # For each array, the column that each of its places belongs to.
        self._columns_of: dict[str, Array] = {}
        for array, names in names_by_array.items():
            self._columns_of[array] = np.array([self.columns.index(name) for name in names], int)
        # [steps, columns]: which columns have the event's values. None, the first few, all, and then the last few.
        first_few = np.tri(count + 1, count, -1, bool)
        self._steps = np.vstack([first_few, ~first_few[1:-1]])
        self._typical: State = {}
        self._typical_chosen_for: object = None

    def contributions(self, model: Model, rows: Rows, predictions: Array) -> Array:
        """How much each column moved each row's score, [n, columns]. The rows have their entity features.

        With several classes, the score is that of the likeliest class in `predictions`.
        """
        occasion = model.layout, model.counts.learned // _TYPICAL_FOR_EVENTS
        if occasion != self._typical_chosen_for:
            self._typical = self._typical_event(model)
            self._typical_chosen_for = occasion
        count = len(self.columns)
        contributions = np.empty((len(rows), count))
        rows_at_once = max(1, _VALUES_AT_ONCE // self._steps.size)
        for start in range(0, len(rows), rows_at_once):
            span = slice(start, start + rows_at_once)
            events = {array: getattr(rows, array)[span] for array in self._columns_of}
            scores = self._mixed_scores(model, self._steps, events, self._typical, predictions[span].argmax(axis=1))
            to_event = scores[:, : count + 1]
            back_to_typical = np.concatenate([scores[:, count:], scores[:, :1]], axis=1)
            contributions[span] = (np.diff(to_event) - np.diff(back_to_typical)) / 2
        return contributions

    def _typical_event(self, model: Model) -> State:
        """One row that has, in each column, the value from the model's sample that gives the median score.

        The commonest value would not do, since it may be the riskiest.
        """
        sample = model.layout.sample
        predictions = model.predictions(Rows(**sample))
        classes = np.full(len(predictions), predictions.mean(axis=0).argmax())
        middle = len(predictions) // 2
        median_row = np.argsort(scores_of(model, predictions, classes), kind="stable")[middle]
        median_event = {array: values[median_row : median_row + 1] for array, values in sample.items()}

        # Try each of the sample's values in the median event, one column at a time.
        one_column = np.eye(len(self.columns), dtype=bool)
        tried = self._mixed_scores(model, one_column, sample, median_event, classes)
        row_for_column = np.argsort(tried, axis=0, kind="stable")[middle]
        typical = {}
        for array, columns in self._columns_of.items():
            typical[array] = sample[array][row_for_column[columns], np.arange(len(columns))][None]
        return typical

    def _mixed_scores(self, model: Model, steps: Array, events: State, background: State, classes: Array) -> Array:
        """[events, steps]: the score of each event at each step, for its class in `classes`.

        A step is a mask of the columns that keep the event's values. The others take those of the `background` row.
        """
        mixed = {}
        for array, columns in self._columns_of.items():
            keeps = steps[:, columns]
            further_axes = (1,) * (events[array].ndim - 2)  # such as a text's tokens
            values = np.where(keeps.reshape(*keeps.shape, *further_axes), events[array][:, None], background[array])
            mixed[array] = values.reshape(len(classes) * len(steps), *values.shape[2:])
        predictions = model.predictions(Rows(**mixed))
        return scores_of(model, predictions, classes.repeat(len(steps))).reshape(len(classes), len(steps))


def scores_of(model: Model, predictions: Array, classes: Array) -> Array:
    """[n]: each row's prediction for its output in `classes`, before the link: as log odds, if it is a probability."""
    chosen = predictions[np.arange(len(predictions)), classes]
    return model.task.loss.margins(chosen)
