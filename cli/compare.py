"""`deepgbm compare`: whether the second of two sides predicts a table's labels better than the first.

A side is a model's directory, a file of predictions, or topic:NAME with published ones. What is not given as a flag,
such as the label and the task, is taken from the first side that is a model: the `known` schema.
"""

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
from ..model.data.schema import Rows, Schema
from ..model.data.values import BINARY_CLASSES
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.losses import Loss, shared_loss
from ..model.scores import score
from ..online.predictor import Predictor, predictions_of, schema_of
from .display import print_scores, printable
from .settings import CompareSettings
from .sources import TOPIC, derived_for, named_predictor, named_table, refuse_unused_by_sources


def run_comparison(names: tuple[str, str], source: str, settings: Given, as_json: bool) -> None:
    """Compare the two sides in `names` on the labelled events in `source`, and print the verdict."""
    refuse_unused_by_sources(settings, source, names)
    asked = CompareSettings.among(settings)
    models = {name: named_predictor(name) for name in names if not (name.startswith(TOPIC) or Path(name).is_file())}
    schemas = {name: schema_of(predictor) for name, predictor in models.items()}
    known = next(iter(schemas.values()), None)
    if known:
        settings.refuse_flags(["task", "positive"], "is for two topics or files, as a model has its own; leave it out")
    if set(names) == models.keys() and not source.startswith(TOPIC):
        settings.refuse_flags(["id"], "joins a topic or a file of predictions, and these are models; leave it out")
    label = asked.label or (known and known.label)
    id_column = asked.id or (known and known.id)
    if not label:
        raise DeepGBMError("--label is required to compare two topics or files")
    if not id_column and any(name.startswith(TOPIC) for name in (*names, source)):
        raise DeepGBMError("--id is required, to join a topic's records with the labels")

    raw, outcomes = named_table(source, settings, label, id_column, list(schemas.values()))
    table = derived_for(known or Schema(task="binary", label=label), raw, settings)
    table.column(label, "--label")
    order = _time_order(table, known, settings)
    table = table.take(order)
    schema = _label_schema(table, label, outcomes.default, known, settings)
    loss = shared_loss(*(schemas.get(name, schema) for name in names))
    truth = table.rows(schema).replace(labels=outcomes.labels(table, schema))

    predictions = {}
    for name in names:
        if name in models:
            its_table = table if schemas[name] is known else derived_for(schemas[name], raw.take(order), settings)
            predictions[name] = _by_model(name, models[name], its_table, schema)
        elif name.startswith(TOPIC):
            from ..stream.published import published_predictions  # only topics need the Kafka clients

            ids = raw_values(table.column(id_column or "", "--id"))
            predictions[name] = published_predictions(name.removeprefix(TOPIC), ids, schema, settings)
        else:
            predictions[name] = _in_file(name, table, order, id_column, schema, settings)
    _print_verdict(names, predictions, truth, loss, as_json)


def _time_order(table: Table, known: Schema | None, settings: Given) -> Array:
    """The positions of the rows in time order [n]. Without a time column, they are in it already."""
    asked = CompareSettings.among(settings)
    time = asked.time or (known and known.time)
    if not time:
        settings.refuse_flags(["time_format"], "needs --time, the column that it describes")
        return np.arange(len(table))
    time_format = asked.time_format or (known.time_format if known else None)
    return table.times(time, time_format).argsort(kind="stable")


def _label_schema(table: Table, label: str, default: str | None, known: Schema | None, settings: Given) -> Schema:
    """A schema without features, by which to read the labels and weights. Without a model, the task is inferred."""
    if known:
        return Schema(task=known.task, label=label, classes=known.classes, reading=known.reading, weight=known.weight)
    options = ColumnSettings.among(settings)
    task, classes, _ = infer_task(_every_label(table, label, default), options)
    if task == "binary" and classes != BINARY_CLASSES and options.positive is None:
        raise DeepGBMError(f"give --positive: are the predictions the chance of {classes[0]!r} or {classes[1]!r}?")
    return Schema(task=task, label=label, classes=classes)


