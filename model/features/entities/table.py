"""All that is kept of one entity, such as the customer: a row for each of its keys, which are its hashed values.

The events' counts and means are an `Activity`, and the labels' are `Outcomes` with the same rows. The rows that have
changed are noted, so that only those need be saved, or sent to a scorer, a process that only predicts.

Labels come in periods, and those of the latest period can be hidden or taken back.
"""

import numpy as np

from ...arrays import Array, State, nest, section, with_room
from ...axes import Axes
from ...changes import Touched
from ...data.reading import category_hashes
from ...data.schema import Entity, Rows, Schema
from ...erasure import Erasure
from ...key_index import ABSENT, find_all
from . import activity, activity_rows, outcomes
from .activity import VISIT, EntityEvents
from .activity_rows import Activity
from .keys import keys_of
from .names import label_half_lives, output_names, value_names
from .outcomes import KEPT, LIVE, NO_PERIOD, Outcomes


class EntityReader:
    """Gives each row's key: one hash of the entity's columns, or NO_ENTITY if any of them is missing."""

    def __init__(self, schema: Schema, columns: tuple[str, ...]) -> None:
        self._places = np.array([schema.categorical.index(name) for name in columns])
        self._missing_hashes = np.array([category_hashes(schema, name)[None] for name in columns], np.uint64)

    def __call__(self, rows: Rows) -> Array:
        return keys_of(rows.categories, self._places, self._missing_hashes)


