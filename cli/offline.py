"""`deepgbm bootstrap` and `deepgbm predict`, the commands that work on a table."""

import sys
from typing import IO, Any

import click
import polars as pl

from ..bootstrap.report import POSITIVES_TO_RELY_ON, Report
from ..bootstrap.settings import RelatedTables, TableSettings
from ..bootstrap.tables.source import DerivedSource
from ..bootstrap.unused import refuse_unused_by_table, refuse_unused_by_training
from ..model.data.schema import Schema
from ..model.errors import DeepGBMError
from ..model.given import Given
from ..model.losses import loss_of
from ..online.predictor import Predictor, predict_pieces, schema_of
from ..store.directory import VersionStore
from .display import Display, print_scores, printable
from .operate import operate
from .settings import OutputSettings, PredictSettings
from .unused import derivations_for, refuse_shaping

_CSV_ROWS_AT_ONCE = 100_000  # it bounds the text that is held in memory


def bootstrap(table: str, settings: Given) -> None:
    output = OutputSettings.among(settings)
    if not output.replace:
        settings.refuse_flags(["force"], "needs --replace")
    refuse_unused_by_training(settings, table)
    refuse_shaping(settings, table)
    from ..bootstrap.api import bootstrap_observed  # only training loads torch

    store = VersionStore(output.out)
    if output.replace and store.stamps():
        _replace_model(table, store, output, settings)
        return
    with Display() as display:
        report = bootstrap_observed(table, store, settings, display)
    if report.version:
        click.echo(f"Saved version {report.version} in {output.out}")
        print_report(report)


def _replace_model(table: str, store: VersionStore, output: OutputSettings, settings: Given) -> None:
    """Train on `table`, say how the result compares with the model in `store`, and unless it is worse, put it there."""
    from ..bootstrap.api import train_on_table
    from ..online.evaluation.replacement import doubt_replacement, what_is_lost

    old_schema = store.latest_model().header.origin.schema
    _refuse_lost_sources(old_schema, settings, output.out)
    values = _same_meaning(old_schema, settings) | settings
    with Display() as display:
        trained, is_first_worker = train_on_table(table, values, display, old_schema)
    if not is_first_worker:
        return
    print_report(trained.report)
    old = store.latest_model()  # a learner may have gone on during the training
    click.echo(printable(doubt_replacement(old, trained, table, values, output.force)))
    click.echo(what_is_lost(old))
    operate(output.out, "bootstrap", enclosed=trained.first_version())


def _refuse_lost_sources(old: Schema, settings: Given, directory: str) -> None:
    """Refuse to replace a model by one without its related tables, which would be far worse for a forgotten flag."""
    given = dict(RelatedTables.among(settings).related)
    for name in (source.name for source in old.related if source.name not in given):
        raise DeepGBMError(
            f"the model uses the related table {name!r}; give --related {name}=TABLE, "
            f"or first take it out with `deepgbm columns {directory} --drop {name}`"
        )


def _same_meaning(old: Schema, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that keep the meaning of the `old` model's predictions, unless `settings` ask for another task.

    What subscribers rely on is not inferred anew: another table may have another rarer class.
    """
    implied_task = "regression" if settings.keys() & {"loss", "exposure"} else old.task
    if settings.get("task", implied_task) != old.task:
        return {"id": old.id}
    gains_exposure = "exposure" in settings and not old.exposure  # which the old loss may not suit
    return {
        "id": old.id,
        "task": old.task,
        "positive": old.classes[1] if old.task == "binary" else None,
        "loss": None if old.classes or gains_exposure else loss_of(old).name,
    }


def print_report(report: Report) -> None:
    """Print a bootstrap's scores, and what to keep in mind when reading them."""
    fit = "" if report.distillation_r2 is None else f", with R² {report.distillation_r2:.3f} after distillation"
    click.echo(f"{report.rows:,} rows; {report.trees} trees in {report.groups} groups{fit}")
    by_model = {"LightGBM teacher": report.teacher_scores, "DeepGBM student": report.student_scores}
    print_scores(f"on the latest {report.validation_rows:,} rows", by_model | {"whole model": report.model_scores})
    if report.head_rows:
        latest = ", ".join(f"{name} {value:.4f}" for name, value in report.latest_scores.items())
        click.echo(
            f"The first trees, and these scores, rest on the first {report.head_rows:,} rows (--memory-rows). "
            f"The rest were learned as a stream, with trees refitted on a sample. At the table's end: {latest}."
        )
    positives = report.validation_positives
    if positives is not None:
        noun = "positive" if positives == 1 else "positives"
        caveat = ", which is too few to rely on them" if positives < POSITIVES_TO_RELY_ON else ""
        click.echo(f"These scores rest on {positives:,} {noun}{caveat}.")
    if report.assumes_prompt_labels:
        click.echo("They assume that each label is known at once. If not, they are too good: give --label-time.")
    if report.awaited_rows:
        click.echo(f"{report.awaited_rows:,} rows wait for their labels, which `run --labels` will join.")


def predict(directory: str, table: str, settings: Given) -> None:
    asked = PredictSettings.among(settings)
    predictor = Predictor(directory, asked.version)
    schema = schema_of(predictor)
    refuse_unused_by_table(settings, table)
    refuse_shaping(settings, table)
    source = DerivedSource(table, derivations_for(schema, settings), schema.renamed_columns)
    related = RelatedTables.among(settings)
    frames = predict_pieces(predictor, source, TableSettings.among(settings), asked.explain, asked.quantiles, related)
    for number, frame in enumerate(frames):
        write_csv(frame, sys.stdout.buffer, header=number == 0)


def write_csv(frame: pl.DataFrame, file: IO[bytes], header: bool = True) -> None:
    """Write `frame` so that a spreadsheet runs none of its names or cells as a formula."""
    safe = pl.DataFrame([_without_formulas(column) for column in frame.get_columns()])
    safe.columns = _without_formulas(pl.Series(safe.columns)).to_list()
    for start in range(0, max(safe.height, 1), _CSV_ROWS_AT_ONCE):
        text = safe.slice(start, _CSV_ROWS_AT_ONCE).write_csv(include_header=header and start == 0)
        file.write(text.encode())


def _without_formulas(column: pl.Series) -> pl.Series:
    """Put an apostrophe before each text that a spreadsheet would run as a formula. A signed number is none."""
    if column.dtype.is_numeric():
        return column
    text = column.cast(pl.String)
    is_formula = text.str.contains(r"^[=+\-@\t\r]") & text.cast(pl.Float64, strict=False).is_null()
    return ("'" + text).zip_with(is_formula, text).alias(column.name)
