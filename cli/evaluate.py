"""`deepgbm evaluate`."""

import json

import click
import polars as pl

from ..learner.settings import ChoiceSettings
from ..model.data import choices
from ..model.given import Given
from ..model.threads import one_blas_thread
from ..online.evaluation.logged_choices import evaluate
from ..online.evaluation.off_policy import Estimate
from ..online.evaluation.settings import EvaluateSettings
from ..online.predictor import session_of
from .display import print_table
from .sources import named_predictor, named_table, refuse_unused_by_sources


def run_evaluation(name: str, source: str, settings: Given, as_json: bool) -> None:
    refuse_unused_by_sources(settings, source)
    choosing = ChoiceSettings.among(settings)
    evaluating = EvaluateSettings.among(settings)
    session = session_of(named_predictor(name))
    log, outcomes = named_table(source, settings, session.schema.label, session.schema.id)
    with one_blas_thread():
        found = evaluate(session, log, choosing, evaluating, outcomes)
    if as_json:
        fields = {name: own._asdict() if isinstance(own, Estimate) else own for name, own in vars(found).items()}
        return click.echo(json.dumps(fields, indent=2))
    estimates = {
        "as logged": found.logged,
        f"{name}, self-normalised": found.self_normalised,
        f"{name}, doubly robust": found.doubly_robust,
    }
    rows = [[title, f"{e.gain:.4g}", f"{e.low:.4g} to {e.high:.4g}"] for title, e in estimates.items() if e]
    print_table([[f"{found.requests:,} requests", "gain for each", "95% interval"], *rows])
    if found.cannot_tell:
        return click.echo(f"This log cannot tell: {found.cannot_tell}.")
    click.echo(f"The effective sample size is {found.effective_sample_size:,.0f}.")
    versions = log.frame.get_column(choices.MODEL_VERSION, default=pl.Series([], dtype=pl.Int64))
    if (versions.cast(pl.Int64, strict=False) < session.version).any():
        click.echo(f"If version {session.version} has learned these outcomes, its gain is overstated.")
