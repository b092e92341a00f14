"""What the records of a topic of labels say."""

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
    reports: tuple[Stamps, Array]  # of where chosen candidates were shown
    rejected: Rejected


def stamps_of(events: Events, schema: Schema, clock: float) -> Stamps:
    """An event with a bad label is not learned, so it has no id to wait under."""
    stamps = Stamps(id_hashes(events.ids, speller(schema)), record_times(events.records, clock))
    stamps.ids[list(events.bad_labels)] = NO_ID
    return stamps


def late_labels(decoded: Events, schema: Schema, clock: float) -> LateLabels:
    stamps, labels, rejected = stamps_of(decoded, schema, clock), decoded.rows.labels, decoded.unusable
    slots = reported_slots(*decoded.rows.numbers.T) if schema.candidates else np.full(len(labels), np.nan)
    usable, reports = ((stamps.ids != NO_ID) & ~np.isnan(own) for own in (labels, slots))
    for position in np.flatnonzero(~(usable | reports)).tolist():
        missing = schema.id if stamps.ids[position] == NO_ID else schema.label
        rejected.append((decoded.records[position], decoded.bad_labels.get(position, f"field {missing!r} is missing")))
    return LateLabels((stamps[usable], labels[usable]), (stamps[reports], slots[reports]), rejected)
