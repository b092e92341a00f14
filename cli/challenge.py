"""`deepgbm replace`, and `deepgbm compare` without a table: a challenger against the model in place."""

import json
import logging
import time
from dataclasses import asdict

import click

from ..learner.monitoring.status import latest_progress
from ..model.errors import DeepGBMError
from ..online.challenger import as_newcomer, check_same_job, compare_in_shadow, records_ahead
from ..store.directory import VersionStore
from ..store.lease import Lease
from ..store.version import Progress, Version
from .display import printable
from .operate import operate

log = logging.getLogger(__name__)
_CATCH_UP_SECONDS = 15.0  # for a running learner to report that it has passed the challenger: a few of its notes
_POLL_SECONDS = 0.25
_NOTHING_SHARED = "there is nothing to compare on, since {} and {} have settled fewer than 20 of the same events"


def compare_learners(directory: str, new_directory: str, as_json: bool) -> None:
    """Say how the two models have done on the events that both have settled."""
    champion, challenger = _champion_and_challenger(directory, new_directory)
    comparison = compare_in_shadow(champion, challenger)
    if not comparison:
        way_on = "run both on the same topics, or give a table"
        raise DeepGBMError(f"{_NOTHING_SHARED.format(directory, new_directory)}; {way_on}")
    if as_json:
        click.echo(json.dumps({"verdict": comparison.verdict, **asdict(comparison)}, indent=2))
    else:
        click.echo(printable(comparison.sentence(new_directory, directory)))


def replace_model(directory: str, new_directory: str, force: bool) -> None:
    """Make the challenger's model the next version in `directory`, unless it is worse or has read further."""
    champion, challenger = _champion_and_challenger(directory, new_directory)
    comparison = compare_in_shadow(champion, challenger)
    if not comparison:
        click.echo(printable(f"Unchecked: {_NOTHING_SHARED.format(directory, new_directory)}."))
    elif comparison.verdict == "worse":
        _refuse_unless(force, comparison.sentence(new_directory, directory))
    else:
        click.echo(printable(comparison.sentence(new_directory, directory)))

    theirs = challenger.header.progress
    ours = _progress_once_past(VersionStore(directory), theirs)
    if ahead := records_ahead(theirs, ours):
        _refuse_unless(
            force,
            f"{new_directory} has read {ahead:,} records that {directory} has not, and would learn them twice. "
            f"Let the learner of {directory} catch up first.",
        )
    operate(directory, "replace", enclosed=as_newcomer(challenger))
    if theirs.erasures < ours.erasures:
        log.warning("%s has had fewer erasures; if it knows those keys, `forget` them again", new_directory)
    if behind := records_ahead(ours, theirs):
        taken = f"Version {challenger.header.version} of {new_directory}"
        click.echo(printable(f"{taken} was {behind:,} records behind. Only the replaced model has learned from those."))


def _champion_and_challenger(directory: str, new_directory: str) -> tuple[Version, Version]:
    """The latest version in `directory`, and the latest in `new_directory` that has passed the guard's check."""
    champion = VersionStore(directory).latest()
    store = VersionStore(new_directory)
    challenger = store.latest()
    if (challenger.header.model_id, challenger.header.time) == (champion.header.model_id, champion.header.time):
        raise DeepGBMError(f"{directory} and {new_directory} hold the same version of one model")
    if challenger.header.last_promoted != challenger.header.version:
        challenger = store.read(challenger.header.last_promoted)
    check_same_job(champion.header.origin.schema, challenger.header.origin.schema)
    return champion, challenger


def _progress_once_past(store: VersionStore, other: Progress) -> Progress:
    """The progress in `store`. A learner that runs there gets some seconds to have read all that `other` has."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    progress = latest_progress(store)
    while records_ahead(other, progress) and Lease(store, 0).holders_note() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        progress = latest_progress(store)
    return progress


def _refuse_unless(force: bool, objection: str) -> None:
    if not force:
        raise DeepGBMError(f"{objection} Nothing was changed; --force replaces it all the same")
    log.warning("%s", objection)
