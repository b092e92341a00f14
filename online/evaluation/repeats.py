"""Finds the rows of a table that repeat an earlier one, as a join in SQL leaves them.

A model that is scored on such a row has already been told its label.
"""

import math

import numpy as np

from ...learner.labels import rules
from ...learner.labels.matcher import Matcher, arrivals
from ...learner.labels.stamps import digests
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data.schema import Rows, Schema

_AT_ONCE = 65_536
_SAME_LABELS = 0.01  # of the disagreement that chance would give


def repeated(rows: Rows, ids: Array, times: Array | None, schema: Schema, settings: JoinSettings) -> Array:
    """Marks the rows that `run` would drop as duplicates. `ids` are hashes, and the rows are in time order."""
    marks = np.zeros(len(rows), bool)
    if len(np.unique(ids[ids > 0])) == np.count_nonzero(ids):
        return marks
    if times is None:  # an id whose rows all share their label names one event; any other names many in turn
        times = np.zeros(len(rows)) if _share_labels(ids, rows.labels) else np.arange(len(rows)) * 2.0
        settings = JoinSettings(label_wait=2.0 * len(rows), lateness=1)
    matcher = Matcher(settings, math.nan)
    for start in range(0, len(rows), _AT_ONCE):
        span, serials = slice(start, start + _AT_ONCE), np.arange(start, min(start + _AT_ONCE, len(rows)))
        columns = {"id": ids[span], "time": times[span], "digest": digests(rows[span], schema)}
        notes = matcher.add(arrivals(columns | {"event": serials})).notes
        marks[notes["event"][notes["what"] == rules.DUPLICATE]] = True
    return marks


def _share_labels(ids: Array, labels: Array) -> bool:
    usable = (ids > 0) & ~np.isnan(labels)
    _, first, groups = np.unique(ids[usable], return_index=True, return_inverse=True)
    labels, later = labels[usable], usable.sum() - len(first)
    shares = np.unique(labels, return_counts=True)[1] / max(len(labels), 1)
    return bool((labels != labels[first][groups]).sum() <= _SAME_LABELS * later * (1 - shares @ shares))
