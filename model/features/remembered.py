"""The entity features that were added to a row. Each value is a dense feature as it is."""

import numpy as np

from ..arrays import Array, State
from ..blueprint import Blueprint
from ..data.schema import Rows, Schema
from .encoder import Encoder, Feature, Reader
from .entities.names import ValueName, value_names
from .slots import SlotTables


def _names(schema: Schema) -> list[ValueName]:
    return [name for key in schema.keys for name in value_names(schema, key)]


class Remembered(Encoder):
    kind, array = "remembered", "remembered"

    def __init__(self, blueprint: Blueprint, tables: SlotTables, state: State) -> None:
        self.features = tuple(Feature(name.subject, detail=name.detail) for name in _names(blueprint.schema))

    @classmethod
    def columns(cls, schema: Schema) -> tuple[str, ...] | None:
        return tuple(map(str, _names(schema))) or None

    @classmethod
    def subjects(cls, schema: Schema) -> tuple[str, ...]:
        return tuple(name.subject for name in _names(schema))

    @classmethod
    def reader(cls, schema: Schema) -> Reader:
        """The values are missing until the rows have been through a `EntityFeatures`."""
        width = len(_names(schema))
        return lambda count, column, faults: np.full((count, width), np.nan, np.float32)

    def derive(self, rows: Rows, slots: Array, clock: int) -> Array:
        return rows.remembered
