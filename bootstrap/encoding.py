"""Runs a table through what remembers its past, block by block, so that features are as stale as they will be live."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..model.arrays import Array
from ..model.data.schema import Rows
from ..model.features.encoder import TrainingBatch
from ..model.features.layout import Layout
from ..model.parts.trees import Examples
from ..model.task import Task
from .arrivals import Arrivals

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def remember(entities: "EntityFeatures", rows: Rows, arrivals: Arrivals, task: Task, spans: Iterable[slice]) -> Rows:
    """`rows` with what was known of their keys when each arrived. `entities` ends with all their events and labels."""
    values = []
    for span, labelled in arrivals.after_each(spans):
        values.append(entities.observe(rows[span]).remembered)
        entities.learn(known := rows[labelled], task.targets(known))
    entities.keep_labels()
    return rows.replace(remembered=np.concatenate(values))


def encode(layout: Layout, rows: Rows, arrivals: Arrivals, examples: Examples, spans: Iterable[slice]) -> Array:
    """Fill in `examples.dense` for `spans`. Returns which of their rows' fields had earned an embedding by then."""
    earned = [np.empty((0, len(layout.fields)), bool)]
    for span, labelled in arrivals.after_each(spans):
        block, clock = rows[span], len(arrivals.known_before(span.start))
        slots = layout.slots(block)
        examples.dense[span] = layout.dense(block, layout.derive(block, slots, clock))
        earned.append(layout.embedding_slots(slots) != layout.fallback_slots(slots))
        if len(labelled):
            block = rows[labelled]
            slots = layout.admit(block, layout.slots(block))
            layout.learn(TrainingBatch(block, slots, examples.targets[labelled], examples.weights[labelled], clock))
    return np.concatenate(earned)
