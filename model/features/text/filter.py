"""A Kalman filter over the terms of texts and lists, stepped event by event, which also learns its own priors.

No fixed prior suits every stream: pairs of words decide one, and are noise in another. So each group of terms has a
prior variance that climbs the likelihood of each label before it is learned, as do the two powers in a term's value,
`repeats ** a / length ** b`. The other columns are terms too, so that no word is credited with their effects.
"""

import itertools

import numpy as np

from ...arrays import Array, State
from ...changes import Touched
from ...column_map import ADDED, UNSEEN_SCORE, ColumnMap, sources
from ...data.schema import Schema
from ...task import Task
from . import steps
from .table import empty_table, find
from .terms import FAMILIES, PAIR, RECENT_TOKEN, STEM, TOKEN, term_key

_LASTING, _RECENT, _LEVEL, _BURST = 1e7, 2e4, 1e4, 20.0  # time constants, in events
_FIRST_PRIORS = {TOKEN: 1.0, RECENT_TOKEN: 0.05, PAIR: 0.2, STEM: 0.1}  # variances, shared among a value's terms
_CONTEXT_PRIOR, _BIAS_PRIOR, _LEVEL_PRIOR = 0.5, 2.0, 0.01
# A burst takes the blame for a run of like labels, so that words do not. It has faded by the time of a prediction,
# which is about half a mini-batch after the last update.
_AHEAD = 128.0
_REGRESSION_SHARE = 0.3  # a standardised label varies less than log odds do
_ADDED_LENGTH = 8  # the usual length of a column that is added, as far as its first priors go
_ADDED_PRIOR = 0.1  # as a share of the usual, since doubt about an added column would blunt every prediction
_BIAS = -3  # among the groups


def _salts(state: State) -> Array:
    return state.get("salts", np.arange(len(state["priors"])))


def _groups(schema: Schema) -> list[object]:
    families = itertools.product(schema.token_columns, range(FAMILIES))
    return [*families, *schema.numeric, *((name,) for name in schema.category_names), *range(_BIAS, 0)]


class TokenFilter:
    """Its groups are each column's families, each value of the context, the bias, the level and the burst."""

    def __init__(self, task: Task, is_text: Array, state: State) -> None:
        self._state, self.touched = state, Touched()
        self._filter = steps.Filter(**{"salts": _salts(state)} | state, is_text=is_text, loss=task.loss)

    @staticmethod
    def first_state(task: Task, sample: Array, context: int, megabytes: int) -> State:
        """For tokens like `sample`, beside `context` values of other columns."""
        columns, lengths = sample.shape[1], np.count_nonzero(sample, axis=2)
        usual = np.maximum(lengths.sum(axis=0) / np.maximum(np.count_nonzero(lengths, axis=0), 1), 1)
        families = np.array([_FIRST_PRIORS[family] for family in range(FAMILIES)])
        others = [_CONTEXT_PRIOR / context for _ in range(context)] + [_BIAS_PRIOR, _LEVEL_PRIOR, _LEVEL_PRIOR]
        priors = np.append(np.outer(1 / usual, families), others)
        drifts = [_RECENT if family == RECENT_TOKEN else _LASTING for family in range(FAMILIES)]

        def tuned(values: Array) -> Array:
            return np.column_stack([values, np.ones(len(values))])

        return {
            "table": empty_table(megabytes, task.outputs),
            "priors": tuned(np.log(priors * (_REGRESSION_SHARE if task.loss.free_variance else 1))),
            "repeat_powers": tuned(np.full(columns, 0.5)),
            "length_powers": tuned(np.full(columns, 0.25)),
            "noise": tuned(np.log([0.5])),
            "time_constants": np.array(drifts * columns + [_LASTING] * (context + 1) + [_LEVEL, _BURST]),
            "usual_lengths": usual,
        }

    @classmethod
    def state_with_columns(cls, old: State, columns: ColumnMap) -> State:
        """`old` is empty if the model had no text or list."""
        before, schema, settings, task = columns.old.schema, columns.new.schema, columns.new.settings, columns.new.task
        tokens, context = (
            sources(before.token_columns, schema.token_columns),
            len(columns.numbers) + len(columns.categories),
        )
        first = cls.first_state(
            task, np.ones((1, len(tokens), _ADDED_LENGTH)), context, 0 if old else settings.token_megabytes
        )
        if not old:
            return first
        groups, salts = sources(_groups(before), _groups(schema)), _salts(old)
        first["priors"][:, 0] += np.log(_ADDED_PRIOR)
        first["salts"] = salts.max() + 1 + np.arange(len(groups))
        by_group, by_column = ("priors", "time_constants", "salts"), ("repeat_powers", "length_powers", "usual_lengths")
        for name, places in (dict.fromkeys(by_group, groups) | dict.fromkeys(by_column, tokens)).items():
            first[name][places != ADDED] = (old | {"salts": salts})[name][places[places != ADDED]]
        table = columns.with_classes(old["table"], old["table"].shape[1], 2)
        if (row := find(table, np.uint64(term_key(salts[_BIAS], np.uint64(0))))) >= 0:
            table[row, old["table"].shape[1] :] = np.tile([1, UNSEEN_SCORE], columns.added_classes)
        return first | {"table": table, "noise": old["noise"]}

    def state(self) -> State:
        return dict(self._state)

    def scores(self, tokens: Array, clock: int) -> Array:
        """float32 [n, columns, outputs + 1]: what each column adds to each score, and last the variance of that."""
        return steps.scores(self._filter, np.ascontiguousarray(tokens), float(clock))

    def with_context(self, scores: Array, context: Array, clock: int) -> Array:
        """[n, 2, outputs]: the sum of the columns' `scores`, and what the context adds. Both allow for uncertainty."""
        return steps.with_context(self._filter, scores.sum(axis=1, dtype=np.float64), context, clock + _AHEAD)

    def learn(self, tokens: Array, context: Array, targets: Array, weights: Array, clock: int) -> None:
        """`context` is uint64 [n, values]."""
        stepped = steps.learn(self._filter, np.ascontiguousarray(tokens), context, targets, weights, float(clock))
        self.touched.add(stepped)
