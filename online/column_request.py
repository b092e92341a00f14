"""Reads a change of columns as a user writes it, for `deepgbm columns` and `OnlineModel.change_columns`."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..model.data.column_change import ROLES, ColumnChange, check_addable
from ..model.data.schema import Schema
from ..model.data.values import shown
from ..model.errors import DeepGBMError
from ..model.model import Model
from ..store.version import Progress


def column_change(
    add: Iterable[str],
    rename: Iterable[tuple[str, str]],
    drop: Iterable[str],
    related: dict[str, Any],
    model: Model,
    progress: Progress,
) -> ColumnChange:
    """The change that the user asks for, which must not be empty. Each of `add` is NAME:ROLE, or a name alone.

    `related` has the settings `related` and `related_key`, for the tables to add.
    """
    schema = model.schema
    likely_roles = {column.key: column.role for column in progress.unknown_columns}
    added = tuple(_name_and_role(text, likely_roles, schema) for text in add)
    change = ColumnChange(rename=tuple(rename), drop=tuple(drop), add=added)
    if any(related.values()):
        if change != ColumnChange():
            raise DeepGBMError("add a related table by itself, before or after other changes")
        return _adding_sources(related, model)
    if change == ColumnChange():
        raise DeepGBMError("give a column to add, rename or drop")
    return change


def _adding_sources(settings: dict[str, Any], model: Model) -> ColumnChange:
    from ..bootstrap.related.addition import added_sources  # only this change reads tables
    from ..bootstrap.settings import RelatedSettings

    sources, state = added_sources(model, RelatedSettings.parse(settings))
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **state)
    return ColumnChange(related=sources, related_state=file.getvalue())


def _name_and_role(text: str, likely_roles: dict[str, str], schema: Schema) -> tuple[str, str]:
    """Read a column to add: NAME:ROLE, or the name of a key whose likely role the learner has judged."""
    if text in likely_roles:
        return text, likely_roles[text]
    name, colon, role = text.rpartition(":")
    if colon:
        return name, role
    check_addable(schema, text)  # whose refusal would say more
    raise DeepGBMError(
        f"no learner has seen a value under the key {shown(text)}, so give its role: "
        f"NAME:ROLE, with one of {', '.join(ROLES)}"
    )
