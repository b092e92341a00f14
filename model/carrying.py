"""Carries a model over to the columns and classes that `deepgbm columns` has given its stream since.

Renames come first, and move nothing. Then the arrays of the layout, of each part and of the stacker follow the names
along their axes, as `axes` describes. A part that the new columns call for starts from nothing, and with no weight.
"""

from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from .arrays import section
from .axes import carry
from .data.column_change import renamed_as_in
from .data.schema import Rows, Schema
from .features.encoder import TrainingBatch
from .features.layout import Layout
from .model import Disabled, Model, first_weights
from .parts import PARTS
from .parts.part import Part
from .parts.trees import Trees
from .stacker import Stacker

P = TypeVar("P", bound=Part[Any])


def carried_model(model: Model, schema: Schema) -> Model:
    """`model` for `schema`. It predicts as nearly as it can as `model` does, without learning anything."""
    changed, _ = rearranged(model, schema)
    if loses_columns(model.schema, schema):
        changed.imitate(model)
    return changed.for_serving() if model.has_stopped else changed


def rearranged(model: Model, schema: Schema) -> tuple[Model, Layout | None]:
    """`model` for `schema`, and its old layout under the present names, from which other state can be carried too.

    If only names differ, nothing moves: the arrays are shared, and there is no such layout.
    """
    renamed = renamed_as_in(model.schema, schema)
    if msgspec.structs.replace(renamed, ignored=schema.ignored) == schema:
        return _described_by(model, schema), None
    old = _described_by(model, renamed).copy()
    return _with_columns(old, schema), old.layout


def loses_columns(old: Schema, new: Schema) -> bool:
    """Whether some feature of `old` is not one of the same kind in `new`, under any of its names."""
    old_kinds = renamed_as_in(old, new).by_kind
    return any(set(names) - set(new.by_kind.get(kind, ())) for kind, names in old_kinds.items())


def _described_by(model: Model, schema: Schema) -> Model:
    """A model on the same arrays, whose columns have the names in `schema`."""
    return Model.restore(model.describe() | {"schema": msgspec.to_builtins(schema)}, model.state())


def _with_columns(old: Model, schema: Schema) -> Model:
    """The model for `schema`, in which columns are added or dropped, or classes added. It takes over `old`'s arrays."""
    blueprint = old.layout.blueprint.with_schema(schema)
    layout = old.layout.with_columns(blueprint)
    trees = _carried_part(old.trees, old.layout, layout)  # a model has them even if it does not predict with them
    old_parts = list(old.places)
    parts: list[Part[Any]] = []
    for part in old_parts:
        has_lost_its_columns = part.used_by(old.layout.blueprint) and not part.used_by(blueprint)
        if not has_lost_its_columns:
            parts.append(trees if part is old.trees else _carried_part(part, old.layout, layout))
    keeps_all_parts = len(parts) == len(old_parts)
    parts += _added_parts(old.layout, layout, trees)

    old_scores = list(old.stacker_weights())
    scores = list(first_weights(parts, schema))
    stacker_state = carry(section(old.state(), "stacker"), Stacker.axes(old_scores), Stacker.axes(scores))
    fallback = old.fallback.with_columns(old.layout, layout)
    counts = replace(old.counts, changed_at=old.counts.learned)
    model = Model(blueprint, layout, trees, parts, Stacker(blueprint.task, stacker_state), fallback, old.floor, counts)
    if old.schema.init_score and not schema.init_score:
        model.weigh_predictors()
    model.nowcast = old.nowcast

    if old.disabled and keeps_all_parts:  # otherwise a score that stood in for theirs may be gone, so all are enabled
        old_axes = Disabled.axes([part.name for part in old_parts], old_scores)
        new_axes = Disabled.axes([part.name for part in parts], scores)
        model.disabled = Disabled(**carry(old.disabled._asdict(), old_axes, new_axes))
        model.warm_up_disabled()
    return model


def _carried_part(part: P, old: Layout, new: Layout) -> P:
    """`part` for the layout `new`, in which its tables of slots are rearranged too."""
    new.tables.rearrange(part.table_axes(old), part.table_axes(new))
    state = carry(part.state(), part.axes(old), part.axes(new))
    carried = type(part)(new.blueprint, new, state)
    carried.adapt(new.added_since(old))
    return carried


def _added_parts(old: Layout, new: Layout, trees: Trees) -> list[Part[Any]]:
    """The parts that the new columns call for and the old ones did not. They start without a table to learn from."""
    no_rows = Rows(**new.sample)[:0]
    no_table = TrainingBatch(no_rows, new.slots(no_rows), targets=np.zeros(0), weights=np.zeros(0), clock=0)
    kinds = [kind for kind in PARTS if kind.used_by(new.blueprint) and not kind.used_by(old.blueprint)]
    return [kind.start(new.blueprint, new, trees.gains(), no_table) for kind in kinds]
