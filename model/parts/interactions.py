"""Which candidate suits which context, and how sure that is. Only a model with --candidate has this part.

A candidate is one of the things that a request chooses among, and the context is the columns that do not describe it.
A field is a column taken as a choice among values, and the layout says in which order the fields are.

Each value of each candidate column has a linear model of its own on the context's embedding, as in LinUCB (Li et al.,
2010). One more is shared by all: of the context, the position, and the candidate's numbers. So an untried price starts
from the trend of the tried ones, and a new product from its kind.

Each linear model is a block of `block_filter`. The shared one is group 0, and each candidate column is a further group.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array, State, nest, section
from ..axes import NOWHERE, Added, Axes
from ..blueprint import Blueprint
from ..changes import NO_COLUMNS, Coarse, Touched
from ..data.schema import Rows
from ..features.context import ContextEmbedding, standardised
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.positions import Positions
from . import block_filter
from .block_table import BlockTable, Group, hashed_keys
from .part import Encoded, Part

# The size of the shared model, whose step's CPU grows as the square of its inputs.
_SHARED_AXES = 32  # of the context's embedding
_SLOPE_AXES = 8  # of the embedding, along which the slope of a candidate's number may vary
_MOST_SLOPES = 4  # numeric candidate columns that get a slope
_POSITION_STEPS = np.array([2, 3, 4, 5, 6, 8, 11, 16, 24, 40])  # a position has the effects of those up to it
_FURTHEST_DEVIATIONS = 8.0  # of a candidate's number, so that an absurd one cannot throw the slope

# The size of a candidate column's group.
_GROUP_VALUES = 2**21  # about the most float32 values in its covariances, or 8 MiB
_SPARE_BLOCKS = 64  # beyond two for each known value
_ROOMY_BLOCKS = 8192  # it gets up to this many for values yet to come, while they take a quarter of its memory at most

# Prior variances of the shared model's weights. A wider one learns from fewer labels, and explores more.
_LEVEL_PRIOR = 9.0
_CONTEXT_PRIOR = 0.5
_POSITION_PRIOR = 0.5
_SLOPE_PRIOR = 0.3
_SLOPE_BY_CONTEXT_PRIOR = 0.1

# A candidate column has two prior variances, which are searched for on the bootstrap's table.
_ALONE = 0  # the place of that of a value's effect by itself
_WITH_CONTEXT = 1  # and of that of its effect along each axis of the context
_FIRST_PRIOR = 0.3  # where the search starts
_SEARCH_FACTOR = 3  # its step. A smaller one takes more passes over the table
# So that an effect which the table lacks can still be learned. A log has mostly the candidates that an old rule liked,
# and so understates how much they differ by themselves.
_LEAST_PRIORS = {_ALONE: 0.3, _WITH_CONTEXT: 0.01}
_WIDEST_PRIOR = 100.0  # ends the search


class _Columns(NamedTuple):
    """Where the candidate's columns are. A numeric column has the same place among the fields as among the numbers."""

    fields: Array  # of all of them
    exact: Array  # of the numeric ones that have few values, and so are keyed by the value and not by its bucket
    slopes: Array  # of the numeric ones that have a slope in the shared model; -1 for one that was dropped
    scales: Array  # [(mean, standard deviation), slopes]


class _Work(NamedTuple):
    values: Array  # uint64 [n, groups]: which choose each group's block
    inputs: Array  # float32 [n, inputs]: the context's embedding, and then what the shared model sees
    deviations: Array  # [n]: of the scores, once those are known


