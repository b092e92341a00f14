"""Sets a new bootstrap against the model that it is to replace."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ...bootstrap.encoding import blocks
from ...bootstrap.settings import TableSettings
from ...bootstrap.tables.objects import raw_values
from ...bootstrap.tables.source import TableReader, TableSource
from ...bootstrap.tables.survey import Survey
from ...bootstrap.tables.table import Table
from ...bootstrap.training import Trained
from ...learner.monitoring.comparison import compare
from ...learner.monitoring.key_judgement import replaced_column
from ...model.arrays import section
from ...model.errors import DeepGBMError
from ...model.features.entities import entity_features_of
from ...model.losses import shared_loss
from ...model.model import Model
from ...store.models import model_of
from ...store.version import Version

log = logging.getLogger(__name__)
_MOST_ROWS = 20_000


def doubt_replacement(old: Version, new: Trained, source: TableSource, values: dict[str, Any]) -> str:
    """Both meet the table's validation rows, and learn each block of them after predicting it. It warns, or else
    returns the verdict."""
    model, numbers = model_of(old).decayed(), new.held_out[-_MOST_ROWS:]
    schema, pieces, first = model.schema, [], 0
    if (schema.task, schema.classes) != (new.model.schema.task, new.model.schema.classes):
        return "The model that it replaces has another task or other classes, so the two are not compared."
    survey = Survey.of(TableReader(source, TableSettings.among(values), schema.columns), new.clock)
    for piece in survey.in_time_order():
        pieces.append(piece.take(numbers[(numbers >= first) & (numbers < first + len(piece))] - first))
        if (first := first + len(piece)) > numbers[-1]:
            break
    try:
        truth = (table := Table.join(pieces)).rows(new.model.schema)
        table, renames = _under_old_names(table.with_present_names(schema), model)
        rows = table.rows(schema, labelled=False).replace(labels=truth.labels)
    except DeepGBMError as error:
        return f"The model that it replaces cannot read this table, so the two are not compared: {error}."
    entities, predictions = entity_features_of(schema, section(old.arrays, "entities")), []
    rows = entities.recall_table(rows) if entities else rows
    for span in blocks(len(rows), model.settings.online_batch_size):
        predictions.append((logged := model.predict(rows[span])).predictions)
        if not values.get("label_time"):
            model.learn(logged)
    ours = new.held_out_predictions[-_MOST_ROWS:]
    if not (
        comparison := compare(
            shared_loss(schema, new.model.schema), ours, np.concatenate(predictions), truth.labels, truth.weights
        )
    ):
        return "There are too few rows to compare it with the model that it replaces."
    number = old.header.version
    sentence = comparison.sentence("The new model", f"the replaced version {number}")
    sentence += "".join(f" The table's {new!r} is taken to be its {old!r}." for old, new in renames.items())
    if comparison.verdict != "worse":
        return sentence
    log.warning("%s Unless the old one had already learned these rows, `deepgbm rollback` to %d.", sentence, number)
    return ""


def _under_old_names(table: Table, model: Model) -> tuple[Table, dict[str, str]]:
    """Also the table's name for each column of `model` that it lacks, and seems to have renamed."""
    frame, renames = table.frame, dict[str, str]()
    lacking = [name for name in model.schema.feature_columns if name not in frame.columns]
    for name in (name for name in frame.columns if name not in model.schema.columns):
        given, left = raw_values(frame.get_column(name).drop_nulls()[:2048]), [n for n in lacking if n not in renames]
        if len(given) and left and (old := replaced_column(model, name, given, left)):
            renames[old] = name
    return replace(
        table, frame=frame.with_columns(frame.get_column(new).alias(old) for old, new in renames.items())
    ), renames


def what_is_lost(old: Version) -> str:
    learned = old.header.progress.outcomes.get("learned", 0) - old.header.progress.undone
    return (
        f"The new model knows only this table. What version {old.header.version} had learned from {learned:,} events "
        "of the stream is lost. `deepgbm rollback` brings it back while that version is kept, "
        "and `deepgbm columns` changes columns without losing it."
    )
