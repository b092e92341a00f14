"""With several learners: a copy of the shared model that learns for a moment, and then reports what it has learned.

The report is called evidence: sufficient statistics, which the reducer adds to the shared model. Only the categories'
label statistics and the parts that can give evidence learn here. The other parts, and the stacker, learn at the
reducer, from a sample of the events.

The reducer is the one learner that merges and writes the model. A slot is the row of a category, or of a number's
bucket, in the model's tables. The clock counts learned events.
"""

import numpy as np

from .arrays import State, nest, section, with_room
from .features.categories import Categories
from .features.encoder import TrainingBatch
from .features.slots import Touches
from .logged import LoggedPredictions
from .model import Model


def can_learn_locally(model: Model) -> bool:
    """Whether evidence and a sample of the events can teach this model. If not, the reducer needs every event."""
    schema = model.schema
    if schema.keys or schema.related or schema.token_columns:  # keyed features and texts give no evidence
        return False
    if schema.weight or model.task.rare_share or model.settings.negative_rate != 1:
        return False  # the reducer must bound the weights, or keep the rare class
    needs = {part.learns_from for part in model.places}
    return "evidence" in needs and "every event" not in needs


class LocalModel:
    """Two copies of the shared model: `model` learns, and a base stays as it was, to tell what has been learned."""

    def __init__(self, shared: Model, unmerged: list[State]) -> None:
        """`unmerged` is this learner's earlier evidence that `shared` lacks."""
        self._base = shared.copy()
        self._base.settings = shared.settings.model_copy(update={"max_ids": 0})  # an eviction would renumber the slots
        for evidence in unmerged:
            add_evidence(self._base, evidence)
        self.model = self._base.copy()
        self._sightings = np.zeros(0, np.int64)  # for each slot, how many of the learned events had it

    def learn(self, batch: LoggedPredictions) -> None:
        """Update the parts that give evidence, and the label statistics, on one mini-batch."""
        model = self.model
        prepared = model.prepared_to_learn(batch)
        slots = model.layout.admit(batch, prepared.encoded.slots)
        targets = model.task.clipped_targets(batch, batch.predictions)
        training = TrainingBatch(batch, slots, targets, model.task.weights(batch), model.counts.clock)
        for part, work in prepared.work.items():
            if part.learns_from == "evidence":
                part.learn(training, work)
        model.layout.learn(training)
        self._sightings = with_room(self._sightings, len(model.layout.tables))
        np.add.at(self._sightings, slots.ravel(), 1)
        _advance_clock(model, len(batch))

    def evidence(self) -> State:
        """The evidence of all that this copy has learned, for `add_evidence`. It is empty if that is nothing."""
        clock = self.model.counts.clock
        events = clock - self._base.counts.clock
        if not events:
            return {}
        slots = np.flatnonzero(self._sightings)
        touched = Touches(slots, self._sightings[slots], events, clock)
        sections = {}
        for part, base_part in zip(self.model.places, self._base.places, strict=True):
            if part.learns_from == "evidence":
                sections[part.name] = part.evidence(base_part, touched)
        sections["categories"] = _categories(self.model).evidence(_categories(self._base), slots, clock)
        return nest(**sections) | {"sightings": touched.sightings, "events": np.array([events])}


def add_evidence(model: Model, evidence: State) -> None:
    """Teach `model`, in place, what a `LocalModel` has learned."""
    events = int(evidence["events"][0])
    _advance_clock(model, events)
    categories = _categories(model)
    slots = categories.add_evidence(section(evidence, "categories"), model.counts.clock)
    touched = Touches(slots, evidence["sightings"], events, model.counts.clock)
    for part in model.places:
        if part_evidence := section(evidence, part.name):
            part.add_evidence(part_evidence, touched)
    categories.evict()


def _advance_clock(model: Model, learned_events: int) -> None:
    model.counts.clock += learned_events
    model.counts.taught_at = model.counts.clock


def _categories(model: Model) -> Categories:
    encoder, _ = model.layout.locate(Categories)
    return encoder
