"""A change of columns as a user writes it."""

from collections.abc import Iterable

from ..model.data.column_change import ROLES, ColumnChange, check_addable
from ..model.data.schema import Schema
from ..model.data.values import shown
from ..model.errors import DeepGBMError
from ..store.version import Progress


def column_change(
    add: Iterable[str], rename: Iterable[tuple[str, str]], drop: Iterable[str], schema: Schema, progress: Progress
) -> ColumnChange:
    """Each of `add` is NAME:ROLE, or the name of a key that the learner has seen."""
    seen, added = {own.key: own.role for own in progress.unknown_columns}, []
    for given in add:
        name, colon, role = given.rpartition(":")
        if given not in seen and not colon:
            check_addable(schema, given)
            raise DeepGBMError(
                f"no learner has seen a value under the key {shown(given)}, so give its role: "
                f"NAME:ROLE, with one of {', '.join(ROLES)}"
            )
        added.append((given, seen[given]) if given in seen else (name, role))
    if (change := ColumnChange(rename=tuple(rename), drop=tuple(drop), add=tuple(added))) == ColumnChange():
        raise DeepGBMError("give a column to add, rename or drop")
    return change
