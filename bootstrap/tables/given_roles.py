"""The roles that the user's flags give to a table's columns. A column that is absent, or has two roles, is refused.

A role is the kind of an encoder, such as "numeric" or "text", or else "ignored". Flags are named without their dashes.
"""

import itertools
from collections.abc import Sequence

from ...model.data.schema import LIST, VECTOR
from ...model.errors import DeepGBMError
from ...model.features import ENCODERS
from ..settings import ColumnSettings
from .table import Table

Role = str
_FLAGS_WITHOUT_ROLE = "label", "id", "time", "weight", "baseline-column", "exposure"  # their columns are no features
# A column that a flag on the left names counts as given to the one on the right.
_IMPLIED_FLAGS = {
    "label-time": "ignore",
    "event-time": "ignore",
    "entity": "categorical",
    "position": "categorical",
    "monotone": "numeric",
    "init-score": "numeric",
}


def given_roles(table: Table, options: ColumnSettings) -> dict[str, Role]:
    """The role of each column that a flag makes a feature, or leaves out, by the column's name."""
    role_of_flag = {"ignore": "ignored", "list": LIST, "vector": VECTOR}
    role_of_flag |= {encoder.kind: encoder.kind for encoder in ENCODERS}
    flags: dict[str, str] = {}  # the first that names each column
    for flag in (*_FLAGS_WITHOUT_ROLE, *role_of_flag):
        for name in _columns_of_flag(table, options, flag):
            _claim(table, flags, name, flag)
    if options.init_score:
        if flags.get(options.init_score) == "baseline-column":  # a model can be both built on and compared with
            del flags[options.init_score]
        _claim(table, flags, options.init_score, "init-score")
    for flag, name in (("label-time", options.label_time), ("event-time", options.event_time)):
        if name and name != options.time:
            _claim(table, flags, name, flag)
    for name in itertools.chain.from_iterable(named_entities(table, options)):
        _claim(table, flags, name, "entity")
    for name in options.directions:
        _claim(table, flags, name, "monotone")
    for name in options.candidate:
        table.column(name, "--candidate")
        if name in (options.label, options.position):
            raise _given_twice(name, flags.get(name, "position"), "candidate")
    if options.position:
        table.column(options.position, "--position")
        if not options.candidate:
            raise DeepGBMError("--position needs --candidate, the columns of what was shown there")
        _claim(table, flags, options.position, "position")

    roles = {name: role_of_flag[_implied(flag)] for name, flag in flags.items() if _implied(flag) in role_of_flag}
    arrays_called_text = [name for name in options.text if table.column(name).dtype.is_nested()]
    return roles | dict.fromkeys(arrays_called_text, LIST)


def _columns_of_flag(table: Table, options: ColumnSettings, flag: str) -> Sequence[str]:
    """The columns that a flag names. For --ignore, the name of an object or a map stands for all its fields."""
    given = getattr(options, flag.replace("-", "_"), None)  # a kind of column need not have a flag
    if given is None:
        return []
    names = [given] if isinstance(given, str) else given
    if flag != "ignore":
        return names
    columns = []
    for name in names:
        fields = [column for column in table.frame.columns if column.startswith(f"{name}.")]
        columns += fields if fields and name not in table.frame.columns else [name]
    return columns


def _implied(flag: str) -> str:
    return _IMPLIED_FLAGS.get(flag, flag)


def _claim(table: Table, flags: dict[str, str], name: str, flag: str) -> None:
    """Note in `flags` that `flag` names the column `name`.

    It is refused if the table lacks it, or if an earlier flag has given it another role.
    """
    table.column(name, f"--{flag}")
    first_flag = flags.setdefault(name, flag)
    if _implied(first_flag) != _implied(flag):
        raise _given_twice(name, first_flag, flag)


def _given_twice(name: str, first_flag: str, second_flag: str) -> DeepGBMError:
    return DeepGBMError(f"the column {name!r} is given to both --{first_flag} and --{second_flag}")


def named_entities(table: Table, options: ColumnSettings) -> list[tuple[str, ...]]:
    """The columns of each --entity. A + joins several, unless it is part of a column's name."""
    if options.entity and not options.time:
        raise DeepGBMError("--entity needs --time, to say when each row happened")
    entities = [(name,) if name in table.frame.columns else tuple(name.split("+")) for name in options.entity]
    for name in itertools.chain.from_iterable(entities):
        if table.column(name, "--entity").dtype.is_nested():
            raise DeepGBMError(f"--entity names the column {name!r}, which holds lists, not single values")
    return list(dict.fromkeys(entities))