class Interactions(Part[_Work]):
    name = "interactions"
    switches = ("interactions",)
    score_names = ("interactions",)
    first_share = 12  # against 1 for most parts, so it leads until the stacker has seen labels

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        """`state` lacks the filter only while `start` is choosing its priors."""
        self._task = blueprint.task
        self._positions = Positions(blueprint.schema)
        self._position_steps = _POSITION_STEPS if blueprint.schema.position else _POSITION_STEPS[:0]
        self._context = ContextEmbedding(section(state, "context"))
        self._columns = _Columns(**section(state, "columns"))
        self._touched_blocks = Touched()
        self._touched_rows = Touched()
        if saved := section(state, "filter"):
            self._table = BlockTable.restore(saved)

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        return bool(blueprint.schema.candidates) and blueprint.settings.preset != "paper" and super().used_by(blueprint)

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        """A part that has learned nothing, with the context's embedding and the priors that suit `table`."""
        rows = table.rows
        columns = _candidate_columns(blueprint, layout, gains, rows)
        context = ContextEmbedding.fit(blueprint.schema, rows)
        part = cls(blueprint, layout, nest(context=context.state, columns=columns._asdict()))
        work = part.prepare(Encoded(rows, np.zeros(0), table.slots, layout.keys(rows, table.slots), 0))
        value_counts = []
        for group, field in enumerate(columns.fields, start=1):
            value_counts.append(max(len(np.unique(work.values[:, group])), layout.table_variety[field]))

        def progressive_loss(priors: Array) -> float:
            """The loss on the table of a filter with these priors, which predicts each row before it learns it."""
            trial = part._empty_table(value_counts, priors)
            keys = hashed_keys(work.values, trial.groups["first_block"])
            _, scores = block_filter.learn(trial, keys, work.inputs, table.targets, table.weights, blueprint.task.loss)
            return float(table.weights @ blueprint.task.losses(scores, table.targets))

        part._table = part._empty_table(value_counts, _best_priors(len(columns.fields), progressive_loss))
        return part

    def _empty_table(self, value_counts: list[int], priors: Array) -> BlockTable:
        """A filter at its prior. Each candidate column has a count of values, and `priors` (alone, with the context).

        A column with many values gets fewer of the context's axes, which bounds its memory.
        """
        context_size = self._context.size
        groups = [Group(usual_keys=1, blocks=1, first_input=context_size, priors=self._shared_priors())]
        for values, (alone, with_context) in zip(value_counts, priors, strict=True):
            needed_blocks = 2 * values + _SPARE_BLOCKS
            size = int(np.clip((_GROUP_VALUES / needed_blocks) ** 0.5, 1, context_size))
            cheap_blocks = min(_GROUP_VALUES // (4 * size**2), _ROOMY_BLOCKS)
            variances = np.array([alone] + [with_context] * (size - 1))
            groups.append(Group(values, max(needed_blocks, cheap_blocks), first_input=0, priors=variances))
        return BlockTable.start(groups)

    def _shared_priors(self) -> Array:
        """The prior variance of each weight of the shared model, in the order in which `prepare` gives its inputs."""
        context_size = self._context.size  # its first input is the constant 1
        of_context = [_LEVEL_PRIOR] + [_CONTEXT_PRIOR] * (min(context_size, _SHARED_AXES) - 1)
        of_position = [_POSITION_PRIOR] * len(self._position_steps)
        of_one_slope = [_SLOPE_PRIOR] + [_SLOPE_BY_CONTEXT_PRIOR] * (min(context_size, _SLOPE_AXES) - 1)
        return np.array(of_context + of_position + of_one_slope * len(self._columns.slopes))

    def state(self) -> State:
        """Its arrays for saving: the context's embedding, the places of the candidate's columns, and the filter."""
        return nest(context=self._context.state, columns=self._columns._asdict(), filter=self._table.state())

    def axes(self, layout: Layout) -> dict[str, Axes]:
        schema = layout.blueprint.schema
        columns = {
            "fields": Axes("candidate columns", places_in=layout.field_names),
            "exact": Axes("those keyed by value", places_in=layout.field_names),
            "slopes": Axes("those with a slope", places_in=schema.numeric),
        }
        return nest(context=ContextEmbedding.axes(schema), columns=columns)

    def adapt(self, added: Added) -> None:
        """A dropped candidate column loses its group. An added column is left to the other parts."""
        columns = self._columns
        stays = columns.fields != NOWHERE
        self._columns = columns._replace(fields=columns.fields[stays], exact=columns.exact[columns.exact != NOWHERE])
        self._table = self._table.with_groups(np.append(True, stays))  # the shared group comes first
        self._context.leave_out_dropped()

    def touched(self) -> dict[str, Touched]:
        """The changed rows of the filter's large arrays, by their names in `state`, so that only those are copied."""
        blocks = self._touched_blocks
        return nest(filter={"keys": blocks, "times": blocks, "trends": blocks, "pool": self._touched_rows})

    def coarse(self) -> Coarse:
        """The arrays that may go at low precision to scorers, the processes that only predict.

        They need all of the means and covariances, but only to a few digits.
        """
        return {"interactions.filter.pool": NO_COLUMNS}

    def prepare(self, encoded: Encoded) -> _Work:
        """Each row's values and inputs for the filter."""
        rows = encoded.rows
        context = self._context(rows)
        reached_steps = self._positions.of(rows)[:, None] >= self._position_steps
        inputs = [context, context[:, :_SHARED_AXES], reached_steps]
        numbers = standardised(rows.numbers, self._columns.slopes, self._columns.scales, _FURTHEST_DEVIATIONS)
        for number in numbers.T:
            inputs.append(number[:, None] * context[:, :_SLOPE_AXES])
        return _Work(self._group_values(encoded), np.hstack(inputs), np.zeros(len(rows)))

    def _group_values(self, encoded: Encoded) -> Array:
        """uint64 [n, groups]: 1 for the shared group, and then a key for the value of each candidate column."""
        exact = self._columns.exact
        exact_numbers = encoded.rows.numbers[:, exact] + np.float32(0)  # which turns -0 into 0
        field_keys = encoded.keys.copy()
        field_keys[:, exact] = exact_numbers.view(np.uint32)
        values = np.ones((len(field_keys), 1 + len(self._columns.fields)), np.uint64)
        values[:, 1:] += field_keys[:, self._columns.fields]
        return values

    def _keys(self, work: _Work) -> Array:
        """uint64 [n, groups]: each row's key in each group of the filter."""
        return hashed_keys(work.values, self._table.groups["first_block"])

    def scores(self, encoded: Encoded, work: _Work) -> Array:
        """Each row's score, [n, 1, 1]. It also notes the scores' standard deviations in `work`."""
        scores, deviations = block_filter.predict(self._table, self._keys(work), work.inputs, self._task.loss)
        work.deviations[:] = deviations
        return scores[:, None, None]

    def deviations(self, work: _Work) -> Array:
        return work.deviations

    def learn(self, batch: TrainingBatch, work: _Work) -> bool:
        """Take a Kalman step for each event, and note the changed rows for the next version. No step is discarded."""
        loss = self._task.loss
        blocks, _ = block_filter.learn(self._table, self._keys(work), work.inputs, batch.targets, batch.weights, loss)
        self._touched_blocks.add(blocks)
        for group, group_blocks in enumerate(blocks.T):
            self._touched_rows.add(self._table.rows_of(group, group_blocks))
        return True


def _candidate_columns(blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], rows: Rows) -> _Columns:
    """Find the candidate's columns, and choose by `rows` and by the trees' `gains` how each numeric one is used."""
    schema = blueprint.schema
    fields = [field for field, name in enumerate(layout.fields) if name in schema.candidates]
    numeric = [field for field in fields if field < len(schema.numeric)]
    # A number with few values, such as a fee, goes by each value. Buckets would put untried ones together.
    exact = [field for field in numeric if len(np.unique(rows.numbers[:, field])) <= blueprint.settings.buckets]
    by_gain = sorted(numeric, key=lambda field: -gains[layout.fields[field]])
    slopes = by_gain[:_MOST_SLOPES]

    numbers = np.ma.masked_invalid(rows.numbers[:, slopes].astype(np.float64))
    means = numbers.mean(axis=0).filled(0)
    deviations = numbers.std(axis=0).filled(0)
    guessed_deviations = np.maximum(np.abs(means) / 4, 1)  # for a number that is constant in the table
    scales = np.array([means, np.where(deviations > 0, deviations, guessed_deviations)])
    return _Columns(np.array(fields, int), np.array(exact, int), np.array(slopes, int), scales)


def _best_priors(columns: int, loss_of: Callable[[Array], float]) -> Array:
    """Search for the prior variances [columns, (alone, with the context)] that have the lowest loss, one at a time.

    Each is multiplied by a factor for as long as that lowers the loss. If it never does, it is divided instead.
    """
    priors = np.full((columns, 2), _FIRST_PRIOR)
    best_loss = loss_of(priors)
    for column in range(columns):
        for kind in (_WITH_CONTEXT, _ALONE):
            least = _LEAST_PRIORS[kind] * 0.99  # so that rounding cannot shut the bound itself out
            for factor in (_SEARCH_FACTOR, 1 / _SEARCH_FACTOR):
                while least <= priors[column, kind] * factor <= _WIDEST_PRIOR:
                    trial = priors.copy()
                    trial[column, kind] *= factor
                    trial_loss = loss_of(trial)
                    if not trial_loss < best_loss:  # NaN is no better either
                        break
                    priors = trial
                    best_loss = trial_loss
                if priors[column, kind] != _FIRST_PRIOR:
                    break
    return priors
