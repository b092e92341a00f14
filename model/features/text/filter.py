"""A diagonal Kalman filter over the terms of texts and lists, stepped event by event, which learns its priors too.

No fixed prior suits every stream: pairs of words decide one, and are noise in another. So each group of terms has a
prior variance that climbs the likelihood of each label before it is learned, as do the two powers in a term's value,
`repeats ** a / length ** b`. The other columns, called the context, are terms too, so that no word is credited with
their effects.

The groups are, in order: each text or list column's families (see `terms`); each column of the context; and three
constant terms, which are the bias, the stream's level and the burst. A burst takes the blame for a run of like labels,
so that words do not. This file makes and lays out the state, which `steps.Filter` describes, and `steps` has the loops.

A term is a word or a list's item, its stem, or a pair of them. A group's salt is hashed into its terms' keys, to keep
them apart from other groups'. `clock` counts the events that the model has learned.
"""

import itertools

import numpy as np

from ...arrays import Array, State
from ...axes import UNSEEN_SCORE, Axes, Names
from ...blueprint import Blueprint
from ...changes import Touched
from ...data.schema import Schema
from ...named_fields import with_fields, without_fields
from ...task import Task
from . import steps
from .table import NOT_FOUND, empty_table, find, precision_column, row_names, shift_column
from .terms import FAMILIES, PAIR, RECENT_TOKEN, STEM, TOKEN, term_key

# Time constants of the weights' drift back to the prior. A shorter one follows a change sooner, and noise too.
_LASTING_EVENTS = 1e7  # of all weights but the next three
_RECENT_EVENTS = 2e4  # of a token's second weight
_LEVEL_EVENTS = 1e4
_BURST_EVENTS = 20.0
# The context is read this far ahead, so that the burst has faded: a prediction comes about half a mini-batch late.
_AHEAD_EVENTS = 128.0

# Where the learned values start, which matters until labels have moved them.
_FIRST_PRIORS = {TOKEN: 1.0, RECENT_TOKEN: 0.05, PAIR: 0.2, STEM: 0.1}  # variances, shared among a value's terms
_CONTEXT_PRIOR = 0.5  # a variance, shared among the context's columns
_BIAS_PRIOR = 2.0  # a variance
_LEVEL_PRIOR = 0.01  # a variance, of the level and of the burst
_REGRESSION_SHARE = 0.3  # of those variances, since a standardised label varies less than log odds do
_FIRST_NOISE = 0.5  # the variance of a standardised label around its score
_FIRST_REPEAT_POWER = 0.5  # between ignoring repeats (0) and counting them (1)
_FIRST_LENGTH_POWER = 0.25  # between summing a value's terms (0) and averaging them (1)
_ADDED_LENGTH = 8  # tokens: the usual length that is assumed of a column which is added later
_ADDED_PRIOR = 0.1  # a share of the usual, since uncertainty about an added column would blunt every prediction

_CONSTANT_GROUPS = ("bias", "level", "burst")
_BIAS_GROUP = -len(_CONSTANT_GROUPS)
_TUNED_ARRAYS = ("priors", "repeat_powers", "length_powers", "noise")


