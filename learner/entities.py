"""Adds each entity's past to its events: as a learner keeps it, and as a scorer reads it."""

from typing import TYPE_CHECKING, Self

import numpy as np

from ..model.arrays import Array, State, section
from ..model.changes import Touched
from ..model.column_map import ColumnMap
from ..model.data.schema import Rows
from ..model.features.entities import entity_features_of
from ..model.logged import LoggedPredictions
from ..store.version import Version
from .labels.corrections import label_changes
from .safety.guard import Guard
from .stage import Arrival, Context, Review, Stage

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures, OwnEvents


class Entities(Stage):
    name = "entities"

    def __init__(self, context: Context, features: "EntityFeatures") -> None:
        self.context, self.features = context, features

    @classmethod
    def start(cls, context: Context, state: State) -> Self | None:
        return cls(context, features) if (features := entity_features_of(context.model.schema, state)) else None

    def warm_up(self) -> None:
        self.features.warm_up()

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        if not arrival.happened:
            return self.features.recall_table(rows, in_turn=arrival is Arrival.QUESTION)
        guard = self.context.stage(Guard)
        return self.features.observe(rows, doubt_labels=bool(guard and guard.quarantined))

    def review(self, batch: LoggedPredictions) -> Review:
        """Here, since it must also have the labels that negative sampling drops."""
        changes = label_changes(batch)
        if not len(changes.places):
            self.features.learn(batch, self._targets(batch))
            return Review(batch)
        first = batch[np.delete(np.arange(len(batch)), changes.places)]
        self.features.learn(first, self._targets(first))
        corrected = batch[changes.places]
        latest = self._targets(corrected.replace(labels=changes.latest))
        earlier = self._targets(corrected.replace(labels=changes.earlier))
        self.features.learn(corrected, latest, replaced=earlier)
        return Review(batch)

    def _targets(self, events: LoggedPredictions) -> Array:
        return self.context.model.task.clipped_targets(events, events.predictions)

    def keep(self) -> None:
        self.features.keep_labels()

    def roll_back(self, undone: int) -> None:
        self.features.take_back_labels()

    def state(self) -> State:
        return self.features.state()

    def touched(self) -> dict[str, Touched]:
        return self.features.touched()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """Labels go with the model that learned them. Events did happen, so the later count of them stays."""
        theirs, running = (
            entity_features_of(own.header.origin.schema, section(own.arrays, cls.name)) for own in (source, current)
        )
        if theirs and running:
            theirs.take_events_of(running)
        return theirs.state() if theirs else {}

    @classmethod
    def state_with_columns(cls, state: State, columns: ColumnMap) -> State:
        features = entity_features_of(columns.new.schema, {})
        return features.state() | features.state_with_columns(state, columns) if features else {}


class SavedEntities(Stage):
    """It only reads `features`, which lag behind the stream, and counts its own events beside them."""

    def __init__(self, features: "EntityFeatures | None") -> None:
        self.features, self._own_events = features, None

    def warm_up(self) -> None:
        if self.features:
            self.features.warm_up()

    def observe(self, rows: Rows, arrival: Arrival) -> Rows:
        if not self.features:
            return rows
        if not arrival.happened:
            return self.features.recall_table(rows, in_turn=arrival is Arrival.QUESTION)
        self._own_events: OwnEvents | None = self._own_events or self.features.no_own_events()
        return self.features.recall(rows, self._own_events)
