"""Which derived columns a new model gets, and what they mean for the roles of the table's other columns.

A derivation is one `--derive NAME=SQL`, and its sources are the fields that it reads. A role is what a column is used
as, such as numeric or ignored. A capture is a table that `deepgbm capture` has made of a topic.
"""

from typing import Any

from msgspec.structs import replace

from ..model.data.derivations import (
    Derivations,
    declared,
    derived_from,
    refuse_contradictions,
    refuse_rooted_rereads,
    sources_of,
    with_late_label,
)
from ..model.data.schema import Schema
from ..model.errors import DeepGBMError
from .settings import ColumnSettings
from .tables.source import TableReader
from .tables.table import Table

LEAK_NOTE = "the label is derived from it; --numeric or --categorical overrides"


def derivations_to_save(reader: TableReader, values: dict[str, Any], replaced: Schema | None) -> Derivations:
    """Those that a capture has applied, and then those of --derive. Without that setting, the `replaced` model's."""
    columns = ColumnSettings.among(values)
    added = declared(columns.derive, values.get("root"), columns.label)
    refuse_rooted_rereads(added)
    refuse_contradictions(reader.already_derived, added, "the table")
    if replaced and "derive" not in values:
        added = replaced.derived
    if reader.captured and reader.captured.late:
        added = with_late_label(added, columns.label)
    applied_names = {derivation.name for derivation in reader.already_derived}
    not_yet_applied = [derivation for derivation in added if derivation.name not in applied_names]
    return (*reader.already_derived, *not_yet_applied)


def refuse_lacking_sources(sample: Table, derivations: Derivations) -> None:
    """Refuse a derived column that could not be computed, or is empty, as the table lacks a field that it reads."""
    for derivation in derivations:
        cells = sample.frame.get_column(derivation.name, default=None)
        has_values = cells is not None and cells.count() > 0
        if not (has_values or derivation.of_late_labels):
            for source in derivation.sources:
                sample.column(source, f"--derive {derivation.name}")


def leaking_columns(sample: Table, columns: ColumnSettings, derivations: Derivations) -> list[str]:
    """The columns that the label is computed from, but for those that the user has given a role."""
    of_rows = tuple(derivation for derivation in derivations if not derivation.of_late_labels)
    in_entities = {name for entity in columns.entity for name in entity.split("+")}
    sources = sources_of([columns.label], of_rows).difference(columns.names, in_entities)
    return [name for name in sample.frame.columns if name in sources]


def with_derivations(schema: Schema, derivations: Derivations) -> Schema:
    """`schema` with `derivations` saved. A feature that is derived from a candidate's column is the candidate's too."""
    if schema.position:
        for name in derived_from([schema.position], derivations):
            if name in schema.feature_columns and name != schema.position:
                raise DeepGBMError(
                    f"--derive {name} reads {schema.position!r}, the column of --position, which a request does not "
                    "have yet; leave it out"
                )
    of_candidates = [name for name in derived_from(schema.candidates, derivations) if name in schema.feature_columns]
    candidates = tuple(dict.fromkeys((*schema.candidates, *of_candidates)))
    return replace(schema, derived=derivations, candidates=candidates)
