"""The step before the model: it adds to each row what was known of its entities when it arrived.

An entity is a customer, a terminal or the like, and its features are decayed counts and means of its past. A learner is
the process that learns, and a scorer is one that only predicts, from a copy of the learner's state that lags.

The schema lists the entities as its `keys`, and a row carries their features as `remembered`. Each entity has an
`EntityTable`, and all share one `Clock`. A learner `observe`s events. A scorer has the learner's tables, which it
must not change, so it counts its events beside them, by `observe_locally`.
"""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array, State, nest, section, without
from ...axes import carry
from ...changes import Touched
from ...data.column_change import as_first_named
from ...data.schema import Entity, Rows, Schema
from ...erasure import Erasure
from ..decoding import RowDecoder
from .activity import EntityEvents
from .activity_rows import Activity
from .clock import Clock, milliseconds
from .columns import entity_columns
from .names import output_names
from .outcomes import NO_PERIOD
from .table import EntityTable


@dataclass
class LocalEvents:
    """What a scorer has counted by itself, since the features that it is given lag behind the stream."""

    clock: Clock
    tables: list[Activity]  # one for each entity


class EntityFeatures:
    """Events are facts, and stay counted whatever becomes of the model.

    Labels may be wrong, so those since the last `keep_labels`, which make a period, can be taken back.
    """

    def __init__(self, schema: Schema, state: State | None = None) -> None:
        """It works on `state` itself."""
        state = state or {}
        self._schema = schema
        self._tables = [
            EntityTable(schema, entity, section(state, f"key{number}")) for number, entity in enumerate(schema.keys)
        ]
        self._number_places, self._category_places = entity_columns(schema)
        long_half_lives = [entity.half_lives[-1] for entity in schema.keys]
        self._clock = Clock(state, reach=int(1000 * min(long_half_lives)))
        self._period = state.get("period", np.ones(1, np.int64))

    @staticmethod
    def state_with_columns(state: State, old: Schema, new: Schema) -> State:
        """`state`, which is for the schema `old`, for `new`. It has the tables of only the entities that both have."""
        old_numbers = {entity.columns: number for number, entity in enumerate(old.keys)}
        tables = {}
        for number, entity in enumerate(new.keys):
            if entity.columns not in old_numbers:
                continue
            old_number = old_numbers[entity.columns]
            old_axes = EntityTable.axes(old, old.keys[old_number])
            table = section(state, f"key{old_number}")
            tables[f"key{number}"] = carry(table, old_axes, EntityTable.axes(new, entity))
        old_sections = [f"key{number}" for number in range(len(old.keys))]
        return without(state, *old_sections) | nest(**tables)

    @property
    def sizes(self) -> dict[str, int]:
        """How many rows it holds for each entity, by the entity's name."""
        return {entity.name: table.size for entity, table in zip(self._schema.keys, self._tables, strict=True)}

    def state(self) -> State:
        """Views, valid until the next event or label."""
        tables = nest(**{f"key{number}": table.state() for number, table in enumerate(self._tables)})
        return tables | self._clock.state() | {"period": self._period}

    def state_without(self, erasure: Erasure) -> State:
        """`state` without the rows of erased keys."""
        tables = {f"key{number}": table.state_without(erasure) for number, table in enumerate(self._tables)}
        return self.state() | nest(**tables)

    def touched(self) -> dict[str, Touched]:
        """The changed rows of the tables' arrays, by their names in `state`."""
        return nest(**{f"key{number}": table.touched() for number, table in enumerate(self._tables)})

    def observe(self, rows: Rows, *, distrust_labels: bool = False) -> Rows:
        """`rows` with their entity features. Each is counted as soon as it is read, so the next row sees it.

        With `distrust_labels`, the labels that could still be taken back are not read.
        """
        hidden_period = int(self._period[0]) if distrust_labels else NO_PERIOD
        features = []
        for table, events in zip(self._tables, self._entity_events(rows, self._clock), strict=True):
            features.append(table.observe(events, rows.categories, hidden_period))
        return rows.replace(remembered=np.concatenate(features, axis=1))

    def count_late(self, rows: Rows) -> None:
        """Count events that another learner has predicted. They may be far behind the stream's time here."""
        latest = self._clock.latest
        for table, events in zip(self._tables, self._entity_events(rows, self._clock), strict=True):
            events.moments["clock"] = np.maximum(events.moments["clock"], latest)
            table.count(events, rows.categories)

    def new_local_events(self) -> LocalEvents:
        """What a scorer starts `observe_locally` with: the stream's time as it is here, and empty tables."""
        return LocalEvents(self._clock.copy(), [table.no_events() for table in self._tables])

    def observe_locally(self, rows: Rows, local: LocalEvents) -> Rows:
        """`rows` with their entity features, for a scorer. They are counted in `local`, and these tables do not change.

        Rows that differ only in monotone columns or their exposure, such as one offer at several prices, are one event.

        The two counts of an entity are never added up: its local row is replaced by the learner's once that has as many
        events.
        """
        if len(rows) < 2 or not (self._schema.monotone or self._schema.exposure):
            return self._recall(rows, local)
        _, first_rows, event_of_row = np.unique(self._identities(rows), axis=0, return_index=True, return_inverse=True)
        in_order = np.sort(first_rows)
        features = self._recall(rows[in_order], local).remembered
        return rows.replace(remembered=features[in_order.searchsorted(first_rows)[event_of_row]])

    def _identities(self, rows: Rows) -> Array:
        """uint64 [rows, any]: the bits of each row's time and inputs, but for its monotone columns and exposure."""
        is_compared = [name not in self._schema.monotone for name in self._schema.numeric]
        numbers = rows.numbers[:, is_compared].copy()
        parts = [rows.times.view(np.uint64), numbers.view(np.uint32), rows.categories]
        if self._schema.token_columns:
            parts.append(rows.tokens.sum(axis=2, dtype=np.uint64))
        return np.column_stack(parts)

    def _recall(self, rows: Rows, local: LocalEvents, counts: bool = True) -> Rows:
        """`rows` with their entity features. If it `counts`, each is an event that is counted in `local`."""
        features = []
        for number, events in enumerate(self._entity_events(rows, local.clock)):
            found, local.tables[number] = self._tables[number].observe_locally(events, local.tables[number], counts)
            features.append(found)
        return rows.replace(remembered=np.concatenate(features, axis=1))

    def look_up_table(self, rows: Rows, in_turn: bool = True) -> Rows:
        """`rows` with the features that they would get if they came next. Nothing of them is kept.

        They come `in_turn` by their times, and see each other, or else each comes by itself.
        """
        if not in_turn:
            return self._recall(rows, self.new_local_events(), counts=False)
        order = np.argsort(rows.times, kind="stable")
        features = self.observe_locally(rows[order], self.new_local_events()).remembered
        return rows.replace(remembered=features[order.argsort()])

    def _entity_events(self, rows: Rows, clock: Clock) -> list[EntityEvents]:
        """Move `clock` on by `rows`, and give them as each entity sees them."""
        moments = clock.place(rows.times)
        number_bits = rows.numbers.take(self._number_places, axis=1).view(np.int32).sum(axis=1, dtype=np.int64)
        fingerprints = number_bits ^ rows.categories[:, self._category_places].sum(axis=1).view(np.int64)
        return [table.entity_events(rows, moments, fingerprints) for table in self._tables]

    def learn(self, rows: Rows, targets: Array, replaced: Array | None = None) -> None:
        """Take in the `targets` [rows, outputs] of rows that were observed earlier. One of weight 0 does not count.

        If they are corrections, `replaced` are the targets that these rows had before.
        """
        if replaced is None:
            replaced = np.full_like(targets, np.nan)
        has_weight = rows.weights > 0
        if not has_weight.all():
            rows = rows[has_weight]
            targets = targets[has_weight]
            replaced = replaced[has_weight]
        times = milliseconds(rows.times)
        for table in self._tables:
            table.learn(rows, times, targets, replaced, int(self._period[0]))

    def keep_labels(self) -> None:
        """Begin a new period, so that the labels so far can no longer be taken back."""
        self._period += 1

    def take_back_labels(self) -> None:
        """Forget the labels since the last `keep_labels`."""
        for table in self._tables:
            table.take_back(int(self._period[0]))

    def take_events_of(self, other: "EntityFeatures") -> None:
        """Unless `other` is behind in time, take its events for each entity that it counts alike. Labels stay."""
        our_schema = as_first_named(self._schema)
        their_schema = as_first_named(other._schema)
        if their_schema.time != our_schema.time or other._clock.latest < self._clock.latest:
            return
        their_tables = dict(zip(map(_way_of_counting, their_schema.keys), other._tables, strict=True))
        for entity, table in zip(our_schema.keys, self._tables, strict=True):
            later = their_tables.get(_way_of_counting(entity))
            if later is not None and min(later.size, later.cap) <= entity.cap:  # a migration may leave spare keys
                table.take_events_of(later)
        self._clock = Clock(other._clock.state(), self._clock.reach)

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        scratch = EntityFeatures(self._schema)
        rows = RowDecoder(self._schema).blank(2)
        targets = np.zeros((2, len(output_names(self._schema))), np.float32)
        scratch.learn(scratch.observe(rows.replace(times=np.zeros(2))), targets)


def _way_of_counting(entity: Entity) -> object:
    """Equal for two entities whose tables of events can stand in for each other."""
    return entity.columns, entity.half_lives, tuple(entity.numbers)
