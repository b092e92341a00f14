"""The tables in messages. One has events under `events`, perhaps their `sources`, and further columns by name.

A table may have been made before a change of columns or an erasure, and is then brought up to date when it is read.
"""

from collections.abc import Callable, Iterable

import numpy as np

from ...learner.labels.carry_over import carried_labels, carried_over, predicted_anew
from ...learner.sources import Sources
from ...model.arrays import Array, State, nest, section, without
from ...model.data.schema import Rows, Schema
from ...model.erasure import Erasure
from ...model.features.decoding import RowDecoder
from ...model.features.entities.columns import entity_columns
from ...model.logged import LoggedPredictions

_READ_FOR_LABELS = "labels", "weights", "exposures", "predictions"  # by the entities


def table_of(events: Rows, sources: Sources | None = None, **columns: Array) -> State:
    return nest(events=events.state(), sources=sources.state() if sources else {}) | columns


def logged_in(table: State) -> LoggedPredictions:
    return LoggedPredictions(**section(table, "events"))


def sources_in(table: State) -> Sources:
    return Sources(**section(table, "sources"))


def rows_of(table: State, index: Array | slice) -> State:
    return {name: array[index] for name, array in table.items()}


def length(table: State) -> int:
    return len(next(iter(table.values())))


def narrowed(events: Rows, schema: Schema, *, with_labels: bool) -> State:
    """A table of only what the entities read of `events`."""
    number_places, category_places = entity_columns(schema)
    arrays = {
        "numbers": events.numbers.take(number_places, axis=1),
        "categories": events.categories.take(category_places, axis=1),
        "times": events.times,
    }
    if with_labels:
        arrays |= {name: array for name, array in events.state().items() if name in _READ_FOR_LABELS}
    return nest(events=arrays)


def widened(table: State, schema: Schema) -> State:
    """A table from `narrowed`, with each column in its place. The other columns are missing."""
    number_places, category_places = entity_columns(schema)
    numbers = np.full((length(table), len(schema.numeric)), np.nan, np.float32)
    numbers[:, number_places] = table["events.numbers"]
    categories = np.zeros((length(table), len(schema.category_names)), np.uint64)
    categories[:, category_places] = table["events.categories"]
    return table | {"events.numbers": numbers, "events.categories": categories}


def are_erased(table: State, erasures: Iterable[Erasure]) -> Array:
    """bool [n]: which rows have an erased category or id."""
    erased = np.zeros(length(table), bool)
    for erasure in erasures:
        if "events.categories" in table:
            erased |= erasure.of_rows(table["events.categories"])
        if "id" in table:
            erased |= erasure.has_ids(table["id"])
    return erased


def have_lost_classes(table: State, old: Schema, new: Schema) -> Array:
    """bool [n]: which rows have a label that means nothing to a model with the `new` schema."""
    labels = table.get("events.labels", table.get("label"))
    if labels is None:
        return np.zeros(length(table), bool)
    if bool(old.classes) != bool(new.classes):
        return ~np.isnan(labels)
    return np.isin(labels, [number for number, name in enumerate(old.classes) if name not in new.classes])


def carried_table(table: State, old: Schema, new: Schema, predict: Callable[[Rows], LoggedPredictions]) -> State:
    """A table of the `old` schema as the `new` one has it. Events that were predicted are predicted again."""
    if "label" in table:
        return table | {"label": carried_labels(table["label"], old, new)}
    arrays = section(table, "events")
    if not arrays:
        return table
    arrays = RowDecoder(old).blank(length(table)).state() | arrays
    if "predictions" in arrays:
        events = predicted_anew(LoggedPredictions(**arrays), old, new, predict)
    else:
        events = carried_over(Rows(**arrays), old, new)
    return without(table, "events") | nest(events=events.state())
