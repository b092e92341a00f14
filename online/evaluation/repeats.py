"""Finds the rows of a table that repeat an earlier one, as a join in SQL leaves them.

A model that is scored on such a row has already been told its label. An id is a hash, and is 0 where there is none.
"""

import math

import numpy as np

from ...learner.labels import rules
from ...learner.labels.matcher import Matcher, arrivals
from ...learner.labels.stamps import NO_ID, digests
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data.schema import Rows, Schema

_ROWS_AT_ONCE = 65_536  # to bound the memory of the matcher's journal
_STRAY_DISAGREEMENT = 0.01  # of what chance would give, so that a few corrected labels do not hide the repeats


def repeated(rows: Rows, ids: Array, times: Array | None, schema: Schema, settings: JoinSettings) -> Array:
    """Mark the rows that `run` would drop as duplicates, by asking the join's matcher. The rows are in time order."""
    marks = np.zeros(len(rows), bool)
    given_ids = ids[ids != NO_ID]
    if len(np.unique(given_ids)) == len(given_ids):
        return marks
    if times is None:
        # If an id names one event, its rows get one time. If it names many in turn, they are put further apart than
        # the lateness, within which the matcher takes them for one.
        times = np.zeros(len(rows)) if _ids_keep_their_labels(ids, rows.labels) else np.arange(len(rows)) * 2.0
        settings = JoinSettings(label_wait=2.0 * len(rows), lateness=1)
    matcher = Matcher(settings, default=math.nan)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        span = slice(start, min(start + _ROWS_AT_ONCE, len(rows)))
        columns = {
            "id": ids[span],
            "time": times[span],
            "digest": digests(rows[span], schema),
            "event": np.arange(span.start, span.stop),
        }
        notes = matcher.add(arrivals(columns)).notes
        duplicates = notes["event"][notes["what"] == rules.DUPLICATE]
        marks[duplicates] = True
    return marks


def _ids_keep_their_labels(ids: Array, labels: Array) -> bool:
    """Whether the later rows of an id nearly always have its first row's label, so that an id names one event."""
    usable = (ids != NO_ID) & ~np.isnan(labels)
    labels = labels[usable]
    _, first_rows, id_of_row = np.unique(ids[usable], return_index=True, return_inverse=True)
    disagreements = (labels != labels[first_rows][id_of_row]).sum()
    later_rows = len(labels) - len(first_rows)
    shares = np.unique(labels, return_counts=True)[1] / max(len(labels), 1)
    disagreements_by_chance = later_rows * (1 - shares @ shares)
    return bool(disagreements <= _STRAY_DISAGREEMENT * disagreements_by_chance)
