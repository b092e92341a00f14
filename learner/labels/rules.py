"""What each event, each label and the passing of time do to the join's index. Each effect is a note in a journal.

`pairing.py` says which label is an event's. These rules say when it is learned: as soon as it has a label, or with a
default label when its wait ends. Clicks would otherwise be learned long before the impressions that got none.

An event that waits no longer is kept for a grace period. If records that are delivered late give it another label than
the one that was learned, that is noted as a correction. So the watermark decides only when to learn, and never a pair.

The watermark is the record time before which no more records are expected. `event`, `label` and `place` are places in
`index.entries`, and NONE is no entry. An entry's own `event` is a serial number in the log of events. A report says in
which position, or slot, a chosen candidate was shown. The journal's notes tell the caller what to learn and to log.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .index import (
    EARLY,
    EVENTS,
    LABELS,
    MATCHED,
    NONE,
    REPORTS,
    SETTLED,
    SHOWN,
    SUPERSEDED,
    UNMATCHED,
    WAITING,
    Index,
    add,
    change_kind,
    following,
    latest,
    remove,
)
from .pairing import Window, belongs_to, event_of, label_of, repeats
from .stamps import NO_ID

ARRIVAL = np.dtype([("id", "u8"), ("time", "f8"), ("label", "f8"), ("event", "i8"), ("record", "i8"), ("digest", "u4")])
NO_EVENT = -1  # as `event`: the arrival is a label, or the entry's event is not in the log
A_REPORT = -2  # as an arrival's `event`

# What a note can say of an event.
READY = 0  # it is to be learned with this label, which has this time
DEFAULTED = 1  # it is to be learned with the default label
DUPLICATE = 2
EXPIRED = 3  # its wait has ended without a label
EVICTED = 4
REVIVED = 5  # it had expired, and is now `READY`
CORRECTED = 6  # it was learned with the label `earlier`, and now has this one
FORGOTTEN = 7  # its grace period has ended
# Of a label or a report.
FOUND = 8  # it is the first to find its event
STRAY = 9  # it finds no event, so far
HELD = 10  # it is the label of its id's latest event, which sits out its wait
UNSEEN = 11  # the event with this id was not shown
# Of the log of labels, which holds every entry but the waiting events.
RECORDED = 12
ERASED = 13
NOTE_KINDS = 14
NOTES_PER_RECORD = 12  # at most: an event may relabel both of its neighbours, and be learned itself

# `slot` is the position that was reported for an event that is learned, or NaN.
NOTE = np.dtype([*ARRIVAL.descr, ("earlier", "f8"), ("slot", "f4"), ("what", "u1"), ("kind", "u1")])
LABEL_OUTCOMES = "joined", "duplicate", "corrected", "unmatched"
COUNTS = np.dtype([(name, "i8") for name in ("notes", "next_record", *LABEL_OUTCOMES)])


class Step(NamedTuple):
    """One call's settings, and its journal."""

    window: Window
    grace: float  # seconds
    default: float  # NaN for none
    corrections: bool  # even an event that brings its own label waits for a later one
    most_kept: int  # of each kind of entry, for the grace period
    notes: Array
    counts: Array  # one record of COUNTS


# Records arrive


@compiled(allocates=False, nogil=True)
def arrive(index: Index, step: Step, arrivals: Array, places: Array) -> None:
    """Add a batch of events, labels and reports to the index, and note what follows from each.

    The events go in first, so that no label is given to an event whose successor is in the same batch.
    `places` is scratch space, with a NONE for each arrival.
    """
    for number, arrival in enumerate(arrivals):
        if arrival["event"] >= 0:
            places[number] = _add_event(index, step, arrival)
        elif arrival["event"] == A_REPORT:
            _add_report(index, step, arrival)
    for number, arrival in enumerate(arrivals):
        if places[number] != NONE:
            _begin_wait(index, step, places[number], arrival["label"])
    for arrival in arrivals:
        if arrival["event"] == NO_EVENT:
            _add_label(index, step, arrival)


