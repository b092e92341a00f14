"""Places the encoders' outputs side by side. Nothing else knows the order of the features or of the fields.

There is an encoder for each kind of column. It gives dense features, which are floats, and fields, which are discrete,
such as a category or a number's bucket. A field's value has a slot, which is its row in the model's tables, and a key,
by which the parts hash it. Arrays of slots and of keys are [n, fields].

The layout has state, and learns: labels give new categories their slots, and update the statistics that dense features
are derived from. Reserved slots, such as those of a number's buckets, come first. Then comes one for each id, which is
a category that has come with a label. `clock` counts learned events.
"""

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

_SAMPLED_ROWS = 100_000  # a longer table is thinned to about this for its quantiles; more would only cost time
_ORDINARY_ROWS = 31  # from which reasons and monotone columns take usual values; each more costs predictions
_RECURRING_COUNT = 3  # rows, from which a value counts towards its field's variety; rarer ones teach little
_KEY_GAP = 2**20  # from the keys in use to those of an added field, so that they cannot meet
E = TypeVar("E", bound=Encoder)


class Layout:
    """The dense features are the numbers as they came, and then what each encoder derives."""

    def __init__(self, blueprint: Blueprint, state: State) -> None:
        self.tables = SlotTables(section(state, "tables"))
        self._encoders = [
            kind(blueprint, self.tables, section(state, kind.kind)) for kind in encoders_of(blueprint.schema)
        ]
        spans = side_by_side(len(encoder.fields) for encoder in self._encoders)
        self._spans = list(zip(self._encoders, spans, strict=True))  # each encoder, and where its fields are
        # With no field at all, every encoder is asked, so that there are still empty arrays to join.
        self._with_fields = [(encoder, span) for encoder, span in self._spans if encoder.fields] or self._spans
        self._histogram_width = blueprint.settings.buckets + 1
        self.fields: list[str] = []
        self.features = [Feature(column) for column in blueprint.schema.numeric]
        for encoder in self._encoders:
            self.fields += encoder.fields
            self.features += encoder.features
        self.recent = np.array([feature.recent for feature in self.features], bool)
        # Of the bootstrap's table: each column's histogram, and how many values recurred in each field.
        self.table_shares = state.get("table_shares", np.zeros(0))
        self.table_variety = state.get("table_variety", np.zeros(0))
        self.sample = section(state, "sample")  # the encoders' arrays for a few ordinary rows
        # Once columns have changed: what to add to each field's keys, and to its place, for them to be as they were.
        self._shifts = section(state, "shifts")

    @classmethod
    def fit(cls, blueprint: Blueprint, rows: Rows) -> "Layout":
        """A layout for rows like these, which has learned no label yet."""
        sample = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
        states = {kind.kind: kind.fit(blueprint, sample) for kind in encoders_of(blueprint.schema)}
        layout = cls(blueprint, nest(**states))
        for encoder in layout._encoders:
            encoder.add_tables()
        layout.table_shares = np.array(list(layout.shares(sample).values()))
        keys = layout.keys(sample, layout.slots(sample))
        layout.table_variety = np.array([_count_recurring(field_keys) for field_keys in keys.T])
        later = rows[len(rows) // 2 :]  # by then the entity features have filled
        chosen = np.random.default_rng(0).choice(len(later), _ORDINARY_ROWS, replace=len(later) < _ORDINARY_ROWS)
        layout.sample = layout.arrays(later[chosen])
        return layout

    def with_columns(self, columns: ColumnMap) -> "Layout":
        """The layout for the new columns, with all that is known of those that stay.

        It also fills in `columns.fields` and `columns.features`. The parts widen their own tables for added classes.
        """
        schema = columns.new.schema
        old_state = self.state()
        states = {kind.kind: kind.state_with_columns(old_state, columns) for kind in encoders_of(schema)}
        sample = carried_arrays(self.sample, columns.old.schema, schema)
        new = Layout(columns.new, nest(**states, sample=sample))
        columns.fields = sources(self._reserved_by_field(), new._reserved_by_field())
        columns.features = sources(self.features, new.features)
        new._carry_tables(self, columns)
        new._carry_profile(self, columns)
        new._carry_keys(self, columns)
        return new

    def _carry_tables(self, old: "Layout", columns: ColumnMap) -> None:
        """Take over the tables of `old`: the reserved slots follow their fields, and all ids stay."""
        reserved = sources(old._reserved_slot_names(), self._reserved_slot_names())
        ids = np.arange(old.tables.reserved, len(old.tables))
        old_slots = np.append(reserved, ids)
        for name, table in old.tables.state().items():
            self.tables[name] = taken(table, old_slots)
        self.tables["statistics"] = LabelStatistics.with_classes(self.tables["statistics"], columns)

    def _carry_profile(self, old: "Layout", columns: ColumnMap) -> None:
        """Take over what `old` knows of the bootstrap's table. An added column has no histogram."""
        if len(old.table_shares):  # a model may have no column with a histogram
            old_places = sources(old._measured_columns(), self._measured_columns())
            self.table_shares = taken(old.table_shares, old_places, fill=np.nan)
        variety = old.table_variety if len(old.table_variety) else np.zeros(len(old.fields))
        # An added category may be an id with many values, so it counts as the most varied. An added number does not.
        self.table_variety = taken(variety, columns.fields, fill=variety.max(initial=0) + 1)
        added_numbers = np.flatnonzero(columns.numbers == ADDED)  # the numbers are the first fields
        self.table_variety[added_numbers] = 0

    def _carry_keys(self, old: "Layout", columns: ColumnMap) -> None:
        """Set the shifts by which each field that has moved keeps the keys and the place that it had in `old`.

        The parts' hashed weights are found by those. An added field gets ones that no other has had.
        """
        unshifted = self._unshifted()
        for name, old_unshifted in old._unshifted().items():
            before = old_unshifted + old._shifts.get(name, 0)
            unused = before.max(initial=0) + _KEY_GAP + unshifted[name]
            wanted = np.where(columns.fields == ADDED, unused, taken(before, columns.fields))
            self._shifts[name] = wanted - unshifted[name]
        for encoder, span in self._spans:
            if isinstance(encoder, Categories):
                self._shifts["keys"][span] = 0  # their keys are hashes, which do not move

    def _measured_columns(self) -> list[str]:
        """The columns that have a histogram, in the order of `table_shares`."""
        return list(self.shares(Rows(**self.sample)))

    def _reserved_by_field(self) -> dict[tuple[str, str], int]:
        """How many slots each field reserves, by its kind and its column, in the fields' order."""
        counts = {}
        for encoder in self._encoders:
            for column in encoder.fields:
                counts[encoder.kind, column] = encoder.reserved
        return counts

    def _reserved_slot_names(self) -> list[tuple[tuple[str, str], int]]:
        """A name for each reserved slot that outlasts a change of columns: its field, and its number in that field."""
        names = []
        for field, count in self._reserved_by_field().items():
            names += [(field, number) for number in range(count)]
        return names

    def _unshifted(self) -> State:
        """Each field's first key, which is its first reserved slot, and its place among the fields, with no shift."""
        first_slots = np.cumsum([0, *self._reserved_by_field().values()])[:-1]
        return {"keys": first_slots, "places": np.arange(len(self.fields))}

    def arrays(self, rows: Rows) -> State:
        """The arrays of `rows` that the encoders read, by name: no labels or weights."""
        return {encoder.array: getattr(rows, encoder.array) for encoder in self._encoders}

    @property
    def id_count(self) -> int:
        return self.tables.ids

    def state(self) -> State:
        states = {encoder.kind: encoder.state() for encoder in self._encoders}
        profile = {"table_shares": self.table_shares, "table_variety": self.table_variety}
        return nest(tables=self.tables.state(), sample=self.sample, shifts=self._shifts, **states) | profile

    def touched(self) -> dict[str, Touched]:
        """For each large array of `state`, the tracker of its changed rows. The tables of slots share one."""
        of_encoders = {encoder.kind: encoder.touched() for encoder in self._encoders}
        return nest(tables=dict.fromkeys(self.tables.state(), self.tables.touched), **of_encoders)

    def slots(self, rows: Rows) -> Array:
        """Each row's slot in each field: int64 [n, fields]."""
        return np.concatenate([encoder.slots(rows) for encoder, _ in self._with_fields], axis=1)

    def category_slots(self, rows: Rows) -> tuple[Array, Array]:
        """The slots of the categorical columns alone, and whether each is the fallback for an unknown category."""
        categories, _ = self.locate(Categories)
        slots = categories.slots(rows)
        return slots, slots < self.tables.reserved

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        """The dense features that the encoders compute, such as label statistics: float32 [n, derived features]."""
        derived = [encoder.derive(rows, slots[:, span], clock) for encoder, span in self._spans if encoder.features]
        if not derived:
            return np.empty((len(rows), 0), np.float32)
        return derived[0] if len(derived) == 1 else np.hstack(derived)

    @staticmethod
    def dense(rows: Rows, derived: Array) -> Array:
        """All dense features, float32 [n, features]: the rows' numbers, and then the `derived` ones."""
        return np.concatenate([rows.numbers, derived], axis=1)

    def keys(self, rows: Rows, slots: Array) -> Array:
        """uint64 [n, fields]: names for the fields' values that outlast evictions and changes of columns."""
        keys = self._side_by_side(slots, lambda encoder, its_slots: encoder.keys(rows, its_slots))
        return keys + self._shifts["keys"].view(np.uint64) if self._shifts else keys

    def filter_keys(self, keys: Array) -> Array:
        """`keys` for a hash that adds each field's place to its key. They make up for places that have changed."""
        return keys + self._shifts["places"].view(np.uint64) if self._shifts else keys

    def fallback_slots(self, slots: Array) -> Array:
        """For each slot, the one whose embedding it uses until it has earned its own."""
        return self._side_by_side(slots, lambda encoder, its_slots: encoder.fallback_slots(its_slots))

    def embedding_slots(self, slots: Array) -> Array:
        """`slots`, with the fallback for each that has not yet earned an embedding."""
        return self._side_by_side(slots, lambda encoder, its_slots: encoder.embedding_slots(its_slots))

    def admit(self, rows: Rows, slots: Array) -> Array:
        """Give slots to the values of labelled rows that have none. Returns the rows' slots."""
        return self._side_by_side(slots, lambda encoder, its_slots: encoder.admit(rows, its_slots))

    def learn(self, batch: TrainingBatch) -> None:
        """Let every encoder take in the labels. That may evict ids, so slots from before it no longer hold."""
        self.tables.touched.add(batch.slots)
        for encoder, span in self._spans:
            encoder.learn(batch, batch.slots[:, span])

    def _side_by_side(self, slots: Array, output: Callable[[Encoder, Array], Array]) -> Array:
        """Call `output` with each encoder and its own columns of `slots`, and join the results as [n, fields]."""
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
        """bool [features]: the dense features that the fallback's trees must not see.

        Those are all that tell of recent events, the entity features among them, and the label statistics of each
        categorical column that the trees read directly, as `by_id` [columns] says.
        """
        categories, span = self.locate(Categories)
        read_by_id = set(itertools.compress(categories.fields, by_id))
        hidden = self.recent.copy()
        hidden[span] |= np.array([feature.column in read_by_id for feature in categories.features], bool)
        with suppress(LookupError):
            _, entity_features = self.locate(Remembered)
            hidden[entity_features] = True
        return hidden

    def by_column(self, amounts: Array) -> dict[str | None, float]:
        """An amount for each dense feature, such as its gain, summed by the column that it comes from.

        The key None is for features of no one column.
        """
        sums: dict[str | None, float] = dict.fromkeys([None, *self.fields], 0.0)
        for feature, amount in zip(self.features, amounts.tolist(), strict=True):
            sums[feature.column] = sums.get(feature.column, 0.0) + amount
        return sums

    def shares(self, rows: Rows) -> dict[str, Array]:
        """For measuring drift: each column's histogram, as the share of `rows` in each cell."""
        shares = {}
        for encoder in self._encoders:
            for column, cells in encoder.cells(rows, self._histogram_width).items():
                shares[column] = np.bincount(cells, minlength=self._histogram_width) / len(rows)
        return shares


def _count_recurring(keys: Array) -> int:
    """How many distinct values recur among one field's `keys` [n]."""
    _, counts = np.unique(keys, return_counts=True)
    return int((counts >= _RECURRING_COUNT).sum())
