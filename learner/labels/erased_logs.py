"""Takes erased events out of the join's logs, with their labels.

`events` has each event until its grace period ends, `labels` says which of them are settled and holds the labels, and
`held` has the labelled events that are not to be learned yet.
"""

import numpy as np

from ...model.arrays import Array
from ...model.erasure import Erasure
from ...store.log import LogRecords
from ...store.log_files import without_records
from ...store.version import Logs
from .index import SETTLED
from .rules import NO_EVENT


def erased_logs(logs: Logs, erasure: Erasure) -> tuple[Logs, int]:
    """The logs without the erased events, and how many of those were still to be learned."""
    if not logs:
        return logs, 0
    erased_ids = [np.array(list(erasure.ids), np.uint64)]

    def is_erased_event(records: LogRecords) -> Array:
        erased = erasure.of_rows(records.columns["events.categories"]) | erasure.has_ids(records.columns["id"])
        erased_ids.append(records.columns["id"][erased])
        return erased

    remaining = dict(logs)
    remaining["events"], events = without_records(logs["events"], is_erased_event)
    ids = np.concatenate(erased_ids)
    settled = [np.zeros(0, np.int64)]

    def is_erased_label(records: LogRecords) -> Array:
        # An id may name other events too. The records that say that those are settled must stay.
        event = records.columns.get("event", np.full(len(records.serials), NO_EVENT))
        settles = (records.columns["kind"] == SETTLED) & (event != NO_EVENT)
        settled.append(event[settles & logs["labels"].alive.has(records.serials)])
        settles_another = settles & remaining["events"].alive.has(event)
        return np.isin(records.columns["id"], ids) & ~settles_another

    def is_erased_held(records: LogRecords) -> Array:
        return erasure.of_rows(records.columns["events.categories"]) | np.isin(records.columns["number"], events)

    remaining["labels"], _ = without_records(logs["labels"], is_erased_label)
    unlearned = len(np.setdiff1d(events, np.concatenate(settled)))
    if "held" in logs:
        remaining["held"], held = without_records(logs["held"], is_erased_held)
        unlearned += len(held)
    return remaining, unlearned
