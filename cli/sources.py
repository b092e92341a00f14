"""The models and tables that `compare` and `evaluate` are given by name."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ..bootstrap.settings import TableSettings
from ..bootstrap.tables.source import TableReader
from ..bootstrap.tables.table import Table
from ..bootstrap.unused import refuse_unused_by_table
from ..learner.settings import JoinSettings
from ..model.given import Given
from ..online.evaluation.outcomes import Outcomes
from ..online.predictor import Predictor
from ..online.records.settings import RegistrySettings
from .display import Display
from .unused import CLIENT_SETTINGS, refuse_join_flags, refuse_shaping

TOPIC = "topic:"


def named_predictor(name: str) -> Predictor:
    versioned = re.fullmatch(r"(?s)(.+)@(\d{1,9})", name)
    return Predictor(versioned[1], int(versioned[2])) if versioned and not Path(name).exists() else Predictor(name)


def refuse_unused_by_sources(given: Given, source: str, others: Iterable[str] = ()) -> None:
    """`source` has the labelled events, and the `others` have predictions."""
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


def named_table(source: str, given: Given, label: str, id_column: str | None) -> tuple[Table, Outcomes]:
    if not source.startswith(TOPIC):
        return _read(source, given)
    from .topics import capture_counting

    with tempfile.TemporaryDirectory() as folder, Display() as display:
        out = Path(folder, "events.parquet")
        capturing = {"events": source.removeprefix(TOPIC), "out": out, "label": label, "id": id_column}
        capture_counting(given | capturing, display)
        return _read(out, given)


def _read(path: str | Path, given: Given) -> tuple[Table, Outcomes]:
    reader = TableReader(path, TableSettings.among(given))
    outcomes = Outcomes(JoinSettings.among(given).default_label, reader.captured)
    return Table.join(list(reader.pieces())), outcomes
