"""`deepgbm status`: how a model is doing, and what has changed in its events."""

import json
from typing import Any

import click

from ..learner.monitoring.status import status_of
from ..store.directory import VersionStore
from .display import print_table

_TITLES = {
    "learner": "Learner",
    "behind": "Behind by",
    "against_frozen": "Quality",
    "floor": "Mixture",
    "replay": "Replay",
    "quantiles": "Quantiles",
    "choices": "Choices",
    "served": "Served",
    "join": "Label join",
    "delays": "Delays",
}
_SHOWN_ENDED = 5  # of the changes that are over; --json has them all


def print_status(directory: str, as_json: bool) -> None:
    status = status_of(VersionStore(directory))
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    rows = []
    for title, lines in _sections(status).items():
        rows += [(title if place == 0 else "", line) for place, line in enumerate(lines)]
    print_table(rows)


def _sections(status: dict[str, Any]) -> dict[str, list[str]]:
    """The lines to print, by the title of their section."""
    ongoing = [change for change in status["changes"] if change["ongoing"]]
    ended = [change for change in status["changes"] if not change["ongoing"]]
    commonest_first = sorted(status["dead_letters"].items(), key=lambda pair: -pair[1])
    sections = {title: [status[name]["text"]] for name, title in _TITLES.items() if name in status}
    sections["Learners"] = [learner["text"] for learner in status.get("learners", ())]
    sections["Related"] = [source["text"] for source in status.get("related", ())]
    sections["Related topics"] = [source["text"] for source in status.get("related_topics", ())]
    sections["Changed"] = list(map(_change_line, ongoing)) or ["nothing"]
    sections["Earlier"] = list(map(_change_line, ended[-_SHOWN_ENDED:]))
    sections["Unknown keys"] = [key["text"] for key in status["unknown_keys"]]
    sections["Dead letters"] = [_dead_letter_line(reason, count) for reason, count in commonest_first] or ["none"]
    return sections


def _dead_letter_line(reason: str, count: int) -> str:
    advice = "; `deepgbm columns --add NAME:class` adds one" if reason.endswith("the model's classes") else ""
    return f"{count:,}: {reason}{advice}"


def _change_line(change: dict[str, str]) -> str:
    """A change in the events, after the minute at which it was noticed."""
    minute = change["time"][: len("2024-03-01T10:30")].replace("T", " ")
    return f"{minute} UTC: {change['text']}"
