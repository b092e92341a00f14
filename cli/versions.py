"""`deepgbm versions`."""

import json
import logging
from typing import Any

import click

from ..model.errors import DamagedVersionError, MissingVersionError
from ..store.directory import VersionStore
from ..store.version import Header
from .display import print_table

log = logging.getLogger(__name__)


def list_versions(directory: str, as_json: bool) -> None:
    store, entries = VersionStore(directory), []
    for number in store.numbers():
        try:
            entries.append(_entry(store.header(number)))
        except DamagedVersionError as error:
            log.warning("%s", error)
        except MissingVersionError:
            continue  # a running learner has just pruned it
    if as_json:
        return click.echo(json.dumps(entries, indent=2))
    columns = ["version", "time", "reason", "events_learned", "learned_checksum"]
    rows = [
        [
            *(entry[column] for column in columns),
            _state(entry),
            entry["scored_events"] or "table",
            "  ".join(f"{n} {v:.4f}" for n, v in entry["scores"].items()),
        ]
        for entry in entries
    ]
    print_table([[*columns, "state", "scored on", "recent scores"], *rows])


def _state(entry: dict[str, Any]) -> str:
    pin = [f"pins {entry['pinned']}"] if entry["pinned"] else []
    return ", ".join([name for name in ("promoted", "paused", "join_failing") if entry[name]] + pin)


def _entry(header: Header) -> dict[str, Any]:
    progress = header.progress
    return {
        "version": header.version,
        "parent": header.parent,
        "time": header.time.isoformat(timespec="seconds"),
        "reason": header.reason,
        "events_learned": progress.outcomes.get("learned", 0),
        "learned_checksum": progress.learned_checksum,
        "corrected_checksum": progress.corrected_checksum,
        "promoted": header.last_promoted == header.version,
        "pinned": progress.pinned,
        "paused": progress.paused,
        "join_failing": progress.join.withholds,
        "events_pending": progress.pending,
        "events_waiting": progress.waiting,
        "events_undone": progress.undone,
        "updates": progress.updates,
        "refits": progress.refits,
        "rollbacks": progress.rollbacks,
        "label_outcomes": progress.label_outcomes,
        "outcomes": progress.outcomes,
        "offsets": progress.offsets,
        "scores": header.scores,
        "scored_events": header.scored_events,
        "model_id": header.model_id,
        "format": header.format,
    }
