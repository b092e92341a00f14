"""`deepgbm versions`."""

import json
import logging
from typing import Any

import click

from ..model.errors import DamagedVersionError
from ..model.store import VersionStore
from ..model.version import Header
from .display import print_table

log = logging.getLogger(__name__)


def list_versions(directory: str, as_json: bool) -> None:
    store, entries = VersionStore(directory), []
    for number in store.require_numbers():
        try:
            entries.append(_entry(store.header(number)))
        except DamagedVersionError as error:
            log.warning("version %d is damaged: %s", number, error)
        except FileNotFoundError:
            continue  # a running learner has just pruned it
    if as_json:
        return click.echo(json.dumps(entries, indent=2))
    columns = ["version", "time", "reason", "events_learned", "learned_checksum"]
    rows = [
        [*(entry[column] for column in columns), "  ".join(f"{n} {v:.4f}" for n, v in entry["scores"].items())]
        for entry in entries
    ]
    print_table([[*columns, "recent scores"], *rows])


def _entry(header: Header) -> dict[str, Any]:
    progress = header.progress
    return {
        "version": header.version,
        "parent": header.parent,
        "time": header.time.isoformat(timespec="seconds"),
        "reason": header.reason,
        "events_learned": progress.outcomes.get("learned", 0),
        "learned_checksum": progress.learned_checksum,
        "updates": progress.updates,
        "outcomes": progress.outcomes,
        "offsets": progress.offsets,
        "scores": header.scores,
        "model_id": header.model_id,
        "format": header.format,
    }
