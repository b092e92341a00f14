"""`deepgbm evaluate`: what a model would have gained, had it made the choices in a log."""

import json

import click
import polars as pl

from ..bootstrap.tables.table import Table
from ..learner.settings import ChoiceSettings
from ..model.data import choices
from ..model.given import Given
from ..model.threads import one_blas_thread
from ..online.evaluation.derived_logs import with_derived_requests
from ..online.evaluation.logged_choices import evaluate
from ..online.evaluation.off_policy import Estimate, Evaluation
from ..online.evaluation.settings import EvaluateSettings
from ..online.predictor import session_of
from .display import print_table
from .sources import named_predictor, named_table, refuse_unused_by_sources
from .unused import derivations_for


def run_evaluation(name: str, source: str, settings: Given, as_json: bool) -> None:
    """Evaluate the model `name` on the log in `source`, a table or topic:NAME, and print the estimates."""
    refuse_unused_by_sources(settings, source)
    choosing = ChoiceSettings.among(settings)
    evaluating = EvaluateSettings.among(settings)
    session = session_of(named_predictor(name))
    schema = session.schema
    log, outcomes = named_table(source, settings, schema.label, schema.id, [schema])
    derivations = derivations_for(schema, settings)
    log = with_derived_requests(log, schema, derivations).with_derived(derivations, schema.renamed_columns)
    with one_blas_thread():
        evaluation = evaluate(session, log, choosing, evaluating, outcomes)
    if as_json:
        _print_json(evaluation)
        return
    _print_estimates(name, evaluation)
    if evaluation.cannot_tell:
        click.echo(f"This log cannot tell: {evaluation.cannot_tell}.")
        return
    click.echo(f"The effective sample size is {evaluation.effective_sample_size:,.0f}.")
    if _has_choices_before(log, session.version):
        click.echo(f"If version {session.version} has learned these outcomes, its gain is overstated.")


def _print_json(evaluation: Evaluation) -> None:
    fields = {}
    for name, value in vars(evaluation).items():
        fields[name] = value._asdict() if isinstance(value, Estimate) else value
    click.echo(json.dumps(fields, indent=2))


def _print_estimates(model_name: str, evaluation: Evaluation) -> None:
    estimates = {
        "as logged": evaluation.logged,
        f"{model_name}, self-normalised": evaluation.self_normalised,
        f"{model_name}, doubly robust": evaluation.doubly_robust,
    }
    rows = [[f"{evaluation.requests:,} requests", "gain for each", "95% interval"]]
    for title, estimate in estimates.items():
        if estimate:
            rows.append([title, f"{estimate.gain:.4g}", f"{estimate.low:.4g} to {estimate.high:.4g}"])
    print_table(rows)


def _has_choices_before(log: Table, version: int) -> bool:
    """Whether the log says that an earlier version of the model made some of its choices."""
    versions = log.frame.get_column(choices.MODEL_VERSION, default=pl.Series([], dtype=pl.Int64))
    return (versions.cast(pl.Int64, strict=False) < version).any()
