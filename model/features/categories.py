"""Categorical columns. A category is a field by its id, and dense features by the labels that it has had."""

import itertools
from collections.abc import Callable

import numpy as np

from ..arrays import Array, State, section
from ..blueprint import Blueprint
from ..column_map import ColumnMap
from ..compiled import compiled
from ..data import columns
from ..data.reading import category_hashes, event_times
from ..data.schema import Rows, Schema
from .encoder import Encoder, Reader, TrainingBatch
from .slots import SlotTables
from .statistics import LAST, SIGHTINGS, LabelStatistics
from .vocabulary import UNKNOWN, Vocabulary

_KEPT_SHARE = 7 / 8  # of the cap, so that evictions are rare


class Categories(Encoder):
    """Each column reserves one slot, the fallback for its ids that have none of their own."""

    kind, array = "categorical", "categories"
    reserved = 1

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        self._settings, self._tables = blueprint.settings, tables
        self._given = blueprint.schema.categorical
        self.fields = blueprint.schema.category_names
        self._fallbacks = tables.reserve(len(self.fields)) + np.arange(len(self.fields))
        self._vocabulary = Vocabulary(state["keys"])
        tables.ids = self._vocabulary.size
        self._statistics = LabelStatistics(blueprint.task, self._settings, state.get("overall"))
        self.features = self._statistics.features(self.fields)

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...]:
        return schema.category_names

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        names = schema.category_names
        hashes = [category_hashes(schema, name) for name in names]

        def read(count: int, column: Callable[[str], columns.Column], faults: columns.Reasons) -> Array:
            raw = [column(name) for name in schema.categorical]
            if schema.time:
                raw += _hour_and_weekday(event_times(schema, column(schema.time), faults))
            hashed = [*map(columns.categories, raw, hashes, names, itertools.repeat(faults))]
            return np.array(hashed, np.uint64).reshape(len(raw), count).T.copy()

        return read

    @classmethod
    def fit(cls, blueprint: Blueprint, sample: Rows) -> State:
        return {"keys": np.zeros(0, np.uint64)}

    @classmethod
    def state_with_columns(cls, layout: State, columns: ColumnMap) -> State:
        """The ids of a dropped column stay until they are evicted, as a hash does not tell its column."""
        state = section(layout, cls.kind)
        return state | {"overall": LabelStatistics.with_classes(state["overall"], columns)}

    def add_tables(self) -> None:
        self._tables.add("statistics", self._statistics.width)

    def state(self) -> State:
        return {"keys": self._vocabulary.keys, "overall": self._statistics.overall}

    def slots(self, rows: Rows) -> Array:
        return _slots(self._vocabulary.find(rows.categories), self._fallbacks, self._tables.reserved)

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        return self._statistics.read(self._tables["statistics"], slots.copy(), clock)

    def keys(self, rows: Rows, slots: Array) -> Array:
        return rows.categories

    def fallback_slots(self, slots: Array) -> Array:
        return np.tile(self._fallbacks, (len(slots), 1))

    def embedding_slots(self, slots: Array) -> Array:
        return _earned(slots.copy(), self._tables["statistics"], self._fallbacks, self._settings.min_sightings)

    def admit(self, rows: Rows, slots: Array) -> Array:
        ids = self._vocabulary.add(rows.categories)
        self._tables.make_room(self._vocabulary.size)
        return self._tables.reserved + ids

    def learn(self, batch: TrainingBatch, slots: Array) -> None:
        now = batch.clock + len(slots)
        self._statistics.add(self._tables["statistics"], slots.copy(), batch.targets, batch.weights, now)
        self._tables.touched.add(self._fallbacks)
        self.evict()

    def evidence(self, base: "Categories", slots: Array, clock: int) -> State:
        """What the labels since it was a copy of `base` have added to `slots`, which are in order."""
        tables, statistics = self._tables, self._statistics
        return {
            "reserved": slots[slots < tables.reserved],
            "ids": self._vocabulary.keys[slots[slots >= tables.reserved] - tables.reserved],  # their slots are its own
            "sums": statistics.sums_between(base._tables.rows("statistics", slots), tables["statistics"][slots], clock),
            "overall": statistics.sums_between(base._statistics.overall, statistics.overall, clock),
        }

    def add_evidence(self, evidence: State, clock: int) -> Array:
        """Returns this model's slots for it."""
        slots = np.append(evidence["reserved"], self._tables.reserved + self._vocabulary.add(evidence["ids"]))
        self._tables.make_room(self._vocabulary.size)
        table, seen = self._tables["statistics"], evidence["sums"][:, SIGHTINGS] > 0
        table[slots[seen]] = self._statistics.with_sums(table[slots[seen]], evidence["sums"][seen], clock)
        self._statistics.add_overall(evidence["overall"], clock)
        self._tables.touched.add(slots)
        return slots

    def evict(self) -> None:
        """Over the cap, forget the idlest ids. Each doubling of its sightings lets an id idle for longer."""
        cap, tables = self._settings.max_ids, self._tables
        if not cap or tables.ids <= cap:
            return
        rows = tables["statistics"][tables.reserved : len(tables)]
        worth = rows[:, LAST] + cap * np.log2(rows[:, SIGHTINGS])
        kept = np.sort(np.argsort(-worth, kind="stable")[: int(cap * _KEPT_SHARE)])
        tables.keep_ids(kept)
        self._vocabulary = Vocabulary(self._vocabulary.keys[kept])

    def cells(self, rows: Rows, width: int) -> dict[str, Array]:
        # The hour and the weekday come last and are left out: a short window never covers them evenly.
        return dict(zip(self._given, (rows.categories % width).astype(np.int64).T, strict=False))


@compiled()
def _slots(ids: Array, fallbacks: Array, first: int) -> Array:
    """In place of `ids`."""
    for event in range(len(ids)):
        for column in range(len(fallbacks)):
            ids[event, column] = fallbacks[column] if ids[event, column] == UNKNOWN else first + ids[event, column]
    return ids


@compiled()
def _earned(slots: Array, statistics: Array, fallbacks: Array, sightings: int) -> Array:
    for event in range(len(slots)):
        for column in range(len(fallbacks)):
            if statistics[slots[event, column], SIGHTINGS] < sightings:
                slots[event, column] = fallbacks[column]
    return slots


def _hour_and_weekday(seconds: Array) -> list[columns.Column]:
    hours = np.floor(seconds / 3600)
    days_since_monday = np.floor(hours / 24) + 3  # 1970 began on a Thursday
    return [(hours % 24).tolist(), (days_since_monday % 7).tolist()]
