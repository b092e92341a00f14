"""The commands that work on tables."""

import sys
from typing import IO, Any

import click
import polars as pl

from ..bootstrap.report import POSITIVES_TO_RELY_ON, Report
from ..bootstrap.settings import TableSettings
from ..bootstrap.unused import refuse_unused_by_table, refuse_unused_by_training
from ..model.data.schema import Schema
from ..model.given import Given
from ..model.losses import loss_of
from ..online.predictor import Predictor, predict_pieces, schema_of
from ..store.directory import VersionStore
from .display import Display, print_scores, printable
from .operate import operate
from .settings import OutputSettings, PredictSettings
from .unused import refuse_shaping


def bootstrap(table: str, settings: Given) -> None:
    output = OutputSettings.among(settings)
    refuse_unused_by_training(settings, table)
    refuse_shaping(settings, table)
    from ..bootstrap.api import bootstrap_observed, train_on_table

    store = VersionStore(output.out)
    if output.replace and store.stamps():
        from ..online.evaluation.replacement import doubt_replacement, what_is_lost

        values = _same_meaning(schema := store.latest_model().header.origin.schema, settings) | settings
        with Display() as display:
            trained, leads = train_on_table(table, values, display, schema)
        if leads:
            print_report(trained.report)
            click.echo(printable(doubt_replacement(old := store.latest_model(), trained, table, values)))
            click.echo(what_is_lost(old))
            operate(output.out, "bootstrap", enclosed=trained.first_version())
        return
    with Display() as display:
        report = bootstrap_observed(table, store, settings, display)
    if report.version:
        click.echo(f"Saved version {report.version} in {output.out}")
        print_report(report)


def _same_meaning(old: Schema, settings: dict[str, Any]) -> dict[str, Any]:
    """What subscribers rely on is not inferred anew: another table may have another rarer class."""
    if settings.get("task", "regression" if settings.keys() & {"loss", "exposure"} else old.task) != old.task:
        return {"id": old.id}
    loss = None if old.classes or ("exposure" in settings and not old.exposure) else loss_of(old).name
    return {"id": old.id, "task": old.task, "positive": old.classes[1] if old.task == "binary" else None, "loss": loss}


def print_report(report: Report) -> None:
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
    if (positives := report.validation_positives) is not None:
        rough = ", which is too few to rely on them" if positives < POSITIVES_TO_RELY_ON else ""
        click.echo(f"These scores rest on {positives:,} positive{'s' * (positives != 1)}{rough}.")
    if report.assumes_prompt_labels:
        click.echo("They assume that each label is known at once. If not, they are too good: give --label-time.")
    if report.awaited_rows:
        click.echo(f"{report.awaited_rows:,} rows wait for their labels, which `run --labels` will join.")


def predict(directory: str, table: str, settings: Given) -> None:
    own = PredictSettings.among(settings)
    predictor = Predictor(directory, own.version)
    schema = schema_of(predictor)
    refuse_unused_by_table(settings, table)
    refuse_shaping(settings, table, needed=[*schema.inputs, *filter(None, [schema.id])])
    frames = predict_pieces(predictor, table, TableSettings.among(settings), own.explain, own.quantiles)
    for number, frame in enumerate(frames):
        write_csv(frame, sys.stdout.buffer, header=not number)


def write_csv(frame: pl.DataFrame, file: IO[bytes], header: bool = True) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(column: pl.Series) -> pl.Series:
        if column.dtype.is_numeric():
            return column
        text = column.cast(pl.String)
        formula = text.str.contains(r"^[=+\-@\t\r]") & text.cast(pl.Float64, strict=False).is_null()
        return ("'" + text).zip_with(formula, text).alias(column.name)

    safe = pl.DataFrame([as_text(column) for column in frame.get_columns()])
    safe.columns = as_text(pl.Series(safe.columns)).to_list()
    for start in range(0, max(safe.height, 1), 100_000):
        file.write(safe.slice(start, 100_000).write_csv(include_header=header and not start).encode())
