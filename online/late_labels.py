"""Reads what the join needs from decoded records: the ids and times of events, and what a topic of labels says.

The join matches labels that come late with their events. `Stamps` are the hashed ids and the times of records, and
`NO_ID` marks one without an id. A report says in which slot, or position from 1, a chosen candidate was shown, and 0 if
it was not. A label or a slot of NaN is missing. `clock` is the time now, and a dead letter is a rejected record.
"""

from typing import NamedTuple

import numpy as np

from ..learner.labels.stamps import NO_ID, Stamps
from ..model.arrays import Array
from ..model.data.choices import reported_slots
from ..model.data.reading import speller
from ..model.data.schema import Schema
from ..model.data.values import id_hashes
from .records.answers import Rejected
from .records.events import Events
from .records.record import record_times


class LateLabels(NamedTuple):
    labels: tuple[Stamps, Array]
    reports: tuple[Stamps, Array]  # of the slots in which chosen candidates were shown
    rejected: Rejected


def stamps_of(events: Events, schema: Schema, clock: float) -> Stamps:
    """Each record's hashed id and its time. One with a bad label is not learned, so it gets no id to wait under."""
    stamps = Stamps(id_hashes(events.ids, speller(schema)), record_times(events.records, clock))
    stamps.ids[list(events.bad_labels)] = NO_ID
    return stamps


def rejected_by_learner(events: Events) -> Rejected:
    """A learner's dead letters, with their reasons: the records that gave no event, and those with a bad label."""
    with_bad_labels = [(events.records[place], reason) for place, reason in events.bad_labels.items()]
    return events.unusable + with_bad_labels


def late_labels(decoded: Events, schema: Schema, clock: float) -> LateLabels:
    """Sort the records of a topic of labels into labels, reports, and dead letters, which are neither."""
    stamps = stamps_of(decoded, schema, clock)
    labels = decoded.rows.labels
    slots = reported_slots(*decoded.rows.numbers.T) if schema.candidates else np.full(len(labels), np.nan)
    has_id = stamps.ids != NO_ID
    is_label = has_id & ~np.isnan(labels)
    is_report = has_id & ~np.isnan(slots)
    rejected = decoded.unusable
    for place in np.flatnonzero(~(is_label | is_report)).tolist():
        missing = schema.label if has_id[place] else schema.id
        reason = decoded.bad_labels.get(place, f"field {missing!r} is missing")
        rejected.append((decoded.records[place], reason))
    return LateLabels((stamps[is_label], labels[is_label]), (stamps[is_report], slots[is_report]), rejected)
