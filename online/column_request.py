"""Reads a change of columns as a user writes it, for `deepgbm columns` and `OnlineModel.change_columns`."""

from collections.abc import Iterable

from ..model.data.column_change import ROLES, ColumnChange, check_addable
from ..model.data.schema import Schema
from ..model.data.values import shown
from ..model.errors import DeepGBMError
from ..store.version import Progress


def column_change(
    add: Iterable[str], rename: Iterable[tuple[str, str]], drop: Iterable[str], schema: Schema, progress: Progress
) -> ColumnChange:
    """The change that the user asks for, which must not be empty. Each of `add` is NAME:ROLE, or a name alone."""
    likely_roles = {column.key: column.role for column in progress.unknown_columns}
    added = tuple(_name_and_role(text, likely_roles, schema) for text in add)
    change = ColumnChange(rename=tuple(rename), drop=tuple(drop), add=added)
    if change == ColumnChange():
        raise DeepGBMError("give a column to add, rename or drop")
    return change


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
