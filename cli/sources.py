"""The models and tables that `compare` and `evaluate` are given by name."""

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.source import TableReader
from ..bootstrap.tables.table import Table
from ..bootstrap.unused import refuse_unused_by_table
from ..learner.settings import JoinSettings
from ..model.data.derivations import sources_of
from ..model.data.schema import Schema
from ..model.given import Given
from ..online.evaluation.outcomes import Outcomes
from ..online.predictor import Predictor
from ..online.records.settings import RegistrySettings
from .display import Display
from .unused import CLIENT_SETTINGS, derivations_for, refuse_join_flags, refuse_shaping

TOPIC = "topic:"


def named_predictor(name: str) -> Predictor:
    """The model in DIRECTORY, or DIRECTORY@VERSION unless a directory has that very name."""
    versioned = re.fullmatch(r"(?s)(.+)@(\d{1,9})", name)
    if versioned and not Path(name).exists():
        return Predictor(versioned[1], int(versioned[2]))
    return Predictor(name)


def refuse_unused_by_sources(given: Given, source: str, others: Iterable[str] = ()) -> None:
    """Refuse the flags for topics if none is read, and those for files if `source` is a topic.

    `source` has the labelled events, and the `others` have predictions.
    """
    if any(name.startswith(TOPIC) for name in (source, *others)):
        RegistrySettings.among(given).refuse_unused(given)
    else:
        given.refuse_flags(CLIENT_SETTINGS, f"is for reading {TOPIC}NAME, and {source} is a table; leave it out")
    if source.startswith(TOPIC):
        given.refuse_flags(TableSettings.OF_DELIMITED_FILES, f"is for a CSV or TSV file, not {source}; leave it out")
        refuse_join_flags(given, but=["default_label", "lateness"])
        return
    joining = [name for name in ("labels", *JoinSettings.model_fields) if name != "default_label"]
    given.refuse_flags(joining, f"is for joining the labels of {TOPIC}NAME, and {source} has its own; leave it out")
    refuse_unused_by_table(given, source)
    refuse_shaping(given, source)


def named_table(
    source: str, given: Given, label: str, id_column: str | None, schemas: Sequence[Schema]
) -> tuple[Table, Outcomes]:
    """The labelled events in a file, or in topic:NAME, for the models of `schemas`, and what an empty label means."""
    if not source.startswith(TOPIC):
        return _read(source, given)
    from .topics import capture_counting

    with tempfile.TemporaryDirectory() as folder, Display() as display:
        out = Path(folder, "events.parquet")
        capturing = {"events": source.removeprefix(TOPIC), "out": out, "label": label, "id": id_column}
        if schemas:
            capturing["derive"] = _derived_in_capture(given, schemas, [label, id_column])
        capture_counting(given | capturing, display)
        return _read(out, given)


def _derived_in_capture(given: Given, schemas: Sequence[Schema], joined_by: list[str | None]) -> list[str]:
    """The NAME=SQL to apply while a topic is captured for the models of `schemas`, while its envelopes can be read.

    If the models differ, or have renamed columns, only what the join needs. Each derives the rest from the table.
    """
    first, *others = (derivations_for(schema, given) for schema in schemas)
    is_late = given.get("labels") or given.get("labels_where")
    usable = [derivation for derivation in first if is_late or not derivation.of_late_labels]
    if any(other != first for other in others) or any(schema.derived and schema.former_names for schema in schemas):
        needed = sources_of(joined_by, first)
        usable = [derivation for derivation in usable if derivation.name in needed]
    return list(map(str, usable))


def derived_for(schema: Schema, table: Table, given: Given) -> Table:
    """`table` with the columns that the model of `schema` derives, and those that --derive adds."""
    return table.with_derived(derivations_for(schema, given), schema.renamed_columns)


def _read(path: str | Path, given: Given) -> tuple[Table, Outcomes]:
    """The whole table in a file, and what its empty labels mean."""
    reader = TableReader(path, TableSettings.among(given))
    outcomes = Outcomes(JoinSettings.among(given).default_label, reader.captured)
    return Table.join(list(reader.pieces())), outcomes
