"""Refuses the settings that several commands take, where they would not be used.

A flag that would have no effect is always refused. A setting from a file or a variable may be meant for another
command, so it is refused only where the result would be wrong without it.
"""

from collections.abc import Collection, Iterable

from ..learner.settings import ChoiceSettings, JoinSettings
from ..model.data.derivations import Derivations, combined, declared
from ..model.data.schema import Schema
from ..model.given import Given, flag_of
from ..model.settings import ModelSettings, OnlineSettings
from ..online.records.settings import RegistrySettings, TransformSettings
from ..store.directory import VersionStore
from ..stream.settings import KafkaSettings

CLIENT_SETTINGS = [*KafkaSettings.model_fields, *RegistrySettings.model_fields]
_WAY_ON = "or make the table with `deepgbm capture`, which applies it"


def refuse_join_flags(given: Given, but: Collection[str]) -> None:
    """Refuse the flags of the join if no labels come late. The settings in `but` have another use then."""
    if not (given.get("labels") or given.get("labels_where")):
        names = [name for name in JoinSettings.model_fields if name not in but]
        given.refuse_flags(names, "needs --labels, the topic on which the labels come")


def refuse_unused_by_model(given: Given, store: VersionStore) -> None:
    """Refuse what the latest model in `store` has no use for, and a --derive that contradicts its own."""
    depend_on_model = given.flags_among([*ChoiceSettings.model_fields, *OnlineSettings.model_fields])
    if not (depend_on_model or given.asks_for("derive")):
        return  # so that a large model is not read twice
    header = store.latest_model().header
    schema = header.origin.schema
    derivations_for(schema, given)
    if not schema.candidates:
        given.refuse_flags(ChoiceSettings.model_fields, "needs a model that was bootstrapped with --candidate")
    ModelSettings.among(header.model["settings"] | OnlineSettings.values_among(given)).refuse_unused(given)


def derivations_for(schema: Schema, given: Given) -> Derivations:
    """The model's derivations, and those that --derive adds. One that contradicts the model is refused."""
    shaping = TransformSettings.among(given)
    return combined(schema.derived, declared(shaping.derive, shaping.root, schema.label))


def refuse_shaping(given: Given, table: str) -> None:
    """Refuse --where, --labels-where and --root, which are for topics. Shared ones only if they bear on `table`."""
    names = [name for name in TransformSettings.OF_TOPICS if given.asks_for(name)]
    given.refuse_flags(names, "shapes the records of a topic, and not a table; `deepgbm capture` applies it")
    if not names:
        return
    from ..bootstrap.settings import TableSettings
    from ..bootstrap.tables.source import TableReader  # a command on topics loads no table library

    shaping = TransformSettings.among(given)
    reader = TableReader(table, TableSettings.among(given))
    if reader.captured:
        return  # its rows are the events that the conditions chose, without their envelopes
    columns = next(reader.pieces()).frame.columns
    for name, sql in (("where", shaping.where), ("labels_where", shaping.labels_where)):
        # A condition on fields that the table lacks is about a topic's envelopes.
        if sql and any(_has(columns, field) for field in _fields_in(name, sql, shaping.root)):
            reason = f"is not applied to a table, and would choose among the rows of {table}"
            given.refuse([name], f"{reason}; filter the table and leave the setting out, {_WAY_ON}")
    if shaping.root and _has(columns, shaping.root):
        reason = f"is not applied to a table, and {table} has its columns inside {shaping.root!r}"
        given.refuse(["root"], f"{reason}; move them to the top, {_WAY_ON}")


def _has(columns: Iterable[str], field: str) -> bool:
    """Whether `field` is a column, or an object that is spread over columns with dotted names."""
    return any(column == field or column.startswith(f"{field}.") for column in columns)


def _fields_in(setting: str, sql: str, root: str | None) -> set[str]:
    """The fields that an expression reads, by their names both outside the root and inside it."""
    from ..model.data.expressions import Expression  # sqlglot is a slow import

    fields = {".".join(path) for path in Expression(flag_of(setting), sql).paths}
    return fields | {field.removeprefix(f"{root}.") for field in fields}
