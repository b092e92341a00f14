"""`deepgbm compare`."""

import json
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from ..bootstrap.settings import ColumnSettings
from ..bootstrap.tables.labels import infer_task
from ..bootstrap.tables.objects import raw_values
from ..bootstrap.tables.table import Table
from ..learner.monitoring.comparison import compare
from ..model.arrays import Array
from ..model.data.schema import Reading, Schema
from ..model.data.values import BINARY_CLASSES
from ..model.errors import DeepGBMError
from ..model.losses import shared_loss
from ..model.scores import score
from ..online.predictor import Predictor, predictions_of, schema_of
from .display import print_scores, printable
from .settings import CompareSettings
from .sources import TOPIC, named_predictor, named_table


def run_comparison(names: tuple[str, str], source: str, settings: dict[str, Any], as_json: bool) -> None:
    own = CompareSettings.among(settings)
    models = {name: named_predictor(name) for name in names if not name.startswith(TOPIC)}
    known = next(map(schema_of, models.values()), None)
    label, id_column = own.label or (known and known.label), own.id or (known and known.id)
    if not label:
        raise DeepGBMError("--label is required to compare two topics")
    if not id_column and any(name.startswith(TOPIC) for name in (*names, source)):
        raise DeepGBMError("--id is required, to join a topic's records with the labels")
    table = named_table(source, settings | {"label": label, "id": id_column})
    table.column(label, "--label")
    if time := own.time or (known and known.time):
        table = table.take(np.argsort(table.times(time, known.time_format if known else None), kind="stable"))
    if known:
        task, classes, reading = known.task, known.classes, known.reading
    else:
        (task, classes, _), reading = infer_task(table, ColumnSettings.among(settings)), Reading()
        if task == "binary" and classes != BINARY_CLASSES and own.positive is None:
            raise DeepGBMError(f"give --positive: are the predictions the chance of {classes[0]!r} or {classes[1]!r}?")
    schema = Schema(task=task, label=label, classes=classes, reading=reading, weight=known.weight if known else None)
    loss = shared_loss(*(schema_of(models[name]) if name in models else schema for name in names))
    truth, by_name = table.rows(schema), {}
    for name in names:
        if name in models:
            by_name[name] = _by_model(name, models[name], table, schema)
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


def _by_model(name: str, predictor: Predictor, table: Table, wanted: Schema) -> Array:
    if schema_of(predictor).classes != wanted.classes:
        raise DeepGBMError(f"{name} has another task or other classes than the first model")
    return predictions_of(predictor, table)