@compiled(allocates=False)
def _add_event(index: Index, step: Step, arrival: Any) -> int:
    """Index an arriving event, and return its place. NONE if it does not wait: it has no id, or is a duplicate."""
    if arrival["id"] == NO_ID:
        _note(step, READY, arrival)
        return NONE
    before = latest(index, EVENTS, arrival["id"], arrival["time"])
    after = following(index, EVENTS, arrival["id"], arrival["time"], before)
    if repeats(index, step.window, before, arrival) or repeats(index, step.window, after, arrival):
        _note(step, DUPLICATE, arrival)
        return NONE
    # An event that is delivered after its label takes that label from the neighbour that had it.
    label_before = label_of(index, step.window, LABELS, before)
    label_after = label_of(index, step.window, LABELS, after)
    place = _insert_event(index, WAITING, arrival, np.nan)
    for neighbour, had in ((before, label_before), (after, label_after)):
        was_learned = had != NONE and index.entries[neighbour]["kind"] == SETTLED
        if was_learned and had != label_of(index, step.window, LABELS, neighbour):
            _relabel(index, step, neighbour)
    return place


@compiled(allocates=False)
def _insert_event(index: Index, kind: int, arrival: Any, label: float) -> int:
    """Add an event's entry, and return its place. A waiting event whose id has a later one becomes SUPERSEDED."""
    place = add(index, kind, arrival["id"], arrival["time"], label)
    entry = index.entries[place]
    entry["event"] = arrival["event"]
    entry["digest"] = arrival["digest"]
    if entry["earlier"] != NONE and index.entries[entry["earlier"]]["kind"] == WAITING:
        change_kind(index, int(entry["earlier"]), SUPERSEDED)
    if entry["later"] != NONE and kind == WAITING:
        change_kind(index, place, SUPERSEDED)
    return place


@compiled(allocates=False)
def _begin_wait(index: Index, step: Step, event: int, label_in_event: float) -> None:
    """The new event gets the label that it brings, and those that came before it."""
    entry = index.entries[event]
    brings_label = not np.isnan(label_in_event)
    if brings_label:
        _record(index, step, add(index, MATCHED, entry["id"], entry["time"], label_in_event))
    if _slot_of(index, step, event) == 0:
        _note(step, UNSEEN, entry)
    label = label_of(index, step.window, LABELS, event)
    if label == NONE:
        return
    while belongs_to(index, step.window, label, event):
        if index.entries[label]["kind"] != MATCHED:
            if index.entries[label]["kind"] == UNMATCHED:
                step.counts[0]["unmatched"] -= 1
            change_kind(index, label, MATCHED)
            _count_label(index, step, event, label)
        label = int(index.entries[label]["earlier"])
    if brings_label and not step.corrections:
        _end_wait(index, step, event)
    else:
        _relabel(index, step, event)


@compiled(allocates=False)
def _add_label(index: Index, step: Step, arrival: Any) -> None:
    """Index an arriving label, and give it to its event. Without an event it is kept as EARLY."""
    label = add(index, MATCHED, arrival["id"], arrival["time"], arrival["label"])
    event = event_of(index, step.window, label)
    if event == NONE:
        change_kind(index, label, EARLY)
        _note(step, STRAY, arrival)
    _record(index, step, label)
    if event == NONE:
        return
    overruled = label
    if label != label_of(index, step.window, LABELS, event):
        step.counts[0]["duplicate"] += 1
    elif index.entries[event]["event"] == NO_EVENT and np.isnan(index.entries[event]["label"]):
        step.counts[0]["unmatched"] += 1  # its event was evicted
    else:
        overruled = int(index.entries[label]["earlier"])
        if not _relabel(index, step, event):
            _count_label(index, step, event, label)
    # A label that does not count is kept only in case that its true event is still to be delivered.
    if index.queues[MATCHED]["size"] > step.most_kept and belongs_to(index, step.window, overruled, event):
        _forget(index, step, overruled)


@compiled(allocates=False)
def _add_report(index: Index, step: Step, arrival: Any) -> None:
    """Index a report of where a candidate was shown. Its `label` is the position, or 0 for nowhere."""
    _record(index, step, add(index, SHOWN, arrival["id"], arrival["time"], arrival["label"]))
    if arrival["label"] == 0:
        _note(step, UNSEEN, arrival)


@compiled(allocates=False)
def _count_label(index: Index, step: Step, event: int, label: int) -> None:
    """Count a label as its event's first, as a duplicate of the one before it, or as a correction of that."""
    entry = index.entries[label]
    earlier = int(entry["earlier"])
    if not belongs_to(index, step.window, earlier, event):
        step.counts[0]["joined"] += 1
        _note(step, FOUND, entry)
    elif index.entries[earlier]["label"] == entry["label"]:
        step.counts[0]["duplicate"] += 1
    else:
        step.counts[0]["corrected"] += 1


