"""Places the encoders' outputs side by side. Nothing else knows the order of the features or of the fields."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from ..arrays import Array, State, nest, section, side_by_side
from ..blueprint import Blueprint
from ..changes import Touched
from ..column_map import ADDED, ColumnMap, sources, taken
from ..data.schema import Rows
from . import encoders_of
from .categories import Categories
from .decoding import carried_arrays
from .encoder import Encoder, Feature, TrainingBatch
from .remembered import Remembered
from .slots import SlotTables
from .statistics import LabelStatistics

_MOST_SAMPLED = 100_000
_KEPT_ROWS = 31
_FRESH = 2**20  # from the keys in use to those of an added field
E = TypeVar("E", bound=Encoder)


class Layout:
    """The dense features are the numbers as they came, and then what each encoder derives."""

    def __init__(self, blueprint: Blueprint, state: State) -> None:
        self.tables = SlotTables(section(state, "tables"))
        kinds = encoders_of(blueprint.schema)
        self._encoders = [kind(blueprint, self.tables, section(state, kind.kind)) for kind in kinds]
        spans = side_by_side(len(encoder.fields) for encoder in self._encoders)
        self._spans = list(zip(self._encoders, spans, strict=True))
        self._with_fields = [(encoder, span) for encoder, span in self._spans if encoder.fields] or self._spans
        self._cells = blueprint.settings.buckets + 1
        self.fields = [column for encoder in self._encoders for column in encoder.fields]
        self.features = [*map(Feature, blueprint.schema.numeric), *(f for e in self._encoders for f in e.features)]
        self.recent = np.array([feature.recent for feature in self.features], bool)
        self.table_shares = state.get("table_shares", np.zeros(0))  # of the table that the model was made from
        self.table_variety = state.get("table_variety", np.zeros(0))  # how many values recurred there in each field
        self.sample = section(state, "sample")  # the encoders' arrays for a few ordinary rows
        # Once columns have changed: what to add to each field's keys, and to its place, for them to be as they were.
        self._shifts = section(state, "shifts")

    @classmethod
    def fit(cls, blueprint: Blueprint, rows: Rows) -> "Layout":
        """A layout for rows like these, which has learned no label yet."""
        sample = rows[:: max(1, len(rows) // _MOST_SAMPLED)]
        layout = cls(blueprint, nest(**{e.kind: e.fit(blueprint, sample) for e in encoders_of(blueprint.schema)}))
        for encoder in layout._encoders:
            encoder.add_tables()
        layout.table_shares = np.array(list(layout.shares(sample).values()))
        keys = layout.keys(sample, layout.slots(sample))
        layout.table_variety = np.array([(np.unique(own, return_counts=True)[1] > 2).sum() for own in keys.T])
        later = rows[len(rows) // 2 :]  # by then the entity features have filled
        chosen = np.random.default_rng(0).choice(len(later), _KEPT_ROWS, replace=len(later) < _KEPT_ROWS)
        layout.sample = layout.arrays(later[chosen])
        return layout

    def with_columns(self, columns: ColumnMap) -> "Layout":
        """It also fills in the rest of `columns`. The parts widen their own tables for added classes."""
        old, schema = self.state(), columns.new.schema
        own = {kind.kind: kind.state_with_columns(old, columns) for kind in encoders_of(schema)}
        new = Layout(columns.new, nest(**own, sample=carried_arrays(self.sample, columns.old.schema, schema)))
        columns.fields = fields = sources(self._reserved(), new._reserved())
        columns.features = sources(self.features, new.features)
        slots = sources(
            *([(name, n) for name, size in own._reserved().items() for n in range(size)] for own in (self, new))
        )
        slots = np.append(slots, np.arange(self.tables.reserved, len(self.tables)))
        for name, table in self.tables.state().items():
            new.tables[name] = taken(table, slots)
        new.tables["statistics"] = LabelStatistics.with_classes(new.tables["statistics"], columns)
        measured = sources(*(own.shares(Rows(**own.sample)) for own in (self, new)))
        if len(self.table_shares):
            new.table_shares = taken(self.table_shares, measured, fill=np.nan)
        # An added category may be an id with many values.
        variety = self.table_variety if len(self.table_variety) else np.zeros(len(self.fields))
        new.table_variety = taken(variety, fields, fill=variety.max(initial=0) + 1)
        new.table_variety[: len(schema.numeric)][columns.numbers == ADDED] = 0
        for name, before in self._unshifted().items():
            was, now = before + self._shifts.get(name, 0), new._unshifted()[name]
            new._shifts[name] = np.where(fields == ADDED, was.max(initial=0) + _FRESH + now, taken(was, fields)) - now
        new._shifts["keys"][dict(new._spans)[new.locate(Categories)[0]]] = 0  # their keys are hashes
        return new

    def _reserved(self) -> dict[tuple[str, str], int]:
        return {(encoder.kind, name): encoder.reserved for encoder in self._encoders for name in encoder.fields}

    def _unshifted(self) -> State:
        return {"keys": np.cumsum([0, *self._reserved().values()])[:-1], "places": np.arange(len(self.fields))}

    def arrays(self, rows: Rows) -> State:
        """Those of `rows` that the encoders read."""
        return {encoder.array: getattr(rows, encoder.array) for encoder in self._encoders}

    @property
    def id_count(self) -> int:
        return self.tables.ids

    def state(self) -> State:
        own = {encoder.kind: encoder.state() for encoder in self._encoders}
        of_table = {"table_shares": self.table_shares, "table_variety": self.table_variety}
        return nest(tables=self.tables.state(), sample=self.sample, shifts=self._shifts, **own) | of_table

    def touched(self) -> dict[str, Touched]:
        own = {encoder.kind: encoder.touched() for encoder in self._encoders}
        return nest(tables=dict.fromkeys(self.tables.state(), self.tables.touched), **own)

    def slots(self, rows: Rows) -> Array:
        """int64 [n, fields]"""
        return np.concatenate([encoder.slots(rows) for encoder, _ in self._with_fields], axis=1)

    def category_slots(self, rows: Rows) -> tuple[Array, Array]:
        """For the categorical columns alone. Also which of the ids are unknown."""
        slots = self.locate(Categories)[0].slots(rows)
        return slots, slots < self.tables.reserved

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        """float32 [n, derived features], for rows that have `slots`."""
        derived = [own.derive(rows, slots[:, span], clock) for own, span in self._spans if own.features]
        return derived[0] if len(derived) == 1 else np.hstack([np.empty((len(rows), 0), np.float32), *derived])

    @staticmethod
    def dense(rows: Rows, derived: Array) -> Array:
        """float32 [n, features]"""
        return np.concatenate([rows.numbers, derived], axis=1)

    def keys(self, rows: Rows, slots: Array) -> Array:
        keys = self._each(slots, lambda encoder, own: encoder.keys(rows, own))
        return keys + self._shifts["keys"].view(np.uint64) if self._shifts else keys

    def filter_keys(self, keys: Array) -> Array:
        """`keys` for a hash that also adds each field's place."""
        return keys + self._shifts["places"].view(np.uint64) if self._shifts else keys

    def fallback_slots(self, slots: Array) -> Array:
        return self._each(slots, lambda encoder, own: encoder.fallback_slots(own))

    def embedding_slots(self, slots: Array) -> Array:
        return self._each(slots, lambda encoder, own: encoder.embedding_slots(own))

    def admit(self, rows: Rows, slots: Array) -> Array:
        return self._each(slots, lambda encoder, own: encoder.admit(rows, own))

    def learn(self, batch: TrainingBatch) -> None:
        """It may evict ids, so slots from before it no longer hold."""
        self.tables.touched.add(batch.slots)
        for encoder, span in self._spans:
            encoder.learn(batch, batch.slots[:, span])

    def _each(self, slots: Array, output: Callable[[Encoder, Array], Array]) -> Array:
        return np.concatenate([output(encoder, slots[:, span]) for encoder, span in self._with_fields], axis=1)

    def locate(self, kind: type[E]) -> tuple[E, slice]:
        """The encoder of that class, and where its features are among the dense ones."""
        start = len(self.features) - sum(len(encoder.features) for encoder in self._encoders)
        for encoder in self._encoders:
            if isinstance(encoder, kind):
                return encoder, slice(start, start + len(encoder.features))
            start += len(encoder.features)
        raise LookupError(kind)

    def hidden_from_fallback(self, by_id: Array) -> Array:
        """bool [features]: all that tell of recent events, and the label means of the columns that it reads `by_id`."""
        categories, span = self.locate(Categories)
        hidden, own = self.recent.copy(), set(itertools.compress(categories.fields, by_id))
        hidden[span] |= np.array([feature.column in own for feature in categories.features], bool)
        with suppress(LookupError):
            hidden[self.locate(Remembered)[1]] = True
        return hidden

    def by_column(self, amounts: Array) -> dict[str | None, float]:
        """An amount for each dense feature, such as its gain, summed by the column that it comes from."""
        sums: dict[str | None, float] = dict.fromkeys([None, *self.fields], 0.0)
        for feature, amount in zip(self.features, amounts.tolist(), strict=True):
            sums[feature.column] = sums.get(feature.column, 0.0) + amount
        return sums

    def shares(self, rows: Rows) -> dict[str, Array]:
        """How `rows` spread over each column's histogram."""
        cells = {name: own for encoder in self._encoders for name, own in encoder.cells(rows, self._cells).items()}
        return {name: np.bincount(own, minlength=self._cells) / len(rows) for name, own in cells.items()}
