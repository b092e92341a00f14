"""The stage before the model: it adds to each row what was known of its keys when it arrived."""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array, State, nest, section, without
from ...changes import Touched
from ...column_map import ColumnMap, sources
from ...data.column_change import as_first_named
from ...data.schema import Entity, Rows, Schema
from ..decoding import RowDecoder
from . import activity, eras
from .activity import Activity, EntityEvents
from .clock import EventClock, milliseconds
from .names import label_half_lives, output_names
from .outcomes import NO_PERIOD
from .table import EntityTable


@dataclass
class OwnEvents:
    """What a scorer has counted by itself, since the features that it is given lag behind the stream."""

    clock: EventClock
    eras: Array
    tables: list[Activity]


class EntityFeatures:
    """Events are facts, and stay counted whatever becomes of the model. Labels may be wrong, so those since the
    last `keep_labels`, which make a period, can be taken back."""

    def __init__(self, schema: Schema, state: State | None = None) -> None:
        """It works on `state` itself."""
        self._schema, state = schema, state or {}
        self._tables = [EntityTable(schema, key, section(state, f"key{n}")) for n, key in enumerate(schema.keys)]
        self._clock = EventClock(state.get("clock"))
        self._eras = state["eras"] if "eras" in state else eras.first_eras(int(self._clock.latest.max()))
        # An event that is further than this from an era's latest is not of that era.
        self._reach = min([eras.LONGEST_REACH, *(1000 * key.half_lives[-1] for key in schema.keys)])
        self._period = state.get("period", np.ones(1, np.int64))

    @staticmethod
    def state_with_columns(state: State, columns: ColumnMap) -> State:
        old, tables = columns.old.schema.keys, {}
        for number, key in enumerate(columns.new.schema.keys):
            for source in (place for place, own in enumerate(old) if own.columns == key.columns):
                tables[f"key{number}"] = own = section(state, f"key{source}")
                kept = sources(old[source].numbers, key.numbers)
                own["activity.values"] = activity.with_numbers(own["activity.values"], kept)
                if label_half_lives(columns.new.schema, key):  # several classes have one span
                    own["outcomes.values"] = columns.with_classes(
                        own["outcomes.values"], own["outcomes.values"].shape[2]
                    )
        return without(state, *(f"key{number}" for number in range(len(old)))) | nest(**tables)

    @property
    def sizes(self) -> dict[str, int]:
        """How many values of each key it holds."""
        return {key.name: table.size for key, table in zip(self._schema.keys, self._tables, strict=True)}

    def state(self) -> State:
        """Views, valid until the next event or label."""
        tables = nest(**{f"key{n}": table.state() for n, table in enumerate(self._tables)})
        return tables | {"clock": self._clock.latest, "eras": self._eras, "period": self._period}

    def touched(self) -> dict[str, Touched]:
        return nest(**{f"key{n}": table.touched() for n, table in enumerate(self._tables)})

    def observe(self, rows: Rows, *, doubt_labels: bool = False) -> Rows:
        """`rows` with their remembered values. Each is counted once it is read, so batches may be cut anywhere.

        With `doubt_labels`, the labels that could still be taken back are not read.
        """
        hidden = int(self._period[0]) if doubt_labels else NO_PERIOD
        entity_events = self._entity_events(rows, self._clock, self._eras)
        values = [table.observe(events, hidden) for table, events in zip(self._tables, entity_events, strict=True)]
        return rows.replace(remembered=np.concatenate(values, axis=1))

    def no_own_events(self) -> OwnEvents:
        return OwnEvents(
            EventClock(self._clock.latest.copy()), self._eras.copy(), [table.no_events() for table in self._tables]
        )

    def recall(self, rows: Rows, own: OwnEvents) -> Rows:
        """As `observe`, but the rows are counted in `own`, and these tables stay as they are.

        Rows that differ only in monotone columns or their exposure, such as one offer at several prices, are one event.
        """
        if len(rows) < 2 or not (self._schema.monotone or self._schema.exposure):
            return self._recall(rows, own)
        others = rows.numbers[:, [name not in self._schema.monotone for name in self._schema.numeric]]
        tokens = rows.tokens.sum(axis=2, dtype=np.uint64) if self._schema.token_columns else rows.categories[:, :0]
        alike = np.column_stack([rows.times.view(np.uint64), others.copy().view(np.uint32), rows.categories, tokens])
        _, first, places = np.unique(alike, axis=0, return_index=True, return_inverse=True)
        found = self._recall(rows[np.sort(first)], own).remembered
        return rows.replace(remembered=found[first.argsort().argsort()[places]])

    def _recall(self, rows: Rows, own: OwnEvents, counts: bool = True) -> Rows:
        values, reach = [], self._reach if eras.has_leapt(self._eras) else 0
        for number, events in enumerate(self._entity_events(rows, own.clock, own.eras)):
            features, own.tables[number] = self._tables[number].recall(events, own.tables[number], reach, counts)
            values.append(features)
        return rows.replace(remembered=np.concatenate(values, axis=1))

    def recall_table(self, rows: Rows, in_turn: bool = True) -> Rows:
        """As if `rows` came next: `in_turn` by their times, or else each by itself. Nothing of them is kept."""
        if not in_turn:
            return self._recall(rows, self.no_own_events(), counts=False)
        order = np.argsort(rows.times, kind="stable")
        return rows.replace(remembered=self.recall(rows[order], self.no_own_events()).remembered[order.argsort()])

    def _entity_events(self, rows: Rows, clock: EventClock, known: Array) -> list[EntityEvents]:
        times, numbers = milliseconds(rows.times), rows.numbers.view(np.int32).sum(axis=1, dtype=np.int64)
        clocks, fingerprints = clock.follow(times), numbers ^ rows.categories.sum(axis=1).view(np.int64)
        in_eras = eras.follow(known, times, self._reach)
        return [table.entity_events(rows, times, clocks, in_eras, fingerprints) for table in self._tables]

    def learn(self, rows: Rows, targets: Array, replaced: Array | None = None) -> None:
        """Take in the labels of rows that were observed earlier. One without any weight does not count.

        If they are corrections, `replaced` are the targets that these rows had before.
        """
        if replaced is None:
            replaced = np.full_like(targets, np.nan)
        if not (counted := rows.weights > 0).all():
            rows, targets, replaced = rows[counted], targets[counted], replaced[counted]
        times = milliseconds(rows.times)
        for table in self._tables:
            table.learn(rows, times, targets, replaced, int(self._period[0]), self._eras, self._reach)

    def keep_labels(self) -> None:
        """The labels so far are good."""
        self._period += 1

    def take_back_labels(self) -> None:
        """Forget the labels since the last `keep_labels`."""
        for table in self._tables:
            table.take_back(int(self._period[0]))

    def take_events_of(self, other: "EntityFeatures") -> None:
        """If `other` has got further, have its events for each key that it counts in the same way."""
        ours, others = as_first_named(self._schema), as_first_named(other._schema)
        if others.time != ours.time or eras.stream_time(other._eras) < eras.stream_time(self._eras):
            return
        theirs = dict(zip(map(_way_of_counting, others.keys), other._tables, strict=True))
        for key, table in zip(ours.keys, self._tables, strict=True):
            if (later := theirs.get(_way_of_counting(key))) and later.size <= key.cap:
                table.take_events_of(later, eras.has_leapt(other._eras) or eras.has_leapt(self._eras))
        self._clock, self._eras = other._clock, other._eras

    def warm_up(self) -> None:
        """Compile the inner loops now, rather than while an event waits."""
        empty, rows = EntityFeatures(self._schema), RowDecoder(self._schema).blank(2)
        for times in (np.zeros(2), np.full(2, 1e9)):  # the second is a leap
            empty.learn(
                empty.observe(rows.replace(times=times)), np.zeros((2, len(output_names(self._schema))), np.float32)
            )


def _way_of_counting(key: Entity) -> object:
    return key.columns, key.half_lives, tuple(key.numbers)
