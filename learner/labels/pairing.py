"""Which event a label belongs to. It goes by ids and timestamps alone, so the order of delivery cannot matter.

A label belongs to the latest event before it that has its id, if it is within the wait of that event. Otherwise it
belongs to the next one, if it is early by at most the wait; or by at most the lateness, where the id has had an event
before. Of an event's labels the latest counts. Reports of where a candidate was shown go by the same rule.

The wait is how long an event waits for its label, and the lateness is how far out of order records may come. `event`
and `label` are places in `index.entries`, and NONE is no entry.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model.compiled import compiled
from .index import EVENTS, NONE, Index, following, had_an_event, latest


class Window(NamedTuple):
    """In seconds."""

    wait: float
    lateness: float


@compiled(allocates=False)
def event_of(index: Index, window: Window, label: int) -> int:
    """The place of the event that the label or report at the place `label` belongs to, or NONE."""
    key = index.entries[label]["id"]
    time = index.entries[label]["time"]
    before = latest(index, EVENTS, key, time)
    if before != NONE and time <= index.entries[before]["time"] + window.wait:
        return before
    after = following(index, EVENTS, key, time, before)
    if after == NONE:
        return NONE
    # Where the id has had an event, a label from well before the next one is that event's, and came too late.
    recurs = before != NONE or had_an_event(index, key)
    earliness = min(window.wait, window.lateness) if recurs else window.wait
    if index.entries[after]["time"] <= time + earliness:
        return after
    return NONE


@compiled(allocates=False)
def label_of(index: Index, window: Window, timeline: int, event: int) -> int:
    """The place of the event's latest label, or of its latest report for the timeline `REPORTS`; or NONE."""
    if event == NONE:
        return NONE
    entry = index.entries[event]
    end = entry["time"] + window.wait
    if entry["later"] != NONE:
        end = min(end, np.nextafter(index.entries[entry["later"]]["time"], -np.inf))
    label = latest(index, timeline, entry["id"], end)
    return label if belongs_to(index, window, label, event) else NONE


@compiled(allocates=False)
def belongs_to(index: Index, window: Window, label: int, event: int) -> bool:
    return label != NONE and event_of(index, window, label) == event


@compiled(allocates=False)
def repeats(index: Index, window: Window, event: int, arrival: Any) -> bool:
    """Whether `arrival`, which has the id of the event at the place `event`, is that event sent again.

    An id may name many events in turn, as a machine's does. So it must have the same features and be within the wait,
    or be within the lateness.
    """
    if event == NONE:
        return False
    entry = index.entries[event]
    gap = abs(arrival["time"] - entry["time"])
    same_features = entry["digest"] == arrival["digest"] or entry["digest"] == 0
    return gap <= window.wait and (same_features or gap <= window.lateness)