class TokenFilter:
    def __init__(self, task: Task, is_text: Array, state: State) -> None:
        """`is_text` tells, for each column, a text from a list. Learning changes `state` in place."""
        self.touched = Touched()  # rows of the table
        self._saved_names = tuple(state)
        arrays = dict(state)
        for name in _TUNED_ARRAYS:
            arrays[name] = with_fields(state[name], steps.TUNED)
        self._filter = steps.Filter(**arrays, is_text=is_text, loss=task.loss)

    @staticmethod
    def first_state(task: Task, sample: Array, context_columns: int, megabytes: int) -> State:
        """The state before any label, for tokens like `sample` [n, columns, tokens], with a table of so many MiB."""
        columns = sample.shape[1]
        lengths = np.count_nonzero(sample, axis=2)
        filled_values = np.maximum(np.count_nonzero(lengths, axis=0), 1)
        usual_lengths = np.maximum(lengths.sum(axis=0) / filled_values, 1)

        family_priors = np.array([_FIRST_PRIORS[family] for family in range(FAMILIES)])
        token_priors = np.outer(1 / usual_lengths, family_priors).ravel()
        context_priors = [_CONTEXT_PRIOR / context_columns for _ in range(context_columns)]
        priors = np.concatenate([token_priors, context_priors, [_BIAS_PRIOR, _LEVEL_PRIOR, _LEVEL_PRIOR]])
        if task.loss.free_variance:
            priors *= _REGRESSION_SHARE

        family_times = [_RECENT_EVENTS if family == RECENT_TOKEN else _LASTING_EVENTS for family in range(FAMILIES)]
        context_times = [_LASTING_EVENTS] * context_columns
        constant_times = [_LASTING_EVENTS, _LEVEL_EVENTS, _BURST_EVENTS]
        return {
            "table": empty_table(megabytes, task.outputs),
            "priors": _tuned_from(np.log(priors)),
            "repeat_powers": _tuned_from(np.full(columns, _FIRST_REPEAT_POWER)),
            "length_powers": _tuned_from(np.full(columns, _FIRST_LENGTH_POWER)),
            "noise": _tuned_from(np.log([_FIRST_NOISE])),
            "time_constants": np.array(family_times * columns + context_times + constant_times),
            "usual_lengths": usual_lengths,
            "salts": np.arange(len(priors)),
        }

    def state(self) -> State:
        """Views of its arrays for saving, with the tuned values as plain floats."""
        state = {name: getattr(self._filter, name) for name in self._saved_names}
        for name in _TUNED_ARRAYS:
            state[name] = without_fields(state[name])
        return state

    def axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        """The layout of `state` for that blueprint. An added group starts with a narrow prior and a salt not in use."""
        groups = _group_names(blueprint.schema)
        columns = blueprint.schema.token_columns
        first = state_without_sample(blueprint, megabytes=0)
        with_fields(first["priors"], steps.TUNED)["value"] += np.log(_ADDED_PRIOR)
        fresh_salts = self._filter.salts.max() + 1 + np.arange(len(groups))
        return {
            "table": Axes("terms", row_names(blueprint.task.outputs)),
            "priors": Axes(groups, "TUNED", fill=first["priors"]),
            "time_constants": Axes(groups, fill=first["time_constants"]),
            "salts": Axes(groups, fill=fresh_salts),
            "repeat_powers": Axes(columns, "TUNED", fill=first["repeat_powers"]),
            "length_powers": Axes(columns, "TUNED", fill=first["length_powers"]),
            "usual_lengths": Axes(columns, fill=first["usual_lengths"]),
        }

    def make_rare(self, outputs: Array) -> None:
        """Give the added classes with these numbers a low bias, so that they start as rare."""
        table = self._filter.table
        bias_key = term_key(self._filter.salts[_BIAS_GROUP], np.uint64(0))
        bias_row = find(table, np.uint64(bias_key))
        if bias_row == NOT_FOUND:
            return
        for output in outputs.tolist():
            table[bias_row, precision_column(output)] = 1
            table[bias_row, shift_column(output)] = UNSEEN_SCORE

    def forget_categories(self, hashes: Array, columns: int) -> None:
        """Delete the weights of these categories, in the context's last `columns`, which are its categorical ones."""
        table = self._filter.table
        for salt, value in itertools.product(self._filter.salts[_BIAS_GROUP - columns : _BIAS_GROUP], hashes):
            row = find(table, np.uint64(term_key(salt, value)))
            if row != NOT_FOUND:
                table[row] = 0

    def scores(self, tokens: Array, clock: int) -> Array:
        """What each column adds to each score, and last the variance of that: float32 [n, columns, outputs + 1]."""
        return steps.scores(self._filter, np.ascontiguousarray(tokens), float(clock))

    def with_context(self, scores: Array, context: Array, clock: int) -> Array:
        """The whole prediction, [n, (the sum of the columns' `scores`, what `context` adds), outputs].

        A classifier's two shares are shrunk towards even odds by their uncertainty.
        """
        token_scores = scores.sum(axis=1, dtype=np.float64)
        return steps.with_context(self._filter, token_scores, context, clock + _AHEAD_EVENTS)

    def learn(self, tokens: Array, context: Array, targets: Array, weights: Array, clock: int) -> None:
        """Take a step for each event. `tokens` are [n, columns, tokens], and `context` is uint64 [n, other columns]."""
        changed_rows = steps.learn(self._filter, np.ascontiguousarray(tokens), context, targets, weights, float(clock))
        self.touched.add(changed_rows)


def state_without_sample(blueprint: Blueprint, megabytes: int) -> State:
    """As `TokenFilter.first_state`, for columns that are added to a running model and so have shown no value yet."""
    schema = blueprint.schema
    assumed_sample = np.ones((1, len(schema.token_columns), _ADDED_LENGTH))
    context_columns = len(schema.numeric) + len(schema.category_names)
    return TokenFilter.first_state(blueprint.task, assumed_sample, context_columns, megabytes)


def _tuned_from(first_values: Array) -> Array:
    """The saved form, [values, 2], of values that are to be learned from these."""
    tuned = np.empty(len(first_values), steps.TUNED)
    tuned["value"] = first_values
    tuned["squared_slopes"] = 1
    return without_fields(tuned)


def _group_names(schema: Schema) -> Names:
    """A distinct name for each group, in order."""
    families = itertools.product(schema.token_columns, range(FAMILIES))
    numbers = [("number", name) for name in schema.numeric]
    categories = [("category", name) for name in schema.category_names]
    return [*families, *numbers, *categories, *_CONSTANT_GROUPS]
