"""With several learners: a copy of the model that learns for a moment, and then says what it has learned.

Only the label statistics and the parts with evidence learn here. The others, and the stacker, learn in the one model.
"""

import numpy as np

from .arrays import State, nest, section, with_room
from .features.categories import Categories
from .features.encoder import TrainingBatch
from .features.slots import Touches
from .model import LoggedPredictions, Model


def can_learn_locally(model: Model) -> bool:
    """Else the reducer needs every event: for a part, for the entities, or to bound a weight or keep a rare class."""
    schema, kinds = model.schema, {part.learns_from for part in model.places}
    special = schema.keys or schema.token_columns or schema.weight or model.task.rare_share
    return "evidence" in kinds and "every event" not in kinds and model.settings.negative_rate == 1 and not special


class LocalModel:
    def __init__(self, shared: Model, unmerged: list[State]) -> None:
        """`unmerged` is this learner's earlier evidence that `shared` lacks."""
        self._base = shared.copy()
        self._base.settings = shared.settings.model_copy(update={"max_ids": 0})  # an eviction would renumber the slots
        for evidence in unmerged:
            add_evidence(self._base, evidence)
        self.model, self._sightings = self._base.copy(), np.zeros(0, np.int64)

    def learn(self, batch: LoggedPredictions) -> None:
        model = self.model
        layout, task, counts, prepared = model.layout, model.task, model.counts, model.prepared_to_learn(batch)
        slots = layout.admit(batch, prepared.encoded.slots)
        targets, weights = task.clipped_targets(batch, batch.predictions), task.weights(batch)
        training = TrainingBatch(batch, slots, targets, weights, counts.clock)
        for part, work in prepared.work.items():
            if part.learns_from == "evidence":
                part.learn(training, work)
        layout.learn(training)
        self._sightings = with_room(self._sightings, len(layout.tables))
        np.add.at(self._sightings, slots.ravel(), 1)
        counts.clock = counts.taught_at = counts.clock + len(batch)

    def evidence(self) -> State:
        """Of all that it has learned. Empty if that is nothing."""
        model, base, slots = self.model, self._base, np.flatnonzero(self._sightings)
        if not (events := model.counts.clock - base.counts.clock):
            return {}
        touched = Touches(slots, self._sightings[slots], events, model.counts.clock)
        pairs = zip(model.places, base.places, strict=True)
        parts = {own.name: own.evidence(was, touched) for own, was in pairs if own.learns_from == "evidence"}
        categories = _categories(model).evidence(_categories(base), slots, touched.clock)
        return nest(**parts, categories=categories) | {"sightings": touched.sightings, "events": np.array([events])}


def add_evidence(model: Model, evidence: State) -> None:
    counts, events = model.counts, int(evidence["events"][0])
    counts.clock = counts.taught_at = counts.clock + events
    slots = _categories(model).add_evidence(section(evidence, "categories"), counts.clock)
    for part in model.places:
        if own := section(evidence, part.name):
            part.add_evidence(own, Touches(slots, evidence["sightings"], events, counts.clock))
    _categories(model).evict()


def _categories(model: Model) -> Categories:
    return model.layout.locate(Categories)[0]
