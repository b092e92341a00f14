"""The encoder of entity features, such as a card's recent count of events. Each is a dense feature as it is.

They are no column of an event: `EntityFeatures` computes them, and writes them into `Rows.remembered`.
"""

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..data.schema import Rows, Schema
from .encoder import Encoder, Feature, Reader
from .entities.names import ValueName, value_names
from .slots import SlotTables


def _names(schema: Schema) -> list[ValueName]:
    """The names of all entities' features, in the order of their columns."""
    names: list[ValueName] = []
    for key in schema.keys:
        names += value_names(schema, key)
    return names


class Remembered(Encoder):
    kind = "remembered"
    array = "remembered"

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        self.features = tuple(Feature(name.subject, detail=name.detail) for name in _names(blueprint.schema))

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...] | None:
        """The features' names, or None for a model without entities, which then has no such encoder."""
        return tuple(map(str, _names(schema))) or None

    @classmethod
    def subjects(cls, schema: Schema) -> tuple[str, ...]:
        """For each feature, the name under which it is given as a reason for a prediction."""
        return tuple(name.subject for name in _names(schema))

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        """It reads nothing, and only makes room: the values are NaN until `EntityFeatures` fills them in."""
        width = len(_names(schema))
        return lambda count, column, faults: np.full((count, width), np.nan, np.float32)

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        return rows.remembered
