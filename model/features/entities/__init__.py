"""Entity features: what a customer, a terminal or an item has done so far."""

from typing import TYPE_CHECKING

from ...arrays import State
from ...data.schema import Schema

if TYPE_CHECKING:
    from .entity_features import EntityFeatures


def entity_features_of(schema: Schema, state: State) -> "EntityFeatures | None":
    """The features that work on `state` itself. None for a schema without entities, which loads none of their code."""
    if not schema.keys:
        return None
    from .entity_features import EntityFeatures

    return EntityFeatures(schema, state)
