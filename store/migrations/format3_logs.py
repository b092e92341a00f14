"""Format 3 to 4, for the join's logs. Two kinds of record in the log of labels are replaced:

- A label that came within its event had no time. It gets that of the event.
- A correction of a learned label was a kind of its own. It becomes an ordinary label, and the record of its event,
  which had the first label, gets the corrected one.

The logs are too large to write anew, so all other records stay in their segments. Some of those lack the column
`digest` or `event`, which to the join means that it is not known.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ...model.arrays import Array
from ..log import Log, LogRecords, SavedLog
from ..version import Logs

# The kinds of record in the log of labels.
_SETTLED_EVENT = 2
_MATCHED_LABEL = 3
_CORRECTION = 4
_NO_EVENT = -1  # as a serial number in the log of events
_COLUMNS = {"id": "u8", "time": "f8", "label": "f8", "kind": "u1", "digest": "u4", "event": "i8"}


@dataclass(frozen=True)
class _Record:
    """One record of the log of labels."""

    origin: str  # says how the classes in `label` are numbered
    serial: int
    id: int
    time: float
    label: float
    kind: int
    digest: int = 0
    event: int = _NO_EVENT


def upgraded_logs(logs: Logs) -> Logs:
    """The logs in format 4. It reads the log of labels, and that of events only if a label lacks its time."""
    if "labels" not in logs:
        return logs
    labels = logs["labels"]
    timeless: list[_Record] = []
    corrections: list[_Record] = []
    for records in _scan(labels):
        timeless += _chosen(records, records.columns["time"] == -np.inf)
        corrections += _chosen(records, records.columns["kind"] == _CORRECTION)
    replacements = [*_with_times(timeless, logs["events"]), *_applied(corrections, labels)]
    for origin in dict.fromkeys(record.origin for record in replacements):
        labels = _replaced(labels, origin, [record for record in replacements if record.origin == origin])
    return logs | {"labels": labels}


def _with_times(labels: list[_Record], events: SavedLog) -> Iterator[_Record]:
    """Each of `labels` with the time of its id's latest event. If that was lost, 0 lets the label expire at once."""
    if not labels:
        return
    times = {label.id: 0.0 for label in labels}
    for records in _scan(events):
        for key, time in zip(records.columns["id"].tolist(), records.columns["time"].tolist(), strict=True):
            if key in times:
                times[key] = max(times[key], time)
    for label in labels:
        yield replace(label, time=times[label.id])


def _applied(corrections: list[_Record], labels: SavedLog) -> Iterator[_Record]:
    """The records of the corrected events, and then the `corrections` as labels. An id had at most one of each."""
    if not corrections:
        return
    by_id = {correction.id: correction for correction in corrections}
    for records in _scan(labels):
        is_corrected = np.array([key in by_id for key in records.columns["id"].tolist()], bool)
        for event in _chosen(records, is_corrected & (records.columns["kind"] == _SETTLED_EVENT)):
            correction = by_id[event.id]
            yield replace(event, label=correction.label, origin=correction.origin)
    for correction in corrections:
        yield replace(correction, kind=_MATCHED_LABEL)


def _scan(saved: SavedLog) -> Iterator[LogRecords]:
    """The log's records. Damaged ones stay alive in `saved`, so that the join still reports them."""
    return Log("", saved).scan()


def _chosen(records: LogRecords, mask: Array) -> list[_Record]:
    """The records that `mask` marks."""
    names = [name for name in _COLUMNS if name in records.columns]
    chosen = []
    for row in np.flatnonzero(mask):
        fields = {name: records.columns[name][row].item() for name in names}
        chosen.append(_Record(records.origin, int(records.serials[row]), **fields))
    return chosen


def _replaced(saved: SavedLog, origin: str, replacements: list[_Record]) -> SavedLog:
    """The log with `replacements` at its end, and without the records that had their serial numbers."""
    log = Log(origin, saved)
    log.drop(np.array([record.serial for record in replacements]))
    columns = {}
    for name, dtype in _COLUMNS.items():
        columns[name] = np.array([getattr(record, name) for record in replacements], dtype)
    log.append(columns)
    return log.save()
