"""`bootstrap`: a table in, version 1 out."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from ..model.data.schema import Rows, Schema
from ..model.data.values import id_hashes
from ..model.errors import DeepGBMError
from ..model.settings import ModelSettings, Settings
from ..model.store.directory import VersionStore
from .arrivals import Arrivals
from .keys import with_keys
from .report import Observer, Report
from .settings import ColumnSettings, DeviceSettings, TableSettings
from .tables.inference import infer_schema, named_keys
from .tables.table import Table, TableSource
from .training import Trained, train
from .workers import join_workers

SETTINGS = (TableSettings, ColumnSettings, DeviceSettings, ModelSettings)


def bootstrap(table: TableSource, *, label: str, out: str | os.PathLike[str], **settings: Any) -> Report:
    """Train a model on `table` and save it as version 1 in the directory `out`.

    `table` is a path, a polars frame, a list of dictionaries or a dictionary of columns. `settings` are the
    flags of `deepgbm bootstrap`, with underscores: `time="ts"`, `ignore=["email"]`, `seed=3`.
    """
    Settings.refuse_unknown(settings, *SETTINGS)
    return bootstrap_observed(table, VersionStore(out), settings | {"label": label}, Observer())


def bootstrap_observed(source: TableSource, store: VersionStore, values: dict[str, Any], observer: Observer) -> Report:
    if store.stamps():
        raise DeepGBMError(
            f"{store.directory} already holds a model; give another --out, "
            "or make its next version with `deepgbm bootstrap --replace`"
        )
    with store.doing("write to"):
        store.folder.check_writable()  # now, rather than after training
    trained, leads = train_on_table(source, values, observer)
    if not leads:
        return trained.report
    store.write(trained.first_version())
    return replace(trained.report, version=1)


def train_on_table(source: TableSource, values: dict[str, Any], observer: Observer) -> tuple[Trained, bool]:
    """Also says whether this is the worker that saves the model."""
    columns, settings = ColumnSettings.among(values), ModelSettings.among(values)
    with join_workers(DeviceSettings.among(values).device) as workers:
        observer = Observer() if workers.rank else observer
        table = Table.read(source, TableSettings.among(values))
        schema, notes = infer_schema(table, columns)
        rows, arrivals = _in_time_order(table, schema, columns)
        schema = with_keys(schema, rows, arrivals, named_keys(table, columns), settings)
        del table
        observer.schema(schema, notes, int(np.isnan(rows.labels).sum()))
        return train(rows, schema, settings, observer, workers, arrivals), not workers.rank


def _in_time_order(table: Table, schema: Schema, columns: ColumnSettings) -> tuple[Rows, Arrivals | None]:
    if not (clock := columns.clock):
        return table.rows(schema), None
    times, rows = table.times(clock[0], schema.time_format, clock[1]), table.rows(schema)
    if schema.time:
        rows = rows.replace(times=times if clock[0] == schema.time else table.times(schema.time, schema.time_format))
    order = np.argsort(times, kind="stable")
    if not columns.label_time:
        return rows[order], None
    label_times = table.times(columns.label_time, schema.time_format, "--label-time")[order]
    ids = id_hashes(table.column(schema.id).to_list())[order] if schema.id else None
    arrivals, labels = Arrivals.late(rows.labels[order], times[order], label_times, ids)
    return rows[order].replace(labels=labels), arrivals
