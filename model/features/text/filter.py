"""A diagonal Kalman filter over the terms of texts and lists, stepped event by event, which learns its priors too.

No fixed prior suits every stream: pairs of words decide one, and are noise in another. So each group of terms has a
prior variance that climbs the likelihood of each label before it is learned, as do the two powers in a term's value,
`repeats ** a / length ** b`. The other columns, called the context, are terms too, so that no word is credited with
their effects.

The groups are, in order: each text or list column's families (see `terms`); each column of the context; and three
constant terms, which are the bias, the stream's level and the burst. A burst takes the blame for a run of like labels,
so that words do not. This file makes and carries the state, which `steps.Filter` describes, and `steps` has the loops.

A term is a word or a list's item, its stem, or a pair of them. A group's salt is hashed into its terms' keys, to keep
them apart from other groups'. `clock` counts the events that the model has learned.
"""

import itertools

import numpy as np

from ...arrays import Array, State
from ...changes import Touched
from ...column_map import ADDED, UNSEEN_SCORE, ColumnMap, sources
from ...data.schema import Schema
from ...named_fields import with_fields, without_fields
from ...task import Task
from . import steps
from .table import NOT_FOUND, empty_table, find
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

_CONSTANT_GROUPS = 3  # the bias, the level and the burst
_BIAS_GROUP = -_CONSTANT_GROUPS
_TUNED_ARRAYS = ("priors", "repeat_powers", "length_powers", "noise")


class TokenFilter:
    def __init__(self, task: Task, is_text: Array, state: State) -> None:
        """`is_text` tells, for each column, a text from a list. Learning changes `state` in place."""
        self.touched = Touched()  # rows of the table
        self._saved_names = tuple(state)
        arrays = state | {"salts": _salts(state)}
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
        }

    @classmethod
    def state_with_columns(cls, old: State, columns: ColumnMap) -> State:
        """The state after a change of columns or classes. `old` is empty if the model had no text or list.

        What stays keeps all that it has learned. An added group starts with a narrow prior and a salt not in use.
        """
        old_schema = columns.old.schema
        new_schema = columns.new.schema
        column_sources = sources(old_schema.token_columns, new_schema.token_columns)
        assumed_sample = np.ones((1, len(column_sources), _ADDED_LENGTH))
        context_columns = len(columns.numbers) + len(columns.categories)
        if not old:
            megabytes = columns.new.settings.token_megabytes
            return cls.first_state(columns.new.task, assumed_sample, context_columns, megabytes)

        # Start as if every group were added, and then copy over those that are not.
        old = old | {"salts": _salts(old)}
        group_sources = sources(_group_names(old_schema), _group_names(new_schema))
        state = cls.first_state(columns.new.task, assumed_sample, context_columns, megabytes=0)
        with_fields(state["priors"], steps.TUNED)["value"] += np.log(_ADDED_PRIOR)
        state["salts"] = old["salts"].max() + 1 + np.arange(len(group_sources))
        for name in ("priors", "time_constants", "salts"):
            _copy_kept(old[name], group_sources, state[name])
        for name in ("repeat_powers", "length_powers", "usual_lengths"):
            _copy_kept(old[name], column_sources, state[name])
        state["noise"] = old["noise"]
        state["table"] = _table_with_classes(old["table"], old["salts"][_BIAS_GROUP], columns)
        return state

    def state(self) -> State:
        """Views of its arrays for saving, with the tuned values as plain floats."""
        state = {name: getattr(self._filter, name) for name in self._saved_names}
        for name in _TUNED_ARRAYS:
            state[name] = without_fields(state[name])
        return state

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


def _tuned_from(first_values: Array) -> Array:
    """The saved form, [values, 2], of values that are to be learned from these."""
    tuned = np.empty(len(first_values), steps.TUNED)
    tuned["value"] = first_values
    tuned["squared_slopes"] = 1
    return without_fields(tuned)


def _salts(state: State) -> Array:
    """Each group's salt. Until the columns first change, it is the group's place, and is not saved."""
    return state.get("salts", np.arange(len(state["priors"])))


def _group_names(schema: Schema) -> list[object]:
    """A distinct name for each group, in order, by which to match the groups of two schemas."""
    families = itertools.product(schema.token_columns, range(FAMILIES))
    numbers = [("number", name) for name in schema.numeric]
    categories = [("category", name) for name in schema.category_names]
    return [*families, *numbers, *categories, *range(_CONSTANT_GROUPS)]


def _copy_kept(old: Array, old_places: Array, new: Array) -> None:
    """Fill each entry of `new` from its place in `old`, unless that place is `ADDED`."""
    kept = old_places != ADDED
    new[kept] = old[old_places[kept]]


def _table_with_classes(old_table: Array, bias_salt: int, columns: ColumnMap) -> Array:
    """A copy of the table with columns for the added classes. Their bias starts low, so that they start as rare."""
    old_width = old_table.shape[1]
    table = columns.with_classes(old_table, old_width, 2)
    bias_row = find(table, np.uint64(term_key(bias_salt, np.uint64(0))))
    if bias_row != NOT_FOUND:
        precision_and_shift = [1, UNSEEN_SCORE]
        table[bias_row, old_width:] = np.tile(precision_and_shift, columns.added_classes)
    return table
