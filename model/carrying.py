"""Carries a model over to the columns that `deepgbm columns` has given its stream since."""

import msgspec
from msgspec.structs import replace

from .column_map import ColumnMap
from .data.column_change import renamed_as_in
from .data.schema import Schema
from .model import Model


def rearranged(model: Model, schema: Schema) -> tuple[Model, ColumnMap | None]:
    """`model` for `schema`, and where its state went. If only names differ, nothing moves and the arrays are shared."""
    renamed = renamed_as_in(model.schema, schema)
    if replace(renamed, ignored=()) == replace(schema, ignored=()):
        return _described_by(model, schema), None
    return _described_by(model, renamed).with_columns(schema)


def carried_model(model: Model, schema: Schema) -> Model:
    """It predicts as nearly as it can as `model` does, without learning anything."""
    changed, _ = rearranged(model, schema)
    if loses_columns(model.schema, schema):
        changed.imitate(model)
    return changed.for_serving() if model.has_stopped else changed


def loses_columns(old: Schema, new: Schema) -> bool:
    kinds = renamed_as_in(old, new).by_kind
    return any(name not in new.by_kind.get(kind, ()) for kind, names in kinds.items() for name in names)


def _described_by(model: Model, schema: Schema) -> Model:
    return Model.restore(model.describe() | {"schema": msgspec.to_builtins(schema)}, model.state())
