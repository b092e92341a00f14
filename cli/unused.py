"""Refuses the settings that several commands take, where they would not be used."""

from collections.abc import Collection, Iterable

from ..learner.settings import ChoiceSettings, JoinSettings
from ..model.given import Given, flag_of
from ..model.settings import ModelSettings, OnlineSettings
from ..online.records.settings import RegistrySettings, TransformSettings
from ..store.directory import VersionStore
from ..stream.settings import KafkaSettings

CLIENT_SETTINGS = [*KafkaSettings.model_fields, *RegistrySettings.model_fields]


def refuse_join_flags(given: Given, but: Collection[str]) -> None:
    """Where no labels come late. The settings in `but` have another use there."""
    if not (given.get("labels") or given.get("labels_where")):
        names = [name for name in JoinSettings.model_fields if name not in but]
        given.refuse_flags(names, "needs --labels, the topic on which the labels come")


def refuse_unused_by_model(given: Given, store: VersionStore) -> None:
    if not given.flags_among([*ChoiceSettings.model_fields, *OnlineSettings.model_fields]):
        return  # so that a large model is not read twice
    header = store.latest_model().header
    if not header.origin.schema.candidates:
        given.refuse_flags(ChoiceSettings.model_fields, "needs a model that was bootstrapped with --candidate")
    ModelSettings.parse(header.model["settings"] | OnlineSettings.own(given)).refuse_unused(given)


def refuse_shaping(given: Given, table: str, needed: Collection[str] | None = None) -> None:
    """A table is read as it is, so refuse a shared --derive, --where or --root that would have changed it.

    `needed` are the columns that matter, by default all.
    """
    names = [name for name in TransformSettings.model_fields if given.asks_for(name)]
    given.refuse_flags(names, "shapes the records of a topic, and not a table; `deepgbm capture` applies it")
    if not names:
        return
    from ..bootstrap.settings import TableSettings
    from ..bootstrap.tables.source import TableReader  # a command on topics loads no table library

    shaping = TransformSettings.among(given)
    reader = TableReader(table, TableSettings.among(given))
    columns = next(reader.pieces()).frame.columns
    way_on = "or make the table with `deepgbm capture`, which applies it"

    for name, sql in shaping.derived:
        if needed is not None and name not in needed:
            continue
        if not _has(columns, name):
            given.refuse(["derive"], f"is not applied to a table, and {table} lacks {name!r}; add the column, {way_on}")
        if not reader.captured and name in _fields_in("derive", sql, shaping.root):
            reason = f"is not applied to a table, and would change {name!r} in {table}"
            given.refuse(["derive"], f"{reason}; change the column and leave the setting out, {way_on}")
    if reader.captured:
        return  # its rows are the events that the conditions chose, without their envelopes
    for name, sql in (("where", shaping.where), ("labels_where", shaping.labels_where)):
        # A condition on fields that the table lacks is about a topic's envelopes.
        if sql and any(_has(columns, field) for field in _fields_in(name, sql, shaping.root)):
            reason = f"is not applied to a table, and would choose among the rows of {table}"
            given.refuse([name], f"{reason}; filter the table and leave the setting out, {way_on}")
    if shaping.root and _has(columns, shaping.root):
        reason = f"is not applied to a table, and {table} has its columns inside {shaping.root!r}"
        given.refuse(["root"], f"{reason}; move them to the top, {way_on}")


def _has(columns: Iterable[str], field: str) -> bool:
    """An object is spread over a column for each of its fields."""
    return any(column == field or column.startswith(f"{field}.") for column in columns)


def _fields_in(setting: str, sql: str, root: str | None) -> set[str]:
    """The fields that an expression reads, by their names both outside the root and inside it."""
    from ..online.records.expressions import Expression  # sqlglot is a slow import

    fields = {".".join(path) for path in Expression(flag_of(setting), sql).paths}
    return fields | {field.removeprefix(f"{root}.") for field in fields}
