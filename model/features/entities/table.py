"""All that is remembered of one key: a row for each of its values."""

import numpy as np

from ...arrays import Array, State, nest, section, with_room
from ...changes import Touched
from ...data.reading import category_hashes
from ...data.schema import Entity, Rows, Schema
from ...key_index import ABSENT, find_all
from . import activity, eras, outcomes
from .activity import LATEST, NO_ENTITY, Activity, Counted, EntityEvents
from .clock import NO_TIME
from .names import label_half_lives, output_names, value_names
from .outcomes import KEPT, LIVE, NO_PERIOD, Outcomes

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class EntityReader:
    """Each row's key as one hash, or NO_KEY if any of its columns is missing."""

    def __init__(self, schema: Schema, columns: tuple[str, ...]) -> None:
        self._columns = [(schema.categorical.index(name), category_hashes(schema, name)[None]) for name in columns]

    def __call__(self, rows: Rows) -> Array:
        keys, present = np.zeros(len(rows), np.uint64), np.ones(len(rows), bool)
        for column, missing in self._columns:
            keys = keys * _MIXER + rows.categories[:, column]
            present &= rows.categories[:, column] != missing
        return np.where(present, keys, np.uint64(NO_ENTITY))


class EntityTable:
    def __init__(self, schema: Schema, key: Entity, state: State) -> None:
        self._cap, self._keys = key.cap, EntityReader(schema, key.columns)
        self._numbers = [schema.numeric.index(name) for name in key.numbers]
        self._limits = np.array(list(key.numbers.values()), np.float32)
        self._half_lives = np.array(key.half_lives, np.float64) * 1000
        self._label_half_lives = np.array(label_half_lives(schema, key), np.float64) * 1000
        self._labelled, self._width = bool(len(self._label_half_lives)), len(value_names(schema, key))
        self._nothing = self.no_events()
        if state:
            self._activity = activity.restored(section(state, "activity"))
            self._outcomes = Outcomes(**section(state, "outcomes"))
        else:
            self._activity = self.no_events()
            self._outcomes = outcomes.empty(len(self._label_half_lives), len(output_names(schema)))
        self._touched, self._touched_labels = Touched(), Touched()

    @property
    def size(self) -> int:
        return int(self._activity.fill[0])

    def no_events(self) -> Activity:
        return activity.empty(len(self._numbers))

    def state(self) -> State:
        events = activity.rows_of(self._activity) | {"fill": self._activity.fill}
        return nest(activity=events, outcomes={name: a[: self.size] for name, a in self._outcomes._asdict().items()})

    def touched(self) -> dict[str, Touched]:
        events = dict.fromkeys(activity.rows_of(self._activity), self._touched)
        return nest(activity=events, outcomes=dict.fromkeys(Outcomes._fields, self._touched_labels))

    def entity_events(
        self, rows: Rows, times: Array, clocks: Array, in_eras: Array, fingerprints: Array
    ) -> EntityEvents:
        numbers = np.ascontiguousarray(rows.numbers[:, self._numbers].clip(-self._limits, self._limits))
        return EntityEvents(self._keys(rows), times, clocks, in_eras, fingerprints, numbers)

    def observe(self, events: EntityEvents, hidden_period: int) -> Array:
        """float32 [n, values]. Each event is counted once it has been read."""
        self._activity = table = activity.with_room_for(self._activity, len(events.keys), self._cap)
        features = np.full((len(events.keys), self._width), np.nan, np.float32)
        counted = activity.observe(table, self._nothing, 0, self._half_lives, self._cap, True, events, features)
        self._touched.add(counted.rows[counted.rows != ABSENT])
        if self._labelled:
            if len(self._outcomes.periods) < len(table.keys):
                self._outcomes = Outcomes(*(with_room(array, len(table.keys)) for array in self._outcomes))
            self._touched_labels.add(counted.rows[counted.began])
            self._read_labels(events, counted, hidden_period, features)
        return features

    def recall(self, events: EntityEvents, own: Activity, reach: int, counts: bool) -> tuple[Array, Activity]:
        """As `observe`, but the events are counted in `own`, which is returned, and this table stays as it is."""
        own = activity.with_room_for(own, len(events.keys), self._cap)
        features = np.full((len(events.keys), self._width), np.nan, np.float32)
        counted = activity.observe(own, self._activity, reach, self._half_lives, self._cap, counts, events, features)
        if self._labelled:
            saved = counted._replace(rows=counted.saved_rows, began=np.zeros_like(counted.began))
            self._read_labels(events, saved, NO_PERIOD, features)
        return features, own

    def learn(
        self, rows: Rows, times: Array, targets: Array, replaced: Array, period: int, known: Array, reach: int
    ) -> None:
        """`known` are the eras. The label of a key that has been evicted is dropped."""
        if self._labelled:
            table, keys = self._activity, self._keys(rows)
            if eras.has_leapt(known):
                index = table.keys, table.heads, table.links
                found = eras.label_rows(*index, table.stamps[:, LATEST], keys, times, known, reach)
                labels = np.nonzero(found != ABSENT)[0]
                places, times, targets = found[found != ABSENT], times[labels], targets[labels]
                replaced = replaced[labels]
            else:
                places = self._find(keys)
            outcomes.add(self._outcomes, places, times, table.stamps, targets, replaced, self._label_half_lives, period)
            self._touched_labels.add(places[places != ABSENT])

    def take_back(self, period: int) -> None:
        places = np.flatnonzero(self._outcomes.periods == period)
        for table in (self._outcomes.times, self._outcomes.values):
            table[places, LIVE] = table[places, KEPT]
        self._touched_labels.add(places)

    def take_events_of(self, later: "EntityTable", leapt: bool) -> None:
        """Keep the labels, and have the keys and the events of `later`."""
        if self._labelled:
            keys = later._activity.keys[: later.size]
            ours = self._find(keys)
            if leapt:  # a row of an era that this table has not seen has the labels of the row that it copied
                table = self._activity
                ours = eras.kindred_rows(
                    table.keys,
                    table.heads,
                    table.links,
                    table.stamps[:, LATEST],
                    keys,
                    later._activity.stamps[:, LATEST],
                )
            shared = np.flatnonzero(ours != ABSENT)
            labels = Outcomes(*(with_room(array[:0], later.size) for array in self._outcomes))
            for new, old in zip(labels, self._outcomes, strict=True):
                new[shared] = old[ours[shared]]
            self._outcomes = labels
        self._activity = later._activity
        self._touched.add_all()
        self._touched_labels.add_all()

    def _find(self, keys: Array) -> Array:
        return find_all(self._activity.keys, self._activity.heads, self._activity.links, keys)

    def _read_labels(self, events: EntityEvents, counted: Counted, hidden_period: int, features: Array) -> None:
        times = np.where(events.times == NO_TIME, events.clocks, events.times)
        own = features[:, activity.width(len(self._numbers)) :]
        outcomes.read(self._outcomes, counted, times, len(self._label_half_lives), hidden_period, own)
