"""The feature operator for entities: it adds to each event what its customer, terminal or item has done so far.

The schema's `keys` declare the entities. `EntityFeatures` holds counts of each one's events, and means of their labels.

A learner, the process that learns, keeps those tables. A scorer only predicts, from a copy of them that lags behind the
stream. A version is a saved state. The guard is the stage that undoes what wrong labels have taught.
"""

from typing import TYPE_CHECKING

import numpy as np

from ..model.arrays import Array, State, section
from ..model.changes import Touched
from ..model.data.schema import Rows, Schema
from ..model.erasure import Erasure
from ..model.features.entities import entity_features_of
from ..model.features.layout import Layout
from ..model.logged import LoggedPredictions
from ..store.version import Version
from .advice import Review
from .feature_operator import FeatureOperator
from .labels.corrections import label_changes
from .safety.guard import Guard
from .stage import optional

if TYPE_CHECKING:  # a model without entities loads none of their code
    from ..model.features.entities.entity_features import EntityFeatures


class Entities(FeatureOperator["EntityFeatures"]):
    name = "entities"
    _guard = optional(Guard)
    _scorers_events = None  # what a scorer has counted by itself

    @classmethod
    def restore(cls, schema: Schema, state: State) -> "EntityFeatures | None":
        return entity_features_of(schema, state)

    def warm_up(self) -> None:
        self.features.warm_up()

    def look_up(self, rows: Rows, *, in_turn: bool) -> Rows:
        """Add entity features to rows that have not happened. `in_turn`, each row sees the earlier ones."""
        return self.features.look_up_table(rows, in_turn=in_turn)

    def count(self, rows: Rows) -> Rows:
        """Add entity features to a learner's events, and count them. Labels that the guard will undo are not read."""
        quarantined = self._guard is not None and self._guard.quarantined
        return self.features.observe(rows, distrust_labels=quarantined)

    def count_apart(self, rows: Rows) -> Rows:
        """Add entity features to a scorer's events, and count them beside the learner's tables, which lag.

        The two counts are never added: the learner's row for an entity replaces the scorer's once it has caught up.
        """
        if self._scorers_events is None:
            self._scorers_events = self.features.new_local_events()
        return self.features.observe_locally(rows, self._scorers_events)

    def review(self, batch: LoggedPredictions) -> Review:
        """Add the batch's labels to the entities' means. `learn` would lack those that negative sampling drops."""
        changes = label_changes(batch)
        if not len(changes.places):
            self.features.learn(batch, self._targets(batch))
            return Review(batch)
        first_labelled = batch[np.delete(np.arange(len(batch)), changes.places)]
        self.features.learn(first_labelled, self._targets(first_labelled))
        corrected = batch[changes.places]
        latest = self._targets(corrected.replace(labels=changes.latest))
        earlier = self._targets(corrected.replace(labels=changes.earlier))
        self.features.learn(corrected, latest, replaced=earlier)
        return Review(batch)

    def _targets(self, events: LoggedPredictions) -> Array:
        """[n, outputs]: the labels as the model learns them, with outliers clipped."""
        return self.context.model.task.clipped_targets(events, events.predictions)

    def keep(self) -> None:
        """Make the labels so far final, so that no rollback takes them out of the entities' means."""
        self.features.keep_labels()

    def roll_back(self, undone: int) -> None:
        """Take the labels since the last `keep` out of the entities' means. The events stay counted."""
        self.features.take_back_labels()

    def state(self) -> State:
        return self.features.state()

    def touched(self) -> dict[str, Touched]:
        return self.features.touched()

    @classmethod
    def state_with(cls, current: Version, source: Version) -> State:
        """The state after a rollback or a new bootstrap: the label means of `source`, and the later event counts."""
        features = cls._saved_in(source)
        if features is None:
            return {}
        if running := cls._saved_in(current):
            features.take_events_of(running)
        return features.state()

    @classmethod
    def state_without(cls, version: Version, erasure: Erasure) -> State:
        features = cls._saved_in(version)
        return features.state_without(erasure) if features else {}

    @classmethod
    def _saved_in(cls, version: Version) -> "EntityFeatures | None":
        return cls.restore(version.header.origin.schema, section(version.arrays, cls.name))

    @classmethod
    def state_with_columns(cls, state: State, old: Layout, new: Layout) -> State:
        """The state after a change of columns. The keys that stay keep their tables, and new ones start empty."""
        empty = cls.restore(new.blueprint.schema, {})
        if empty is None:
            return {}
        return empty.state() | empty.state_with_columns(state, old.blueprint.schema, new.blueprint.schema)
