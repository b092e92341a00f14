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
from ..axes import Added, Axes, Names, added_places, carry, carry_array
from ..blueprint import Blueprint
from ..changes import Touched
from ..data.schema import Rows
from ..erasure import Erasure
from ..examples import ReplayExamples
from . import encoders_of
from .categories import Categories
from .decoding import RowDecoder, carried_arrays
from .encoder import Encoder, Feature, TrainingBatch
from .remembered import Remembered
from .slots import SlotTables
from .statistics import SIGHTINGS

_SAMPLED_ROWS = 100_000  # a longer table is thinned to about this for its quantiles; more would only cost time
_ORDINARY_ROWS = 31  # from which reasons and monotone columns take usual values; each more costs predictions
_RECURRING_COUNT = 3  # rows, from which a value counts towards its field's variety; rarer ones teach little
_KEY_GAP = 2**20  # from the keys in use to those of an added field, so that they cannot meet
_DROPOUT_SIGHTINGS = 20.0  # with which an id is hidden half of the time. More overfit less, and learn less
E = TypeVar("E", bound=Encoder)


class Layout:
    """The dense features are the numbers as they came, and then what each encoder derives."""

    def __init__(self, blueprint: Blueprint, state: State) -> None:
        self.blueprint = blueprint
        self.tables = SlotTables(section(state, "tables"))
        self._encoders = [
            kind(blueprint, self.tables, section(state, kind.kind)) for kind in encoders_of(blueprint.schema)
        ]
        spans = side_by_side(len(encoder.fields) for encoder in self._encoders)
        self._spans = list(zip(self._encoders, spans, strict=True))  # each encoder, and where its fields are
        # With no field at all, every encoder is asked, so that there are still empty arrays to join.
        self._with_fields = [(encoder, span) for encoder, span in self._spans if encoder.fields] or self._spans
        self._histogram_width = blueprint.settings.buckets + 1
        self.fields: list[str] = []  # each one's column
        self.field_names: list[tuple[str, str]] = []  # each one's kind and column, which tell it from all others
        self.features = [Feature(column) for column in blueprint.schema.numeric]
        for encoder in self._encoders:
            self.fields += encoder.fields
            self.field_names += [(encoder.kind, column) for column in encoder.fields]
            self.features += encoder.features
        self.recent = np.array([feature.recent for feature in self.features], bool)
        # Of the bootstrap's table: each column's histogram, and how many values recurred in each field.
        # A layout that is still being made has neither.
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

    def with_columns(self, blueprint: Blueprint) -> "Layout":
        """The layout for other columns or more classes, with all that is known of those that stay.

        It shares the arrays that do not change. In the parts' tables of slots, only the rows are carried.
        """
        sample = carried_arrays(self.sample, self.blueprint.schema, blueprint.schema)
        new = Layout(blueprint, nest(**self._encoder_states_for(blueprint), tables=self.tables.state(), sample=sample))
        new.tables.rearrange(self._slot_axes(), new._slot_axes())
        for encoder in self._encoders:
            new.tables.rearrange(encoder.table_axes(self.blueprint), encoder.table_axes(blueprint))
        added = new.added_since(self)
        for encoder in new._encoders:
            encoder.adapt(added)
        new._take_profile(self, added)
        new._keep_keys(self)
        return new

    def added_since(self, old: "Layout") -> Added:
        return Added(
            numbers=added_places(old.blueprint.schema.numeric, self.blueprint.schema.numeric),
            fields=added_places(old.field_names, self.field_names),
            features=added_places(old.features, self.features),
            outputs=np.arange(old.blueprint.task.outputs, self.blueprint.task.outputs),
        )

    def _encoder_states_for(self, blueprint: Blueprint) -> dict[str, State]:
        """The state of each encoder that a model of that blueprint has, by its kind: carried if this one has it too."""
        present = {type(encoder): encoder for encoder in self._encoders}
        states: dict[str, State] = {}
        for kind in encoders_of(blueprint.schema):
            if encoder := present.get(kind):
                states[kind.kind] = carry(encoder.state(), encoder.axes(self.blueprint), encoder.axes(blueprint))
            else:
                states[kind.kind] = kind.state_when_added(blueprint, states)
        return states

    def _slot_axes(self) -> dict[str, Axes]:
        """The rows of every table. A reserved slot is named by its field and its number there; then come the ids."""
        reserved = []
        for field, count in zip(self.field_names, self._reserved_counts(), strict=True):
            reserved += [(field, number) for number in range(count)]
        return dict.fromkeys(self.tables.state(), Axes([*reserved, ...], "values"))

    def _take_profile(self, old: "Layout", added: Added) -> None:
        """Take over what `old` knows of the bootstrap's table. An added column has no histogram."""
        if len(old.table_shares):  # a model may have no column with a histogram
            old_axes = Axes(old._measured_columns(), "cells")
            new_axes = Axes(self._measured_columns(), "cells", fill=np.nan)
            self.table_shares = carry_array(old.table_shares, old_axes, new_axes)
        variety = old.table_variety
        # An added category may be an id with many values, so it counts as the most varied. An added number does not.
        most_varied = variety.max(initial=0) + 1
        self.table_variety = carry_array(variety, Axes(old.field_names), Axes(self.field_names, fill=most_varied))
        self.table_variety[added.numbers] = 0  # the numbers are the first fields

    def _keep_keys(self, old: "Layout") -> None:
        """Set the shifts by which each field that has moved keeps the keys and the place that it had in `old`.

        The parts' hashed weights are found by those. An added field gets ones that no other has had.
        """
        unshifted = self._unshifted()
        for name, old_unshifted in old._unshifted().items():
            before = old_unshifted + old._shifts.get(name, 0)
            unused = before.max(initial=0) + _KEY_GAP + unshifted[name]
            wanted = carry_array(before, Axes(old.field_names), Axes(self.field_names, fill=unused))
            self._shifts[name] = wanted - unshifted[name]
        for encoder, span in self._spans:
            if isinstance(encoder, Categories):
                self._shifts["keys"][span] = 0  # their keys are hashes, which do not move

    def _measured_columns(self) -> Names:
        """The columns that have a histogram, in the order of `table_shares`."""
        return list(self.shares(Rows(**self.sample)))

    def _reserved_counts(self) -> list[int]:
        """How many slots each field reserves."""
        counts = []
        for encoder in self._encoders:
            counts += [encoder.reserved] * len(encoder.fields)
        return counts

    def _unshifted(self) -> State:
        """Each field's first key, which is its first reserved slot, and its place among the fields, with no shift."""
        first_slots = np.cumsum([0, *self._reserved_counts()])[:-1]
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

    def with_ids_dropped(self, slots: Array, random: np.random.Generator) -> Array:
        """`slots`, with some ids replaced by their fallbacks. The rarer an id is, the likelier that is.

        This is word dropout by frequency (Kiperwasser and Goldberg, 2016). It also trains the fallbacks.
        """
        sightings = self.tables["statistics"][slots, SIGHTINGS]
        is_dropped = random.random(slots.shape) < _DROPOUT_SIGHTINGS / (_DROPOUT_SIGHTINGS + sightings)
        return np.where(is_dropped, self.fallback_slots(slots), slots)

    def replayed_slots(self, examples: ReplayExamples) -> Array:
        """The present slots of rows from the replay buffer.

        That keeps no texts or other kinds of column, only their dense features. Their fields get ordinary rows' values.
        """
        ordinary = Rows(**self.sample)
        rows = ordinary[np.arange(len(examples)) % len(ordinary)]
        numbers = examples.dense[:, : rows.numbers.shape[1]]
        return self.slots(rows.replace(numbers=numbers, categories=examples.categories))

    def admit(self, rows: Rows, slots: Array) -> Array:
        """Give slots to the values of labelled rows that have none. Returns the rows' slots."""
        return self._side_by_side(slots, lambda encoder, its_slots: encoder.admit(rows, its_slots))

    def learn(self, batch: TrainingBatch) -> None:
        """Let every encoder take in the labels. That may evict ids, so slots from before it no longer hold."""
        self.tables.touched.add(batch.slots)
        for encoder, span in self._spans:
            encoder.learn(batch, batch.slots[:, span])

    def category_keys(self, hashes: Array) -> Array:
        """As `keys`, for categories alone."""
        return self.locate(Categories)[0].keys_of(hashes)

    def were_erased(self, hashes: Array) -> Array:
        """bool [n]: which rows of categories [n, columns] have one that was ever erased."""
        return np.asarray((self.category_keys(hashes) != hashes).any(axis=1))

    def forget(self, erasure: Erasure) -> None:
        """Have every encoder forget, and blank the ordinary rows that are erased.

        Their monotone columns stay, since every prediction rests on the medians of those.
        """
        for encoder in self._encoders:
            encoder.forget(erasure)
        erased = erasure.of_rows(self.sample["categories"])
        blank = self.arrays(RowDecoder(self.blueprint.schema).blank(int(erased.sum())))
        monotone = np.flatnonzero(self.blueprint.task.directions)
        blank["numbers"][:, monotone] = self.sample["numbers"][erased][:, monotone]
        for name, array in self.sample.items():
            array[erased] = blank[name]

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
        categorical column that the trees read directly, as `by_id` [columns] says. Frequencies would tell the time.
        """
        categories, span = self.locate(Categories)
        read_by_id = set(itertools.compress(categories.fields, by_id))
        is_hidden = [feature.column in read_by_id or feature.detail == "frequency" for feature in categories.features]
        hidden = self.recent.copy()
        hidden[span] |= np.array(is_hidden, bool)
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
