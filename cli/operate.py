"""The commands that change a model, through its learner if one is running."""

import click

from ..model.errors import DeepGBMError
from ..online.requests import submit
from ..store.directory import VersionStore
from ..store.requests import Action, new_request
from ..store.version import Version

_RESULTS: dict[Action, str] = {
    "rollback": "it has the model of version {}",
    "pin": "version {} makes the predictions, and learning goes on behind it",
    "unpin": "the learning model makes the predictions",
    "pause": "events are predicted and not learned",
    "resume": "events are learned",
    "bootstrap": "it has the new model, nothing is pinned, and the stream keeps its position",
}


def operate(directory: str, action: Action, version: int = 0, model: Version | None = None) -> None:
    header = submit(VersionStore(directory), new_request(action, version), model)
    if header.reason == "refused":
        raise DeepGBMError(f"the learner refused the request to {action}; its log says why")
    click.echo(f"Saved version {header.version} in {directory}: {_RESULTS[action].format(version)}")
