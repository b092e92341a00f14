"""`deepgbm compare`."""

import json
from dataclasses import asdict, replace
from pathlib import Path

import click
import numpy as np
import polars as pl

from ..bootstrap.settings import ColumnSettings, TableSettings
from ..bootstrap.tables.labels import infer_task
from ..bootstrap.tables.objects import raw_values
from ..bootstrap.tables.source import read_table
from ..bootstrap.tables.table import Table
from ..learner.monitoring.comparison import compare
from ..model.arrays import Array
from ..model.data.reading import speller
from ..model.data.schema import Reading, Schema
from ..model.data.values import BINARY_CLASSES
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.losses import shared_loss
from ..model.scores import score
from ..online.predictor import Predictor, predictions_of, schema_of
from .display import print_scores, printable
from .settings import CompareSettings
from .sources import TOPIC, named_predictor, named_table, refuse_unused_by_sources


def run_comparison(names: tuple[str, str], source: str, settings: Given, as_json: bool) -> None:
    refuse_unused_by_sources(settings, source, names)
    own = CompareSettings.among(settings)
    models = {name: named_predictor(name) for name in names if not (name.startswith(TOPIC) or Path(name).is_file())}
    known = next(map(schema_of, models.values()), None)
    if known:
        settings.refuse_flags(["task", "positive"], "is for two topics or files, as a model has its own; leave it out")
    if set(names) == models.keys() and not source.startswith(TOPIC):
        settings.refuse_flags(["id"], "joins a topic or a file of predictions, and these are models; leave it out")
    label, id_column = own.label or (known and known.label), own.id or (known and known.id)
    if not label:
        raise DeepGBMError("--label is required to compare two topics or files")
    if not id_column and any(name.startswith(TOPIC) for name in (*names, source)):
        raise DeepGBMError("--id is required, to join a topic's records with the labels")
    table, outcomes = named_table(source, settings, label, id_column)
    table.column(label, "--label")
    places = np.arange(len(table))
    if time := own.time or (known and known.time):
        time_format = own.time_format or (known.time_format if known else None)
        places = table.times(time, time_format).argsort(kind="stable")
        table = table.take(places)
    else:
        settings.refuse_flags(["time_format"], "needs --time, the column that it describes")
    if known:
        task, classes, reading = known.task, known.classes, known.reading
    else:
        task, classes, _ = infer_task(_every_label(table, label, outcomes.default), ColumnSettings.among(settings))
        reading = Reading()
        if task == "binary" and classes != BINARY_CLASSES and own.positive is None:
            raise DeepGBMError(f"give --positive: are the predictions the chance of {classes[0]!r} or {classes[1]!r}?")
    schema = Schema(task=task, label=label, classes=classes, reading=reading, weight=known.weight if known else None)
    loss = shared_loss(*(schema_of(models[name]) if name in models else schema for name in names))
    truth = table.rows(schema).replace(labels=outcomes.labels(table, schema))
    by_name = {}
    for name in names:
        if name in models:
            by_name[name] = _by_model(name, models[name], table, schema)
        elif not name.startswith(TOPIC):
            by_name[name] = _in_file(name, table, places, id_column, schema, settings)
        else:
            from ..stream.published import published_predictions  # only topics need the Kafka clients

            ids = raw_values(table.column(id_column or "", "--id"))
            by_name[name] = published_predictions(name.removeprefix(TOPIC), ids, schema, settings)
    first, second = (by_name[name] for name in names)
    if not (comparison := compare(loss, second, first, truth.labels, truth.weights)):
        raise DeepGBMError("fewer than 20 labelled events have a prediction from both; check --id and --label")
    labels = np.where(np.isnan(first[:, 0] + second[:, 0]), np.nan, truth.labels)
    scores = {name: score(loss, predicted, labels, truth.weights) for name, predicted in by_name.items()}
    if as_json:
        return click.echo(json.dumps({"verdict": comparison.verdict, **asdict(comparison), "scores": scores}, indent=2))
    click.echo(printable(comparison.sentence(names[1], names[0])))
    print_scores("", scores)
    if left_out := int((np.isnan(labels) & ~np.isnan(truth.labels)).sum()):
        click.echo(f"{left_out:,} labelled events lack a prediction from one of the two, and are left out.")


def _every_label(table: Table, label: str, default: str | None) -> Table:
    """The labels from which the task is inferred. The default may be a class that no cell has."""
    if default is None:
        return table
    column = table.column(label)
    labels = pl.concat([column.cast(pl.String), pl.Series([default])])
    return replace(table, frame=labels.to_frame(), typed=table.typed and column.dtype == pl.String)


def _by_model(name: str, predictor: Predictor, table: Table, wanted: Schema) -> Array:
    if schema_of(predictor).classes != wanted.classes:
        raise DeepGBMError(f"{name} has another task or other classes than the first model")
    return predictions_of(predictor, table)


def _in_file(path: str, table: Table, places: Array, id_column: str | None, schema: Schema, given: Given) -> Array:
    """As `deepgbm predict` prints them. Without ids, its rows are those of the table before it took `places`."""
    file = read_table(path, TableSettings())
    names = [f"probability_{name}" for name in schema.classes] if schema.task == "multiclass" else ["prediction"]
    found = file.rows(Schema(task="regression", label="", numeric=tuple(names)), labelled=False).numbers.astype(float)
    if schema.classes and (wrong := (np.abs(found - 0.5) > 0.5).any(axis=1)).any():
        raise DeepGBMError(f"row {wrong.argmax() + 1:,} of {path} holds no probability")
    if id_column and id_column in file.frame.columns and id_column in table.frame.columns:
        theirs, ours = (list(map(speller(schema), raw_values(own.column(id_column)))) for own in (file, table))
        rows = {name: row for row, name in reversed(list(enumerate(theirs))) if name}
        return np.vstack([found, np.full(len(names), np.nan)])[[rows.get(name, -1) for name in ours]]
    given.refuse_flags(
        ["id"], f"names {id_column!r}, which {path} and the table do not both have; leave it out to join row by row"
    )
    if len(file) != len(table):
        raise DeepGBMError(f"{path} has {len(file):,} rows and the table {len(table):,}; give both an id, and --id")
    return found[places]
