"""The encoder of texts and lists. A value is a row of tokens: the hashes of its words or its items, and then zeros.

One Kalman filter learns a weight for each term of every such column, so that the columns share the credit. It also
sees the event's other columns, called its context, so that no word is credited with their effects.

The package `text` is imported on first use, so that other models do not load its compiled loops.
"""

import numpy as np

from ..arrays import Array, State, copied, nest, section
from ..axes import Added, Axes
from ..blueprint import Blueprint
from ..changes import Touched
from ..data.schema import TEXT, Rows, Schema
from ..erasure import Erasure
from .encoder import Encoder, Feature, Reader, TrainingBatch
from .numbers import Numbers
from .slots import SlotTables

_LENGTH_EDGES = np.array([1, 2, 3, 5, 8, 16, 32, 64, 128])  # tokens, at which each bucket of lengths starts


class Tokens(Encoder):
    """A column's features are what it adds to each output's score, the variance of that, and its length.

    It is also a field, whose slot is the bucket of its length.
    """

    kind = TEXT
    array = "tokens"
    reserved = len(_LENGTH_EDGES) + 1

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        from .text.filter import TokenFilter

        schema = blueprint.schema
        self._outputs = blueprint.task.outputs
        self.fields = schema.token_columns
        self._category_columns = len(schema.category_names)
        features = []
        for name in self.fields:
            for detail in (*range(self._outputs), "variance", "length"):
                features.append(Feature(name, detail=detail))
        self.features = tuple(features)
        first_slot = tables.reserve(self.reserved * len(self.fields))
        self._first_slots = first_slot + self.reserved * np.arange(len(self.fields))
        self._context_buckets = Numbers(blueprint, SlotTables({}), section(state, "numbers"))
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
        """The state before any label: the buckets of the context's numbers, and an empty filter."""
        from .text.filter import TokenFilter

        context_columns = sample.numbers.shape[1] + sample.categories.shape[1]
        megabytes = blueprint.settings.token_megabytes
        empty_filter = TokenFilter.first_state(blueprint.task, sample.tokens, context_columns, megabytes)
        return nest(numbers=Numbers.fit(blueprint, sample), filter=empty_filter)

    @classmethod
    def state_when_added(cls, blueprint: Blueprint, earlier: dict[str, State]) -> State:
        """An empty filter. With no table to fit the context's buckets on, it takes those of the encoder of numbers."""
        from .text.filter import state_without_sample

        empty_filter = state_without_sample(blueprint, blueprint.settings.token_megabytes)
        return nest(numbers=copied(earlier[Numbers.kind]), filter=empty_filter)

    def state(self) -> State:
        return nest(numbers=self._context_buckets.state(), filter=self._filter.state())

    def axes(self, blueprint: Blueprint) -> dict[str, Axes]:
        return nest(numbers=self._context_buckets.axes(blueprint), filter=self._filter.axes(blueprint))

    def adapt(self, added: Added) -> None:
        self._context_buckets.adapt(added)
        self._filter.make_rare(added.outputs)

    def touched(self) -> dict[str, Touched]:
        return nest(filter={"table": self._filter.touched})

    def slots(self, rows: Rows) -> Array:
        """[n, columns]: the slot of the bucket of each value's length."""
        lengths = np.count_nonzero(rows.tokens, axis=2)
        return self._first_slots + _LENGTH_EDGES.searchsorted(lengths, side="right")

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        """float32 [n, features]: for each column, what it adds to each score, the variance of that, and its length."""
        lengths = np.count_nonzero(rows.tokens, axis=2, keepdims=True)
        by_column = np.concatenate([self._filter.scores(rows.tokens, clock), lengths], axis=2, dtype=np.float32)
        return by_column.reshape(len(rows), len(self.features))

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        """Step the filter on each label, and let the buckets of the context's numbers follow the stream."""
        rows = batch.rows
        self._filter.learn(rows.tokens, self._context(rows), batch.targets, batch.weights, batch.clock)
        self._context_buckets.learn(batch, slots)

    def forget(self, erasure: Erasure) -> None:
        self._filter.forget_categories(erasure.hashes, self._category_columns)

    def linear_scores(self, rows: Rows, derived: Array, clock: int) -> Array:
        """The filter's prediction, [n, (the tokens' share, the context's share), outputs]. `derived` is `derive`'s."""
        by_column = derived.reshape(len(rows), len(self.fields), self._outputs + 2)
        without_lengths = by_column[:, :, :-1]
        return self._filter.with_context(without_lengths, self._context(rows), clock)

    def _context(self, rows: Rows) -> Array:
        """uint64 [n, other columns]: the bucket of each number, and then the hash of each category."""
        buckets = self._context_buckets.slots(rows).view(np.uint64)
        return np.concatenate([buckets, rows.categories], axis=1)

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        """For each column, each row's cell in a histogram of `width` cells. It goes by the value's first token."""
        first_tokens = rows.tokens[:, :, 0]
        return dict(zip(self.fields, (first_tokens % width).T, strict=True))
