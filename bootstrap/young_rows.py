"""The rows at a table's end, of which some have their outcome already and others not yet."""

from dataclasses import replace

import numpy as np

from ..learner.labels.delays import DelayModel
from ..model.arrays import State
from ..model.data.schema import Rows, Schema
from .arrivals import Arrivals


def delay_model(schema: Schema, rows: Rows, arrivals: Arrivals) -> DelayModel | None:
    if arrivals.reports is None:
        return None
    labels, times = arrivals.reports.T
    delays = np.where(np.isnan(labels), np.nan, np.maximum(times - arrivals.events, 0))
    return DelayModel.of_table(schema, rows.replace(labels=labels), delays, _end(arrivals) - arrivals.events)


def _end(arrivals: Arrivals) -> float:
    assert arrivals.reports is not None
    return float(np.fmax.reduce(arrivals.reports[:, 1], initial=arrivals.events.max()))


def without_early_labels(delays: DelayModel, rows: Rows, arrivals: Arrivals) -> tuple[Rows, Arrivals, State]:
    """A label that came sooner than the other outcome's would is learned only then, as a learner does.

    Those that are not due by the table's end are returned last, to be joined with their rows on the stream.
    """
    assert arrivals.reports is not None
    (labels, times), events = arrivals.reports.T, arrivals.events
    timed = ~np.isnan(labels + times)
    fair = delays.fair_delays(rows.replace(labels=labels)[timed], np.maximum(times - events, 0)[timed])
    if fair is not None:
        due = arrivals.labels.copy()
        due[timed] = np.maximum(due[timed], events[timed] + fair)
        rows = rows.replace(labels=np.where(timed & (due > _end(arrivals)), np.nan, rows.labels))
        arrivals = replace(arrivals, labels=due)
    if arrivals.ids is None:
        return rows, arrivals, {}
    early = np.flatnonzero(timed & np.isnan(rows.labels) & np.isfinite(arrivals.labels) & (arrivals.ids != 0))
    return (
        rows,
        arrivals,
        {"ids": arrivals.ids[early], "labels": labels[early], "times": times[early]} if len(early) else {},
    )