@compiled(allocates=False)
def _relabel(index: Index, step: Step, event: int) -> bool:
    """Acts on a change of the event's latest label. True if that corrects what was learned."""
    entry = index.entries[event]
    label = label_of(index, step.window, LABELS, event)
    if entry["kind"] != SETTLED:
        sits_out_its_wait = step.corrections or not np.isnan(step.default)
        if label != NONE and not sits_out_its_wait:
            _end_wait(index, step, event)
        elif label != NONE and entry["kind"] == WAITING:
            _note(step, HELD, index.entries[label])
        return False
    learned = entry["label"]
    value = step.default if label == NONE else index.entries[label]["label"]
    was_evicted = np.isnan(learned) and entry["event"] == NO_EVENT
    if np.isnan(value) or value == learned or was_evicted:
        return False
    entry["label"] = value
    if np.isnan(learned):
        _note(step, REVIVED, entry)
        _note_learned(index, step, READY, event, label)
    else:
        _note_learned(index, step, CORRECTED, event, label)["earlier"] = learned
    _note(step, ERASED, entry)["record"] = entry["record"]
    _record(index, step, event)
    return not np.isnan(learned)


# Time passes


@compiled(allocates=False, nogil=True)
def expire(index: Index, step: Step, watermark: float, cap: int, most: int) -> bool:
    """Ends the waits and the grace periods that are over, and those of the oldest entries beyond `cap`.

    No record before `watermark` is expected. True if more may be due, as it stopped after `most` waits or with a full
    journal.
    """
    for kind in (SUPERSEDED, WAITING, EARLY, SETTLED, MATCHED, UNMATCHED, SHOWN):
        while index.queues[kind]["size"] and _expire_oldest(index, step, kind, watermark, cap):
            if kind == WAITING or kind == SUPERSEDED:  # noqa: SIM109
                most -= 1
            if not most or step.counts[0]["notes"] + NOTES_PER_RECORD > len(step.notes):
                return True
    return False


@compiled(allocates=False)
def _expire_oldest(index: Index, step: Step, kind: int, watermark: float, cap: int) -> bool:
    """Move the oldest entry of `kind` a step towards leaving, if it is due or over the cap. False if it is not."""
    place = int(index.queues[kind]["oldest"])
    entry = index.entries[place]
    size = index.queues[kind]["size"]
    wait_is_over = entry["time"] + step.window.wait < watermark
    if kind == WAITING or kind == SUPERSEDED:  # noqa: SIM109
        over_cap = index.queues[WAITING]["size"] + index.queues[SUPERSEDED]["size"] > cap
        has_successor = entry["later"] != NONE
        if wait_is_over or (has_successor and (over_cap or index.entries[entry["later"]]["time"] < watermark)):
            _end_wait(index, step, place)
        elif over_cap:
            _evict(index, step, place)
        else:
            return False
        return True
    if kind == EARLY:
        if not (wait_is_over or size > cap):
            return False
        step.counts[0]["unmatched"] += 1
        _note(step, ERASED, entry)["record"] = entry["record"]
        change_kind(index, place, UNMATCHED)
        _record(index, step, place)
        return True
    grace_is_over = entry["time"] + step.window.wait + step.grace < watermark
    due = grace_is_over or (wait_is_over and size > step.most_kept)
    if kind == SETTLED:
        if not (due or size > cap):
            return False
        _forget_event_in_steps(index, step, place)
        return True
    # A label or a report goes with its event, if it has one.
    if not ((due and event_of(index, step.window, place) == NONE) or (size > cap and kind != MATCHED)):
        return False
    _forget(index, step, place)
    return True


@compiled(allocates=False)
def _end_wait(index: Index, step: Step, event: int) -> None:
    """Settle an event. It is to be learned with its label, or else with the default one, or else it has expired."""
    entry = index.entries[event]
    label = label_of(index, step.window, LABELS, event)
    if label != NONE:
        entry["label"] = index.entries[label]["label"]
        _note_learned(index, step, READY, event, label)
    elif np.isnan(step.default):
        _note(step, EXPIRED, entry)
    else:
        entry["label"] = step.default
        _note_learned(index, step, DEFAULTED, event, label)
    change_kind(index, event, SETTLED)
    _record(index, step, event)


