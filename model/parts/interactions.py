"""Which candidate suits which context, and how sure that is. Only a model with --candidate has this part.

Each value of each candidate column has a linear model of its own on the context's embedding, as in LinUCB. One more is
shared by all: of the context, the position, and the candidate's numbers. So an untried price starts from the trend of
the tried ones, and a new product from its kind.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ..arrays import Array, State, nest, section
from ..blueprint import Blueprint
from ..changes import NO_COLUMNS, Coarse, Touched
from ..column_map import ColumnMap, destinations
from ..features.context import ContextEmbedding, standardised
from ..features.encoder import TrainingBatch
from ..features.layout import Layout
from ..features.positions import Positions
from . import block_filter
from .block_filter import BlockFilter
from .part import Encoded, Part

_SHARED_AXES, _SLOPE_AXES, _MOST_SLOPES = 32, 8, 4
_STEPS = np.array([2, 3, 4, 5, 6, 8, 11, 16, 24, 40])  # a position has the effects of those up to it
_FURTHEST = 8.0  # a candidate's number, in standard deviations
_GROUP_VALUES, _MOST_ROOM = 2**21, 8192
# Prior variances.
_LEVEL, _CONTEXT, _STEP, _SLOPE, _SLOPE_BY_CONTEXT = 9.0, 0.5, 0.5, 0.3, 0.1
_FIRST_PRIOR, _LEAST_PRIORS, _WIDEST_PRIOR = 0.3, (0.1, 0.03), 100.0  # of a value: by itself, and with the context


class _Work(NamedTuple):
    keys: Array  # uint64 [n, groups]
    inputs: Array  # float32 [n, inputs]: the context's embedding, and then what the shared model sees
    deviations: Array  # of the scores, once those are known


class Interactions(Part[_Work]):
    name, switches, score_names = "interactions", ("interactions",), ("interactions",)
    first_share = 12

    def __init__(self, blueprint: Blueprint, layout: Layout, state: State) -> None:
        self._task, self._layout, self._positions = blueprint.task, layout, Positions(blueprint.schema)
        self._context, self._columns = ContextEmbedding(section(state, "context")), section(state, "columns")
        self._steps = _STEPS[: len(_STEPS) * bool(blueprint.schema.position)]
        self._blocks, self._rows = Touched(), Touched()
        if saved := section(state, "filter"):
            self._filter = BlockFilter(**saved)

    @classmethod
    def used_by(cls, blueprint: Blueprint) -> bool:
        return bool(blueprint.schema.candidates) and blueprint.settings.preset != "paper" and super().used_by(blueprint)

    @classmethod
    def start(cls, blueprint: Blueprint, layout: Layout, gains: dict[str | None, float], table: TrainingBatch) -> Self:
        schema, rows = blueprint.schema, table.rows
        fields = [place for place, name in enumerate(layout.fields) if name in schema.candidates]
        counts = {place: len(np.unique(rows.numbers[:, place])) for place in fields if place < len(schema.numeric)}
        slopes = sorted(counts, key=lambda place: -gains[layout.fields[place]])[:_MOST_SLOPES]
        numbers = np.ma.masked_invalid(rows.numbers[:, slopes].astype(np.float64))
        means, spreads = numbers.mean(axis=0).filled(0), numbers.std(axis=0).filled(0)
        columns = {
            "fields": np.array(fields, int),
            # A number with few values, such as a fee, goes by each value. Buckets would put untried ones together.
            "exact": np.array([p for p, count in counts.items() if count <= blueprint.settings.buckets], int),
            "slopes": np.array(slopes, int),
            "scales": np.array([means, np.where(spreads > 0, spreads, np.maximum(np.abs(means) / 4, 1))]),
        }
        part = cls(blueprint, layout, nest(context=ContextEmbedding.fit(schema, rows).state, columns=columns))
        work = part.prepare(Encoded(rows, np.zeros(0), table.slots, layout.keys(rows, table.slots), 0))
        varieties = [
            max(len(np.unique(own)), layout.table_variety[f]) for f, own in zip(fields, work.keys.T[1:], strict=True)
        ]

        def loss(priors: Array) -> float:
            given = work.keys, work.inputs, table.targets, table.weights, blueprint.task.loss
            scores = block_filter.learn(part._new_filter(varieties, priors), *given)[1]
            return float(table.weights @ blueprint.task.losses(scores, table.targets))

        part._filter = part._new_filter(varieties, _best_priors(len(fields), loss))
        return part

    def _new_filter(self, varieties: list[int], priors: Array) -> BlockFilter:
        """`priors` are [candidate columns, 2]. A column with many values has fewer of the context's axes."""
        size, slopes = self._context.size, len(self._columns["slopes"])
        slope = [_SLOPE, *[_SLOPE_BY_CONTEXT] * (min(size, _SLOPE_AXES) - 1)]
        shared = [_LEVEL, *[_CONTEXT] * (min(size, _SHARED_AXES) - 1), *[_STEP] * len(self._steps), *slope * slopes]
        groups = [(1, 1, size, np.array(shared))]
        for variety, (alone, with_context) in zip(varieties, priors, strict=True):
            needed = 2 * variety + 64
            axes = int(np.clip((_GROUP_VALUES / needed) ** 0.5, 1, size))
            room = max(needed, min(_GROUP_VALUES // (4 * axes**2), _MOST_ROOM))
            groups.append((variety, room, 0, np.array([alone, *[with_context] * (axes - 1)])))
        return BlockFilter.start(groups)

    def state(self) -> State:
        return nest(context=self._context.state, columns=self._columns, filter=self._filter._asdict())

    def state_with_columns(self, columns: ColumnMap, layout: Layout) -> State:
        """An added column is left to the other parts."""
        fields, exact = (destinations(columns.fields, self._columns[name]) for name in ("fields", "exact"))
        own = {"fields": fields[fields >= 0], "exact": exact[exact >= 0]}
        own["slopes"] = destinations(columns.numbers, self._columns["slopes"])
        groups = {
            name: getattr(self._filter, name)[np.append(True, fields >= 0)] for name in ("groups", "priors", "drifts")
        }
        context = self._context.state_with_columns(columns)
        return nest(context=context, columns=self._columns | own, filter=self._filter._asdict() | groups)

    def touched(self) -> dict[str, Touched]:
        return nest(filter=dict.fromkeys(("keys", "times", "trends"), self._blocks) | {"pool": self._rows})

    def coarse(self) -> Coarse:
        return {"interactions.filter.pool": NO_COLUMNS}

    def prepare(self, encoded: Encoded) -> _Work:
        rows, columns, context = encoded.rows, self._columns, self._context(encoded.rows)
        keys = encoded.keys.copy()
        keys[:, columns["exact"]] = (rows.numbers[:, columns["exact"]] + np.float32(0)).view(np.uint32)
        own = np.ones((len(rows), 1 + len(columns["fields"])), np.uint64)
        own[:, 1:] += keys[:, columns["fields"]]  # as 0 stands for no key
        numbers = standardised(rows.numbers, columns["slopes"], columns["scales"], _FURTHEST)
        slopes = (number[:, None] * context[:, :_SLOPE_AXES] for number in numbers.T)
        steps = self._positions.of(rows)[:, None] >= self._steps
        return _Work(own, np.hstack([context, context[:, :_SHARED_AXES], steps, *slopes]), np.zeros(len(rows)))

    def scores(self, encoded: Encoded, work: _Work) -> Array:
        scores, work.deviations[:] = block_filter.predict(self._filter, work.keys, work.inputs, self._task.loss)
        return scores[:, None, None]

    def deviations(self, work: _Work) -> Array:
        return work.deviations

    def learn(self, batch: TrainingBatch, work: _Work) -> bool:
        blocks, _ = block_filter.learn(
            self._filter, work.keys, work.inputs, batch.targets, batch.weights, self._task.loss
        )
        self._blocks.add(blocks)
        for group, own in enumerate(blocks.T):
            self._rows.add(self._filter.rows_of(group, own))
        return True


def _best_priors(columns: int, loss: Callable[[Array], float]) -> Array:
    """Each is tripled, or cut to a third, for as long as the filter then predicts the table better."""
    priors = np.full((columns, 2), _FIRST_PRIOR)
    best = loss(priors)
    for column, kind in itertools.product(range(columns), (1, 0)):
        for factor in (3, 1 / 3):
            while _LEAST_PRIORS[kind] * 0.99 <= priors[column, kind] * factor <= _WIDEST_PRIOR:
                tried = priors.copy()
                tried[column, kind] *= factor
                if not (found := loss(tried)) < best:
                    break
                priors, best = tried, found
            if priors[column, kind] != _FIRST_PRIOR:
                break
    return priors
