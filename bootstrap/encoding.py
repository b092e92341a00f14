"""Computes the features that depend on a table's past, by the steps of its replay.

Each block of rows sees only the labels that had come before it, so its features are as stale as they will be live.

A replay takes the table in time order. In each step, first the labels of the rows `step.labels` become known, and then
the block of rows `step.events` happens. The layout is the model's feature encoder, which learns statistics from labels.
A field is a column seen as a choice among values, and a slot is a value's row in the weight tables. A value gets a slot
of its own when the layout admits it. An entity is a customer or the like, and `remembered` holds the features of its
past.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from ..model.arrays import Array
from ..model.data.schema import Rows
from ..model.examples import Examples
from ..model.features.encoder import TrainingBatch
from ..model.features.layout import Layout
from ..model.task import Task
from .replay import Step

if TYPE_CHECKING:
    from ..model.features.entities.entity_features import EntityFeatures

_MIN_BLOCKS = 32  # so that most rows of a small table, too, see the labels of most earlier rows


def blocks(stop: int, size: int, start: int = 0) -> list[slice]:
    """The rows from `start` to `stop`, cut into slices of `size`. The last may be shorter."""
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


def block_size(row_count: int, wanted: int) -> int:
    """The `wanted` number of rows in a block, or fewer if the table is small."""
    return max(1, min(wanted, row_count // _MIN_BLOCKS))


def with_entity_features(entities: "EntityFeatures", rows: Rows, task: Task, steps: Iterable[Step]) -> Rows:
    """`rows` with what was known of their entities when each arrived. `entities` takes in all that `steps` bring."""
    features = []
    for step in steps:
        if len(step.labels):
            labelled = rows[step.labels]
            entities.learn(labelled, task.targets(labelled))
        if step.has_events:
            features.append(entities.observe(rows[step.events]).remembered)
    entities.keep_labels()
    return rows.replace(remembered=np.concatenate(features))


def encode(layout: Layout, rows: Rows, examples: Examples, steps: Iterable[Step], learned: int = 0) -> Array:
    """Fill in `examples.dense` for the events of `steps`, while `layout` learns their labels.

    `learned` is how many labels it has learned before. Returns bool [those events, fields]: whether each value had
    been seen often enough by then to have an embedding of its own.
    """
    has_embedding = []
    for step in steps:
        if len(step.labels):
            labelled = rows[step.labels]
            slots = layout.admit(labelled, layout.slots(labelled))
            targets = examples.targets[step.labels]
            layout.learn(TrainingBatch(labelled, slots, targets, examples.weights[step.labels], learned))
            learned += len(labelled)
        if step.has_events:
            events = rows[step.events]
            slots = layout.slots(events)
            examples.dense[step.events] = layout.dense(events, layout.derive(events, slots, learned))
            has_embedding.append(layout.embedding_slots(slots) != layout.fallback_slots(slots))
    return np.concatenate(has_embedding)
