"""When each label of a backtest's table reaches the learner, under the join's wait and default label.

A label is reported at its time in the table, unless that is after the wait. A row is settled when it may be learned:
as soon as its label is reported, or with a default label only when its wait ends.

The wait is how long an event may go without its label. A default label is what it then gets, such as "no chargeback".
"""

from typing import NamedTuple

import numpy as np

from ...learner.labels.join import default_label
from ...learner.settings import JoinSettings
from ...model.arrays import Array
from ...model.data.schema import Schema
from ...model.durations import spelled

_FEW_TOO_LATE = 0.05  # of the labels. If more miss the wait, the scores say more about the wait than about the models


class LabelSchedule(NamedTuple):
    """Each array has a value for each row. A time that never comes is infinite."""

    labels: Array  # those that a learner gets
    report_times: Array
    settled_times: Array
    true_labels: Array | None = None  # the table's, where the wait gives a learner other ones
    caveat: str = ""  # which the verdict must carry


def prompt_schedule(labels: Array) -> LabelSchedule:
    """For a table without times for its labels. Time counts in rows, and each label comes before the next row."""
    times = np.where(np.isnan(labels), np.inf, np.arange(len(labels)) + 0.5)
    return LabelSchedule(labels, times, times)


def late_schedule(
    labels: Array, event_times: Array, label_times: Array, repeats: Array, schema: Schema, joining: JoinSettings
) -> LabelSchedule:
    """For a table with times, in seconds. `repeats` marks the rows that repeat another, which get no default label."""
    report_times = np.maximum(label_times, event_times)
    reported = np.isfinite(report_times) & ~np.isnan(labels)
    too_late = reported & (report_times - event_times > joining.label_wait)
    report_times[~reported | too_late] = np.inf

    default = default_label(schema, joining)
    if default is None:
        caveat = _caveat(too_late, reported, joining.label_wait, "without them")
        return LabelSchedule(labels, report_times, report_times, caveat=caveat)

    true_labels = np.where(np.isnan(labels) & ~repeats, default, labels)
    learned_labels = np.where(np.isinf(report_times) & ~repeats, default, labels)
    settled_times = np.where(repeats, np.inf, event_times + joining.label_wait)
    matters = true_labels != default  # a default label loses nothing by coming late
    caveat = _caveat(too_late & matters, reported & matters, joining.label_wait, "the default label in their place")
    return LabelSchedule(learned_labels, report_times, settled_times, true_labels, caveat)


def _caveat(too_late: Array, reported: Array, wait: float, learned_instead: str) -> str:
    """A warning if many of the rows marked as `reported` are marked as `too_late`, and else an empty text."""
    share = too_late.sum() / max(reported.sum(), 1)
    if share <= _FEW_TOO_LATE:
        return ""
    return (
        f"{share:.0%} of the labels come after --label-wait {spelled(wait)}, "
        f"so every model learns {learned_instead}. Raise it."
    )
