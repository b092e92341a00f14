"""Texts and lists. A value is a row of tokens: the hashes of its words or its items, and then zeros.

The package `tokens` is imported on first use, so that other models do not load its compiled loops.
"""

import numpy as np

from ..arrays import Array, State, nest, section
from ..blueprint import Blueprint
from ..changes import Touched
from ..column_map import ColumnMap
from ..data.schema import TEXT, Rows, Schema
from .encoder import Encoder, Feature, Reader, TrainingBatch
from .numbers import Numbers
from .slots import SlotTables

_LENGTH_EDGES = np.array([1, 2, 3, 5, 8, 16, 32, 64, 128])


class Tokens(Encoder):
    """A column's features are what it adds to each output's score, the variance of that, and its length.

    It is a field by the bucket of its length. One filter serves every text and list, so that they share the credit.
    """

    kind, array = TEXT, "tokens"
    reserved = len(_LENGTH_EDGES) + 1

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        from .text.filter import TokenFilter

        schema, self._outputs = blueprint.schema, blueprint.task.outputs
        self.fields = schema.token_columns
        details = *range(self._outputs), "variance", "length"
        self.features = tuple(Feature(name, detail=detail) for name in self.fields for detail in details)
        self._first_slots = tables.reserve(self.reserved * len(self.fields)) + self.reserved * np.arange(
            len(self.fields)
        )
        self._numbers = Numbers(blueprint, SlotTables({}), section(state, "numbers"))
        is_text = np.array([name in schema.other.get(TEXT, ()) for name in self.fields])
        self._filter = TokenFilter(blueprint.task, is_text, section(state, "filter"))

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...] | None:
        return schema.token_columns or None

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        from .text.reading import TokenReader

        return TokenReader(schema)

    @classmethod
    def fit(cls, blueprint: Blueprint, sample: Rows) -> State:
        from .text.filter import TokenFilter

        context = sample.numbers.shape[1] + sample.categories.shape[1]
        first = TokenFilter.first_state(blueprint.task, sample.tokens, context, blueprint.settings.token_megabytes)
        return nest(numbers=Numbers.fit(blueprint, sample), filter=first)

    @classmethod
    def state_with_columns(cls, layout: State, columns: ColumnMap) -> State:
        from .text.filter import TokenFilter

        own = section(layout, cls.kind)
        numbers = Numbers.state_with_columns(nest(numeric=section(own, "numbers")) if own else layout, columns)
        return nest(numbers=numbers, filter=TokenFilter.state_with_columns(section(own, "filter"), columns))

    def state(self) -> State:
        return nest(numbers=self._numbers.state(), filter=self._filter.state())

    def touched(self) -> dict[str, Touched]:
        return nest(filter={"table": self._filter.touched})

    def slots(self, rows: Rows) -> Array:
        return self._first_slots + _LENGTH_EDGES.searchsorted(np.count_nonzero(rows.tokens, axis=2), side="right")

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        lengths = np.count_nonzero(rows.tokens, axis=2, keepdims=True)
        by_column = np.concatenate([self._filter.scores(rows.tokens, clock), lengths], axis=2, dtype=np.float32)
        return by_column.reshape(len(rows), len(self.features))

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        rows = batch.rows
        self._filter.learn(rows.tokens, self._context(rows), batch.targets, batch.weights, batch.clock)
        self._numbers.learn(batch, slots)

    def linear_scores(self, rows: Rows, derived: Array, clock: int) -> Array:
        """[n, 2, outputs]: the filter's own prediction, as the share of the tokens and that of the other columns."""
        by_column = derived.reshape(len(rows), len(self.fields), self._outputs + 2)
        return self._filter.with_context(by_column[:, :, :-1], self._context(rows), clock)

    def _context(self, rows: Rows) -> Array:
        return np.concatenate([self._numbers.slots(rows).view(np.uint64), rows.categories], axis=1)

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        return dict(zip(self.fields, (rows.tokens[:, :, 0] % width).T, strict=True))
