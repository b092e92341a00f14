"""The rows at a table's end, of which some have their outcome already and others not yet.

Where one outcome is reported sooner than another, such as a cancellation and a stay, the young rows show only the quick
one. Learning them would bias the model. The functions here read the labels and times in `Arrivals.reports`.

`reports` has each label and its time as the table gives them, with NaN for none. `arrivals.events` are the rows' times,
and `arrivals.labels` the times at which their labels may be learned, with infinity for never. All are in seconds.
"""

from dataclasses import replace

import numpy as np

from ..learner.labels.delays import DelayModel
from ..model.arrays import Array, State
from ..model.data.schema import Rows, Schema
from .arrivals import Arrivals, Reports


def delay_model(schema: Schema, rows: Rows, arrivals: Arrivals) -> DelayModel | None:
    """Fit how long each outcome takes to be reported. None if the table has no times for its labels."""
    reports = arrivals.reports
    if reports is None:
        return None
    ages = _table_end(arrivals.events, reports) - arrivals.events
    return DelayModel.of_table(schema, rows.replace(labels=reports.labels), _delays(arrivals.events, reports), ages)


def _delays(event_times: Array, reports: Reports) -> Array:
    """The seconds from each event to its label. NaN where the label or its time is missing."""
    return np.where(np.isnan(reports.labels), np.nan, np.maximum(reports.times - event_times, 0))


def _table_end(event_times: Array, reports: Reports) -> float:
    """The latest time of any event or label."""
    return float(np.fmax.reduce(reports.times, initial=event_times.max()))


def postpone_quick_labels(model: DelayModel, rows: Rows, arrivals: Arrivals) -> tuple[Rows, Arrivals]:
    """Make each label of a quick outcome due only when the slow outcome's would have come, as a learner does.

    A row whose label is then due after the table's end loses it.
    """
    reports = arrivals.reports
    assert reports is not None
    delays = _delays(arrivals.events, reports)
    timed = ~np.isnan(delays)
    settling_delays = model.settling_delays(
        rows.replace(labels=reports.labels)[timed], delays[timed], arrivals.events[timed]
    )
    if settling_delays is None:
        return rows, arrivals
    due = arrivals.labels.copy()
    due[timed] = np.maximum(due[timed], arrivals.events[timed] + settling_delays)
    too_early = timed & (due > _table_end(arrivals.events, reports))
    return rows.replace(labels=np.where(too_early, np.nan, rows.labels)), replace(arrivals, labels=due)


def early_labels(rows: Rows, arrivals: Arrivals) -> State:
    """The labels that the table reports but `rows` lack, since they are not due by its end.

    They are saved in the version with their ids and times, to be joined with their rows on the stream.
    """
    reports = arrivals.reports
    if reports is None or arrivals.ids is None:
        return {}
    reported = ~np.isnan(reports.labels + reports.times)
    waits = np.isnan(rows.labels) & np.isfinite(arrivals.labels) & (arrivals.ids != 0)
    early = reported & waits
    if not early.any():
        return {}
    return {"ids": arrivals.ids[early], "labels": reports.labels[early], "times": reports.times[early]}