def _every_label(table: Table, label: str, default: str | None) -> Table:
    """The labels from which the task is inferred. The default may be a class that no cell has."""
    if default is None:
        return table
    column = table.column(label)
    labels = pl.concat([column.cast(pl.String), pl.Series([default])])
    return replace(table, frame=labels.to_frame(), typed=table.typed and column.dtype == pl.String)


def _print_verdict(
    names: tuple[str, str], predictions: dict[str, Array], truth: Rows, loss: Loss, as_json: bool
) -> None:
    """Score both sides on the rows that both have predicted. `predictions` are [n, outputs], and NaN for the others."""
    first, second = (predictions[name] for name in names)
    comparison = compare(loss, second, first, truth.labels, truth.weights)
    if not comparison:
        raise DeepGBMError("fewer than 20 labelled events have a prediction from both; check --id and --label")
    lacks_prediction = np.isnan(first[:, 0] + second[:, 0])
    labels = np.where(lacks_prediction, np.nan, truth.labels)
    scores = {name: score(loss, predicted, labels, truth.weights) for name, predicted in predictions.items()}
    if as_json:
        click.echo(json.dumps({"verdict": comparison.verdict, **asdict(comparison), "scores": scores}, indent=2))
        return
    click.echo(printable(comparison.sentence(names[1], names[0])))
    print_scores("", scores)
    if left_out := int((lacks_prediction & ~np.isnan(truth.labels)).sum()):
        click.echo(f"{left_out:,} labelled events lack a prediction from one of the two, and are left out.")


def _by_model(name: str, predictor: Predictor, table: Table, wanted: Schema) -> Array:
    """A model's predictions [n, outputs]. It is refused unless it has the `wanted` classes."""
    if schema_of(predictor).classes != wanted.classes:
        raise DeepGBMError(f"{name} has another task or other classes than the first model")
    return predictions_of(predictor, table)


def _in_file(path: str, table: Table, order: Array, id_column: str | None, schema: Schema, given: Given) -> Array:
    """The predictions [n, outputs] for the rows of `table`, from a file such as `deepgbm predict` prints.

    They are joined by id. Without ids, the file is aligned with the table as that was before it was put in `order`.
    """
    file = read_table(path, TableSettings())
    names = [f"probability_{name}" for name in schema.classes] if schema.task == "multiclass" else ["prediction"]
    as_numbers = Schema(task="regression", label="", numeric=tuple(names))
    predictions = file.rows(as_numbers, labelled=False).numbers.astype(float)
    is_no_probability = ((predictions < 0) | (predictions > 1)).any(axis=1)
    if schema.classes and is_no_probability.any():
        raise DeepGBMError(f"row {is_no_probability.argmax() + 1:,} of {path} holds no probability")
    if id_column and id_column in file.frame.columns and id_column in table.frame.columns:
        return _joined_by_id(predictions, file.column(id_column), table.column(id_column), schema)
    given.refuse_flags(
        ["id"], f"names {id_column!r}, which {path} and the table do not both have; leave it out to join row by row"
    )
    if len(file) != len(table):
        raise DeepGBMError(f"{path} has {len(file):,} rows and the table {len(table):,}; give both an id, and --id")
    return predictions[order]


def _joined_by_id(predictions: Array, their_ids: pl.Series, wanted_ids: pl.Series, schema: Schema) -> Array:
    """For each of `wanted_ids`, the first row of `predictions` [n, outputs] that has that id, or else NaN."""
    spell = speller(schema)
    first_rows: dict[str, int] = {}
    for row, name in enumerate(map(spell, raw_values(their_ids))):
        if name:
            first_rows.setdefault(name, row)
    ending_in_nan = np.vstack([predictions, np.full(predictions.shape[1], np.nan)])
    return ending_in_nan[[first_rows.get(spell(name), -1) for name in raw_values(wanted_ids)]]
