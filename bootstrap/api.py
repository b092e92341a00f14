"""`bootstrap`: a table in, version 1 out."""

import os
import uuid
from typing import Any

import numpy as np

from ..model.errors import DeepGBMError
from ..model.schema import Rows, Schema
from ..model.settings import ModelSettings
from ..model.store import VersionStore
from ..model.version import Header, Progress, Version
from .inference import infer_schema
from .report import Observer, Report
from .settings import ColumnSettings, TableSettings
from .tables import Table, TableSource
from .training import train


def bootstrap(table: TableSource, *, label: str, out: str | os.PathLike[str], **settings: Any) -> Report:
    """Train a model on `table` and save it as version 1 in the directory `out`.

    `table` is a path, a polars frame, a list of dictionaries or a dictionary of columns. `settings` are the
    flags of `deepgbm bootstrap`, with underscores: `time="ts"`, `ignore=["email"]`, `seed=3`.
    """
    return bootstrap_observed(table, VersionStore(out), settings | {"label": label}, Observer())


def bootstrap_observed(source: TableSource, store: VersionStore, values: dict[str, Any], observer: Observer) -> Report:
    reading, columns, settings = split_settings(values)
    store.prepare_for_new_model()
    table = Table.read(source, reading)
    schema, notes = infer_schema(table, columns)
    rows = labelled_rows(table, schema)
    observer.schema(schema, notes, len(table) - len(rows))
    del table
    model, report = train(rows, schema, settings, observer)
    header = Header(
        version=1,
        parent=None,
        model_id=str(uuid.uuid4()),
        reason="bootstrap",
        scores=report.student_scores,
        progress=Progress(),
        model=model.describe(),
    )
    store.write(1, Version(header, model.state()).to_bytes())
    return report


def split_settings(values: dict[str, Any]) -> tuple[TableSettings, ColumnSettings, ModelSettings]:
    reading, columns, model = TableSettings.own(values), ColumnSettings.own(values), ModelSettings.own(values)
    if unknown := values.keys() - reading.keys() - columns.keys() - model.keys():
        raise DeepGBMError(f"there is no setting {min(unknown)!r}")
    return TableSettings.parse(reading), ColumnSettings.parse(columns), ModelSettings.parse(model)


def labelled_rows(table: Table, schema: Schema) -> Rows:
    """The rows that have a label, in time order."""
    order = table.time_order(schema.time, schema.time_format)
    rows = table.rows(schema)
    return rows[order[~np.isnan(rows.labels[order])]]
