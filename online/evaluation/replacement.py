"""For `bootstrap --replace`: compares the new model with the one that it replaces, on the table's validation rows.

The validation rows are the latest ones, which were held out from training. A version is a saved state of a model.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from ...bootstrap.arrivals import Arrivals
from ...bootstrap.rehearsal import Rehearsal
from ...bootstrap.settings import RelatedTables, TableSettings
from ...bootstrap.tables.objects import raw_values
from ...bootstrap.tables.source import TableReader, TableSource
from ...bootstrap.tables.survey import Survey
from ...bootstrap.tables.table import Table
from ...bootstrap.trained import Trained
from ...learner.monitoring.comparison import compare
from ...learner.monitoring.key_judgement import replaced_column
from ...learner.related import Related
from ...learner.stages import restore_operators
from ...model.arrays import Array, section
from ...model.data.schema import Rows
from ...model.errors import DeepGBMError
from ...model.features.entities import entity_features_of
from ...model.losses import shared_loss
from ...model.model import Model
from ...store.models import model_of
from ...store.version import Version
from ..session import Session

log = logging.getLogger(__name__)
_COMPARED_ROWS = 20_000  # the latest. More would narrow the verdict's interval, and take longer
_VALUES_TO_RECOGNISE = 2048  # of a column that may have been renamed. More would make the match surer, and slower


def doubt_replacement(old: Version, new: Trained, source: TableSource, values: dict[str, Any], force: bool) -> str:
    """Compare the `old` model with the `new` one, which was trained on `source` with the settings in `values`.

    Returns the verdict as a sentence. If the new model is worse, it raises, or with `force` logs a warning instead.
    """
    old_model = model_of(old).decayed()
    old_schema = old_model.schema
    new_schema = new.model.schema
    if (old_schema.task, old_schema.classes) != (new_schema.task, new_schema.classes):
        return "The model that it replaces has another task or other classes, so the two are not compared."

    survey = Survey.of(TableReader(source, TableSettings.among(values), old_schema.columns), new.clock)
    pieces = _pieces_with(survey, new.held_out[-_COMPARED_ROWS:])
    try:
        table = Table.join(pieces)
        truth = table.rows(new_schema)
        table, renames = _under_old_names(table.with_present_names(old_schema), old_model)
        rows = table.rows(old_schema, labelled=False).replace(labels=truth.labels)
        if old_schema.related:
            rows = _with_related(rows, old, old_model, values)
    except DeepGBMError as error:
        return f"The model that it replaces cannot read this table, so the two are not compared: {error}."

    theirs = _old_predictions(old, old_model, rows, learns=not values.get("label_time"))
    ours = new.held_out_predictions[-_COMPARED_ROWS:]
    comparison = compare(shared_loss(old_schema, new_schema), ours, theirs, truth.labels, truth.weights)
    if not comparison:
        return "There are too few rows to compare it with the model that it replaces."
    number = old.header.version
    sentence = comparison.sentence("The new model", f"version {number}")
    for old_name, new_name in renames.items():
        sentence += f" The table's {new_name!r} is taken to be its {old_name!r}."
    if comparison.verdict != "worse":
        return sentence
    if not force:
        caveat = "The comparison favours the old one if that has already learned these rows."
        raise DeepGBMError(f"{sentence} {caveat} Nothing was changed; --force replaces it all the same")
    log.warning("%s", sentence)
    return ""


def _pieces_with(survey: Survey, numbers: Array) -> list[Table]:
    """The rows with these ascending `numbers`, counted in time order, from each piece in which the table is read."""
    pieces = []
    start = 0
    for piece in survey.in_time_order():
        stop = start + len(piece)
        pieces.append(piece.take(numbers[(numbers >= start) & (numbers < stop)] - start))
        if stop > numbers[-1]:
            break
        start = stop
    return pieces


def _with_related(rows: Rows, version: Version, model: Model, values: dict[str, Any]) -> Rows:
    """`rows` with the related features of that version's `model`, from the tables that the new model was given."""
    from ..related_tables import FreshRows  # a model without related sources loads none of their code

    schema = model.schema
    related = Session(model, version.header.version, restore_operators(schema, version.arrays)).pipeline.needed(Related)
    tables = dict(RelatedTables.among(values).related)
    used = [(source.name, tables[source.name]) for source in schema.related if source.name in tables]
    FreshRows(schema, related, is_kept=False).add(used, TableSettings.among(values))
    return related.current.look_up(rows)


def _old_predictions(version: Version, model: Model, rows: Rows, learns: bool) -> Array:
    """What the `model` of that `version` predicts for `rows`. If it `learns`, it does so after each block of them."""
    if entities := entity_features_of(model.schema, section(version.arrays, "entities")):
        rows = entities.look_up_table(rows)
    arrivals = Arrivals.prompt(rows.labels).with_labels_only_for(np.full(len(rows), learns))
    return Rehearsal(model.predict, model.learn, model.settings.online_batch_size).take(rows, arrivals)


def _under_old_names(table: Table, model: Model) -> tuple[Table, dict[str, str]]:
    """Give `table` each column of `model` that it seems to have under another name, judged by the values.

    Also returns those renames: the table's name for each, by the model's name.
    """
    frame = table.frame
    lacking = [name for name in model.schema.feature_columns if name not in frame.columns]
    unknown = [name for name in frame.columns if name not in model.schema.columns]
    renames: dict[str, str] = {}
    for new_name in unknown:
        sample = raw_values(frame.get_column(new_name).drop_nulls()[:_VALUES_TO_RECOGNISE])
        if not (len(sample) and lacking):
            continue
        if old_name := replaced_column(model, new_name, sample, lacking):
            renames[old_name] = new_name
            lacking.remove(old_name)
    copies = [frame.get_column(new_name).alias(old_name) for old_name, new_name in renames.items()]
    return replace(table, frame=frame.with_columns(copies)), renames


def what_is_lost(old: Version) -> str:
    """Tell the user how much the replaced version had learned from the stream, and how to keep that."""
    progress = old.header.progress
    learned = progress.outcomes.get("learned", 0) - progress.undone
    return (
        f"The new model knows only this table. What version {old.header.version} had learned from {learned:,} events "
        "of the stream is lost. `deepgbm columns` changes columns without losing it."
    )
