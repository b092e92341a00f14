"""`deepgbm versions`: a line, or a JSON entry, for each version of a model."""

import json
import logging
from typing import Any

import click
import msgspec

from ..model.errors import DamagedVersionError, MissingVersionError
from ..store.directory import VersionStore
from ..store.version import Header
from .display import print_table

log = logging.getLogger(__name__)
_PLAIN_COLUMNS = "version", "time", "reason", "events_learned", "learned_checksum"  # shown as an entry has them


def list_versions(directory: str, as_json: bool) -> None:
    """Print the versions, oldest first. A damaged one gets a warning instead."""
    store = VersionStore(directory)
    entries = []
    for number in store.numbers():
        try:
            entries.append(_entry(store.header(number)))
        except DamagedVersionError as error:
            log.warning("%s", error)
        except MissingVersionError:
            continue  # a running learner has just pruned it
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    else:
        print_table([[*_PLAIN_COLUMNS, "state", "scored on", "recent scores"], *map(_row, entries)])


def _row(entry: dict[str, Any]) -> list[Any]:
    """The cells of one version in the printed table."""
    states = [name for name in ("promoted", "paused", "join_failing") if entry[name]]
    if entry["pinned"]:
        states.append(f"pins {entry['pinned']}")
    scores = "  ".join(f"{name} {value:.4f}" for name, value in entry["scores"].items())
    return [*(entry[column] for column in _PLAIN_COLUMNS), ", ".join(states), entry["scored_events"] or "table", scores]


def _entry(header: Header) -> dict[str, Any]:
    """What --json prints of one version."""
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
        "events_unsampled": progress.unsampled,
        "events_undone": progress.undone,
        "updates": progress.updates,
        "refits": progress.refits,
        "replayed": progress.replayed,
        "rollbacks": progress.rollbacks,
        "label_outcomes": progress.label_outcomes,
        "outcomes": progress.outcomes,
        "offsets": progress.offsets,
        "related": msgspec.to_builtins(progress.related),
        "scores": header.scores,
        "scored_events": header.scored_events,
        "model_id": header.model_id,
        "format": header.format,
    }