@compiled(allocates=False)
def _evict(index: Index, step: Step, event: int) -> None:
    """Give up a waiting event, to make room.

    It gets no default label, since its own may still come. Its entry stays, so that no other event gets that label.
    """
    _note(step, EVICTED, index.entries[event])
    index.entries[event]["event"] = NO_EVENT
    change_kind(index, event, SETTLED)
    _record(index, step, event)


@compiled(allocates=False)
def _forget_event_in_steps(index: Index, step: Step, event: int) -> None:
    """Remove one of the event's labels or reports, or the event itself once it has none left.

    They go first, or the id's next event would get them. One goes at each call, which bounds the call's notes.
    """
    for timeline in (LABELS, REPORTS):
        label = label_of(index, step.window, timeline, event)
        if label != NONE:
            _forget(index, step, label)
            return
    _note(step, FORGOTTEN, index.entries[event])
    _forget(index, step, event)


# The journal


@compiled(allocates=False)
def _note(step: Step, what: int, subject: Any) -> Any:
    """Append a note that says `what` of `subject`, an arrival or an entry. Returns it, for more to be filled in."""
    note = step.notes[step.counts[0]["notes"]]
    step.counts[0]["notes"] += 1
    note["what"] = what
    note["id"] = subject["id"]
    note["time"] = subject["time"]
    note["label"] = subject["label"]
    note["event"] = subject["event"]
    note["slot"] = np.nan
    return note


@compiled(allocates=False)
def _note_learned(index: Index, step: Step, what: int, event: int, label: int) -> Any:
    """Note that an event is to be learned, and return the note. Its time is the label's, or NaN for the default."""
    note = _note(step, what, index.entries[event])
    note["time"] = np.nan if label == NONE else index.entries[label]["time"]
    note["slot"] = _slot_of(index, step, event)
    return note


@compiled(allocates=False)
def _slot_of(index: Index, step: Step, event: int) -> float:
    """The position in which the event was reported as shown: 0 for nowhere, and NaN without a report."""
    report = label_of(index, step.window, REPORTS, event) if index.queues[SHOWN]["size"] else NONE
    return np.nan if report == NONE else float(index.entries[report]["label"])


@compiled(allocates=False)
def _record(index: Index, step: Step, place: int) -> None:
    """Has the entry appended to the log of labels."""
    entry = index.entries[place]
    if entry["timeline"] != EVENTS:
        entry["event"] = NO_EVENT
        entry["digest"] = 0
    entry["record"] = step.counts[0]["next_record"]
    step.counts[0]["next_record"] += 1
    note = _note(step, RECORDED, entry)
    note["kind"] = entry["kind"]
    note["digest"] = entry["digest"]


@compiled(allocates=False)
def _forget(index: Index, step: Step, place: int) -> None:
    """Remove an entry from the index, and have it erased from the log of labels."""
    _note(step, ERASED, index.entries[place])["record"] = index.entries[place]["record"]
    remove(index, place)


# A version is opened


@compiled(allocates=False, nogil=True)
def restore(index: Index, window: Window, kinds: Array, saved: Array) -> None:
    """Adds the entries of a version's logs. The events must be restored before the labels."""
    for number, arrival in enumerate(saved):
        kind = np.int64(kinds[number])
        if kind == WAITING or kind == SETTLED:  # noqa: SIM109
            place = _insert_event(index, int(kind), arrival, arrival["label"])
        elif kind == SHOWN:
            place = add(index, SHOWN, arrival["id"], arrival["time"], arrival["label"])
        else:
            place = _restore_label(index, window, int(kind), arrival)
        index.entries[place]["record"] = arrival["record"]


@compiled(allocates=False)
def _restore_label(index: Index, window: Window, kind: int, saved: Any) -> int:
    """Add a saved label to the index, and return its place.

    Its record does not say whether it has found an event since, so that is worked out again.
    """
    label = add(index, MATCHED, saved["id"], saved["time"], saved["label"])
    if event_of(index, window, label) == NONE:
        change_kind(index, label, UNMATCHED if kind == UNMATCHED else EARLY)
    return label