class EntityTable:
    def __init__(self, schema: Schema, entity: Entity, state: State) -> None:
        """It works on `state` itself. With an empty one it starts without rows."""
        self.cap = entity.cap
        self._keys_of = EntityReader(schema, entity.columns)
        self._number_places = [schema.numeric.index(name) for name in entity.numbers]
        self._number_limits = np.array(list(entity.numbers.values()), np.float32)
        self._half_lives_ms = np.array(entity.half_lives, np.float64) * 1000
        self._label_half_lives_ms = np.array(label_half_lives(schema, entity), np.float64) * 1000
        self._keeps_labels = len(self._label_half_lives_ms) > 0
        self._width = len(value_names(schema, entity))
        self._nothing_saved = self.no_events()
        if state:
            self._activity = activity_rows.restored(section(state, "activity"))
            self._outcomes = outcomes.restored(section(state, "outcomes"))
        else:
            self._activity = self.no_events()
            self._outcomes = outcomes.empty(len(self._label_half_lives_ms), len(output_names(schema)))
        # The key of a pair does not tell its two values, so their hashes' low halves are kept for an erasure.
        self._part_places = [schema.categorical.index(name) for name in entity.columns]
        self._parts = None
        if len(entity.columns) > 1:
            self._parts = state.get("parts", np.zeros((self.size, len(entity.columns)), np.uint32))
        self._touched_activity = Touched()
        self._touched_outcomes = Touched()

    @property
    def size(self) -> int:
        """The number of rows in use."""
        return activity_rows.size(self._activity)

    def no_events(self) -> Activity:
        """An empty table of this entity's width."""
        return activity_rows.empty(len(self._number_places))

    def state(self) -> State:
        parts = {} if self._parts is None else {"parts": self._parts[: self.size]}
        return parts | nest(
            activity=activity_rows.state_of(self._activity), outcomes=outcomes.state_of(self._outcomes, self.size)
        )

    def state_without(self, erasure: Erasure) -> State:
        """`state` without the erased keys. A pair goes if either value is erased, or if its values were not kept."""
        state = self.state()
        if self._parts is None:
            kept = ~erasure.has(state["activity.keys"])
        else:
            kept = ~erasure.of_rows(state["parts"]) & state["parts"].any(axis=1)
            state["parts"] = state["parts"][kept]
        if self._keeps_labels:
            state |= nest(outcomes={name: array[kept] for name, array in section(state, "outcomes").items()})
        return state | nest(activity=activity_rows.with_only(section(state, "activity"), kept))

    @staticmethod
    def axes(schema: Schema, entity: Entity) -> dict[str, Axes]:
        """The layout of `state` for that entity of that schema."""
        label_row = outcomes.row_names(len(label_half_lives(schema, entity)), len(output_names(schema)))
        return {
            "activity.values": Axes("keys", activity_rows.row_names(entity.numbers)),
            "outcomes.values": Axes("keys", "copies", label_row),
        }

    def touched(self) -> dict[str, Touched]:
        """The changed rows of each array of `state`, by its name."""
        parts = {} if self._parts is None else {"parts": self._touched_activity}
        return parts | nest(
            activity=dict.fromkeys(activity_rows.ROW_ARRAYS, self._touched_activity),
            outcomes=dict.fromkeys(Outcomes._fields, self._touched_outcomes),
        )

    def entity_events(self, rows: Rows, moments: Array, fingerprints: Array) -> EntityEvents:
        """What this entity reads of `rows`: their keys, and their numbers with the absurd ones clipped."""
        numbers = rows.numbers[:, self._number_places].clip(-self._number_limits, self._number_limits)
        return EntityEvents(self._keys_of(rows), moments, fingerprints, np.ascontiguousarray(numbers))

    def observe(self, events: EntityEvents, categories: Array, hidden_period: int) -> Array:
        """The events' features, float32 [events, width]. Each event is counted once it has been read.

        `categories` [events, columns] are those of their rows.
        """
        features, visits = self.count(events, categories)
        if self._keeps_labels:
            self._read_labels(events, visits, hidden_period, features)
        return features

    def count(self, events: EntityEvents, categories: Array) -> tuple[Array, Array]:
        """Count events. Returns what `_read_activity` does."""
        self._activity = activity_rows.with_room_for(self._activity, len(events.keys), self.cap)
        features, visits = self._read_activity(events, self._activity, self._nothing_saved, counts=True)
        rows = visits["row"]
        has_row = rows != ABSENT
        self._touched_activity.add(rows[has_row])
        if self._parts is not None:
            self._parts = with_room(self._parts, len(self._activity.keys))
            self._parts[rows[has_row]] = categories[:, self._part_places][has_row]
        if self._keeps_labels:
            capacity = len(self._activity.keys)
            if len(self._outcomes.periods) < capacity:
                self._outcomes = Outcomes(*(with_room(array, capacity) for array in self._outcomes))
            new_rows = rows[visits["is_new"]]
            self._outcomes.values[new_rows] = 0  # an evicted key may have had the row
            self._touched_outcomes.add(new_rows)
        return features, visits

    def observe_locally(self, events: EntityEvents, local: Activity, counts: bool) -> tuple[Array, Activity]:
        """Read a scorer's events' features. If it `counts`, they are counted in `local`. This table does not change.

        Returns the features, and `local` or its larger copy.
        """
        local = activity_rows.with_room_for(local, len(events.keys), self.cap)
        features, visits = self._read_activity(events, local, self._activity, counts)
        if self._keeps_labels:
            # Only this table has labels, so they are read from its rows, of which none is new.
            visits["row"] = visits["saved_row"]
            visits["is_new"] = False
            self._read_labels(events, visits, NO_PERIOD, features)
        return features, local

    def learn(self, rows: Rows, times: Array, targets: Array, replaced: Array, period: int) -> None:
        """Add the labels of `rows` to their keys' means. The label of a key that has been evicted is dropped.

        `times` are the events', in milliseconds. `targets` and `replaced` are [rows, outputs]: `replaced` is what a
        corrected label replaces, or NaN for a first label.
        """
        if not self._keeps_labels:
            return
        places = self._find(self._keys_of(rows))
        stamps = self._activity.stamps
        half_lives = self._label_half_lives_ms
        long_half_life = self._half_lives_ms[-1]
        outcomes.add(self._outcomes, places, times, stamps, targets, replaced, half_lives, long_half_life, period)
        self._touched_outcomes.add(places[places != ABSENT])

    def take_back(self, period: int) -> None:
        """Forget the labels of `period`, which must be the latest."""
        places = np.flatnonzero(self._outcomes.periods == period)
        for array in (self._outcomes.times, self._outcomes.values):
            array[places, LIVE] = array[places, KEPT]
        self._touched_outcomes.add(places)

    def take_events_of(self, later: "EntityTable") -> None:
        """Have the keys and the events of `later`, and keep this table's labels for the keys that both have."""
        if self._keeps_labels:
            our_rows = self._find(later._activity.keys[: later.size])
            shared = np.flatnonzero(our_rows != ABSENT)
            rearranged = Outcomes(*(with_room(array[:0], later.size) for array in self._outcomes))
            for new, old in zip(rearranged, self._outcomes, strict=True):
                new[shared] = old[our_rows[shared]]
            self._outcomes = rearranged
        self._activity = later._activity
        self._parts = later._parts
        self._touched_activity.add_all()
        self._touched_outcomes.add_all()

    def _find(self, keys: Array) -> Array:
        """The row of each key, or ABSENT."""
        return find_all(self._activity.keys, self._activity.heads, self._activity.links, keys)

    def _read_activity(
        self, events: EntityEvents, table: Activity, saved: Activity, counts: bool
    ) -> tuple[Array, Array]:
        """Read the events' counts and means, and count the events in `table` if it `counts`.

        Returns the features, with those of the labels still NaN, and for each event a VISIT, which says what row it
        had. `saved` is the learner's table if `table` is a scorer's, and else empty.
        """
        features = np.full((len(events.keys), self._width), np.nan, np.float32)
        visits = np.zeros(len(events.keys), VISIT)
        activity.observe(table, saved, self._half_lives_ms, self.cap, counts, events, features, visits)
        return features, visits

    def _read_labels(self, events: EntityEvents, visits: Array, hidden_period: int, features: Array) -> None:
        """Fill in the columns of `features` that follow those of the activity."""
        label_features = features[:, activity_rows.width(len(self._number_places)) :]
        spans = len(self._label_half_lives_ms)
        long_half_life = self._half_lives_ms[-1]
        outcomes.read(self._outcomes, visits, events.moments, long_half_life, spans, hidden_period, label_features)
