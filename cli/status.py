"""`deepgbm status`."""

import json

import click

from ..learner.monitoring.status import status_of
from ..store.directory import VersionStore
from .display import print_table

_TITLES = {
    "learner": "Learner",
    "behind": "Behind by",
    "against_frozen": "Quality",
    "quantiles": "Quantiles",
    "choices": "Choices",
    "served": "Served",
    "join": "Label join",
    "delays": "Delays",
}
_SHOWN_ENDED = 5


def print_status(directory: str, as_json: bool) -> None:
    status = status_of(VersionStore(directory))
    if as_json:
        return click.echo(json.dumps(status, indent=2))
    ongoing, ended = ([own for own in status["changes"] if own["ongoing"] == wanted] for wanted in (True, False))
    letters = sorted(status["dead_letters"].items(), key=lambda pair: -pair[1])
    sections = {title: [status[name]["text"]] for name, title in _TITLES.items() if name in status}
    sections["Learners"] = [own["text"] for own in status.get("learners", ())]
    sections["Changed"] = list(map(_change, ongoing)) or ["nothing"]
    sections["Earlier"] = list(map(_change, ended[-_SHOWN_ENDED:]))
    sections["Unknown keys"] = [own["text"] for own in status["unknown_keys"]]
    sections["Dead letters"] = [f"{count:,}: {reason}{_advice(reason)}" for reason, count in letters] or ["none"]
    print_table([title * (not place), line] for title, lines in sections.items() for place, line in enumerate(lines))


def _advice(reason: str) -> str:
    return "; `deepgbm columns --add NAME:class` adds one" * reason.endswith("the model's classes")


def _change(change: dict[str, str]) -> str:
    return f"{change['time'][:16].replace('T', ' ')} UTC: {change['text']}"
