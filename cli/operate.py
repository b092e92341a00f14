"""The commands that change a model, through its learner if one is running."""

import shlex

import click

from ..learner.monitoring.status import latest_progress
from ..model.errors import DeepGBMError
from ..online.column_request import column_change
from ..online.requests import submit
from ..store.directory import VersionStore
from ..store.models import model_of
from ..store.requests import WITH_NEW_MODEL, Action, Subject, new_request
from .display import print_table

_HAS_NEW_MODEL = "it has the new model, nothing is pinned, and the stream keeps its position"
_RESULTS: dict[Action, str] = {
    "rollback": "it has the model of version {}",
    "pin": "version {} makes the predictions, and learning goes on behind it",
    "unpin": "the learning model makes the predictions",
    "pause": "events are predicted and not learned",
    "resume": "events are learned",
    "bootstrap": _HAS_NEW_MODEL,
    "replace": _HAS_NEW_MODEL,
    "columns": "it has the new columns",
}


def operate(directory: str, action: Action, version: int = 0, enclosed: Subject = None) -> None:
    """Have `action` carried out on the model, and print the result. `enclosed` is a new model or a column change."""
    header = submit(VersionStore(directory), new_request(action, version), enclosed)
    if header.reason == "refused":
        raise DeepGBMError(f"the learner refused the request to {action}; its log says why")
    click.echo(f"Saved version {header.version} in {directory}: {_RESULTS[action].format(version)}")
    if action in WITH_NEW_MODEL:
        click.echo(f"`deepgbm rollback {shlex.quote(directory)} {header.parent}` undoes it.")


def change_columns(
    directory: str,
    add: tuple[str, ...],
    rename: tuple[str, ...],
    drop: tuple[str, ...],
    related: dict[str, tuple[str, ...]],
) -> None:
    """Carry out the flags of `deepgbm columns`, and print what became of each column."""
    renames = []
    for text in rename:
        old, equals, new = text.partition("=")
        if not equals:
            raise DeepGBMError(f"--rename takes OLD=NEW, and not {text!r}")
        renames.append((old, new))
    store = VersionStore(directory)
    change = column_change(add, renames, drop, related, model_of(store.latest_model()), latest_progress(store))
    operate(directory, "columns", enclosed=change)
    rows = [(new, f"was {old}, which is still read") for old, new in change.rename]
    rows += [(name, "dropped") for name in drop]
    rows += [(name, f"added as {role}") for name, role in change.add]
    for source in change.related:
        rows += [(feature.name, f"added from {source.name}") for feature in source.features]
    print_table(rows)
