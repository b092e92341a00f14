"""The commands that change a model, through its learner if one is running."""

import click

from ..learner.monitoring.status import latest_progress
from ..model.errors import DeepGBMError
from ..online.column_request import column_change
from ..online.requests import submit
from ..store.directory import VersionStore
from ..store.requests import Action, Subject, new_request
from .display import print_table

_RESULTS: dict[Action, str] = {
    "rollback": "it has the model of version {}",
    "pin": "version {} makes the predictions, and learning goes on behind it",
    "unpin": "the learning model makes the predictions",
    "pause": "events are predicted and not learned",
    "resume": "events are learned",
    "bootstrap": "it has the new model, nothing is pinned, and the stream keeps its position",
    "columns": "it has the new columns",
}


def operate(directory: str, action: Action, version: int = 0, enclosed: Subject = None) -> None:
    header = submit(VersionStore(directory), new_request(action, version), enclosed)
    if header.reason == "refused":
        raise DeepGBMError(f"the learner refused the request to {action}; its log says why")
    click.echo(f"Saved version {header.version} in {directory}: {_RESULTS[action].format(version)}")


def change_columns(directory: str, add: tuple[str, ...], rename: tuple[str, ...], drop: tuple[str, ...]) -> None:
    if wrong := [own for own in rename if "=" not in own]:
        raise DeepGBMError(f"--rename takes OLD=NEW, and not {wrong[0]!r}")
    store = VersionStore(directory)
    pairs = [(old, new) for old, _, new in (own.partition("=") for own in rename)]
    change = column_change(add, pairs, drop, store.latest_model().header.origin.schema, latest_progress(store))
    operate(directory, "columns", enclosed=change)
    done = [(new, f"was {old}, which is still read") for old, new in change.rename]
    print_table(
        [*done, *((name, "dropped") for name in drop), *((name, f"added as {role}") for name, role in change.add)]
    )
