"""What each event, each label and the passing of time do to the index. The loops are compiled.

A label belongs to the latest event before it that has its id, if their record times are within the wait of each
other. The watermark only says when to stop waiting, so the pairs do not depend on how fast, or in which batches, the
records come.

An id may name many events in turn, as a machine's does. An event is a duplicate only if it has the content of the last
one with its id and comes within the wait, or if it follows that one within the lateness.

With a default label, a joined event also sits out its wait. Clicks would otherwise be learned long before
the impressions that got none, and a model would see nothing but clicks at its start. For as long as an event
waits, a later label replaces an earlier one. One that comes after the event was learned is noted as a correction.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from .index import ARRIVAL, CORRECTED, EARLY, HELD, JOINED, NONE, SHOWN, WAITING, Index, add, find, remove
from .stamps import NO_ID

# What a step can do. Each is a note in the journal.
READY, DEFAULTED, DUPLICATE, EXPIRED, EVICTED = range(5)  # the event with this serial number leaves
JOINS, REPEATED, CORRECTS, UNMATCHED = range(5, 9)  # a label is counted
CORRECTS_LEARNED = 9  # likewise. Its serial number is that of the JOINED entry
STRAY = 10  # a label finds no event, so far
UNSEEN = 11  # the event with this id was not shown
REMEMBERED, FORGOTTEN = range(12, 14)  # the entry with this serial number, of a kind other than WAITING, comes or goes
NOTES_PER_RECORD = 12
# `event` is the serial number of a JOINED entry's event, and `earlier` the label that a correction replaces.
# `slot` is the position that was reported for an event that is learned, or NaN.
NOTE = np.dtype([*ARRIVAL.descr, ("event", "i8"), ("earlier", "f8"), ("slot", "f4"), ("what", "u1"), ("kind", "u1")])
A_LABEL, A_REPORT = -1, -2  # as the serial number of an arrival


class Step(NamedTuple):
    """One call's rules, and its journal."""

    wait: float
    lateness: float
    default: float  # NaN for none
    corrections: bool  # even an event that brings its own label waits for a later one
    past_ids: Array  # a hash table that knows most ids of earlier events, long after their waits
    notes: Array
    counts: Array  # how many notes there are, and the next serial number in the log of labels


@compiled()
def _note(step: Step, what: int, serial: int, label: float) -> Any:
    note = step.notes[step.counts[0]]
    note["what"], note["serial"], note["label"] = what, serial, label
    step.counts[0] += 1
    return note


@compiled()
def _near(index: Index, place: int, time: float, step: Step) -> bool:
    return place != NONE and abs(time - index.entries[place]["time"]) <= step.wait


@compiled()
def _forget(index: Index, step: Step, place: int) -> None:
    if place != NONE:
        _note(step, FORGOTTEN, index.entries[place]["serial"], np.nan)["kind"] = index.entries[place]["kind"]
        remove(index, place)


@compiled()
def _remember(index: Index, step: Step, kind: int, key: Any, time: float, label: float, digest: int) -> None:
    _forget(index, step, find(index, kind, key))
    add(index, kind, key, time, label, step.counts[1], digest)
    note = _note(step, REMEMBERED, step.counts[1], label)
    note["id"], note["time"], note["kind"], note["digest"], note["event"] = key, time, kind, digest, -1
    step.counts[1] += 1


@compiled()
def _remember_joined(
    index: Index, step: Step, key: Any, time: float, label: float, digest: int, serial: int, delay: float
) -> None:
    _forget(index, step, find(index, CORRECTED, key))
    _remember(index, step, JOINED, key, time, label, digest)
    note, entry = step.notes[step.counts[0] - 1], index.entries[index.orders[JOINED]["newest"]]
    note["event"], note["delay"], entry["delay"] = serial, delay, delay


@compiled()
def _note_event(index: Index, step: Step, what: int, serial: int, key: Any, time: float, label: float) -> Any:
    note, report = _note(step, what, serial, label), find(index, SHOWN, key) if index.orders[SHOWN]["size"] else NONE
    note["id"], note["time"], note["slot"] = key, time, np.nan if report == NONE else index.entries[report]["label"]
    return note


@compiled()
def _note_label(step: Step, what: int, key: Any, time: float) -> None:
    note = _note(step, what, 0, np.nan)
    note["id"], note["time"] = key, time


@compiled()
def _repeat(index: Index, step: Step, place: int, time: float, label: float) -> None:
    """Another label for an event that is not learned yet. The latest counts."""
    first = index.entries[place]
    later = time >= first["time"]
    _note(step, CORRECTS if later and label != first["label"] else REPEATED, 0, np.nan)
    if later:
        _remember(index, step, int(first["kind"]), first["id"], time, label, 0)


@compiled()
def _correct(index: Index, step: Step, place: int, time: float, label: float) -> None:
    """Another label for the joined event at `place`, which has gone on to be learned."""
    key, serial = index.entries[place]["id"], index.entries[place]["serial"]
    corrected = find(index, CORRECTED, key)
    latest = index.entries[place if corrected == NONE else corrected]
    older = np.float32(time - latest["time"]) < latest["delay"] if corrected == NONE else time < latest["time"]
    if label == latest["label"] or older:
        _note(step, REPEATED, 0, np.nan)
        return
    _note_event(index, step, CORRECTS_LEARNED, serial, key, time, label)["earlier"] = latest["label"]
    _remember(index, step, CORRECTED, key, time, label, 0)


@compiled()
def _join(index: Index, step: Step, place: int, time: float, label: float) -> None:
    """A label with this time for the waiting event at `place`."""
    event = index.entries[place]
    key, held = event["id"], find(index, HELD, event["id"])
    if held != NONE:
        return _repeat(index, step, held, time, label)
    _note_label(step, JOINS, key, time)
    if step.corrections or not np.isnan(step.default):
        return _remember(index, step, HELD, key, time, label, 0)
    _note_event(index, step, READY, event["serial"], key, time, label)
    remove(index, place)
    came = event["time"]
    _remember_joined(index, step, key, came, label, np.int64(event["digest"]), event["serial"], time - came)  # pyright: ignore[reportArgumentType]


@compiled()
def _end_wait(index: Index, step: Step, place: int, evicted: bool) -> None:
    serial, held = index.entries[place]["serial"], find(index, HELD, index.entries[place]["id"])
    if evicted:
        _note(step, EVICTED, serial, np.nan)  # not defaulted, since its label may still come
    elif held != NONE:
        label = index.entries[held]
        _note_event(index, step, READY, serial, label["id"], label["time"], label["label"])
    else:
        what = EXPIRED if np.isnan(step.default) else DEFAULTED
        _note_event(index, step, what, serial, index.entries[place]["id"], np.nan, step.default)
    _forget(index, step, held)
    remove(index, place)


@compiled()
def _is_duplicate(index: Index, step: Step, place: int, time: float, digest: int) -> bool:
    if not _near(index, place, time, step):
        return False
    earlier = index.entries[place]
    return earlier["digest"] == digest or earlier["digest"] == 0 or time - earlier["time"] <= step.lateness


@compiled()
def _add_report(index: Index, step: Step, key: Any, time: float, slot: float) -> None:
    event = find(index, WAITING, key)
    _remember(index, step, SHOWN, key, time if event == NONE else max(time, index.entries[event]["time"]), slot, 0)
    if slot == 0:
        _note_label(step, UNSEEN, key, time)


@compiled()
def _add_event(index: Index, step: Step, key: Any, time: float, own_label: float, serial: int, digest: int) -> None:
    twin = find(index, WAITING, key)
    if _is_duplicate(index, step, twin or find(index, JOINED, key), time, digest):
        _note(step, DUPLICATE, serial, np.nan)
        return
    if twin != NONE:
        _end_wait(index, step, twin, False)
    slot, tag = key % np.uint64(len(step.past_ids)), np.uint32(key >> np.uint64(32)) | np.uint32(1)
    recurs, step.past_ids[slot] = step.past_ids[slot] == tag, tag
    report = find(index, SHOWN, key) if index.orders[SHOWN]["size"] else NONE
    if report != NONE and recurs and time - index.entries[report]["time"] > step.lateness:
        _forget(index, step, report)
    elif report != NONE:  # it must last as long as the event
        _add_report(index, step, key, max(time, index.entries[report]["time"]), index.entries[report]["label"])
    if not (np.isnan(own_label) or step.corrections):
        _note_event(index, step, READY, serial, key, time, own_label)
        return _remember_joined(index, step, key, time, own_label, digest, serial, -np.inf)
    place, early = add(index, WAITING, key, time, np.nan, serial, digest), find(index, EARLY, key)
    # Where the id has had an event before, a label from well before this one is that event's, and came too late.
    if _near(index, early, time, step) and not (recurs and time - index.entries[early]["time"] > step.lateness):
        _forget(index, step, early)
        _join(index, step, place, index.entries[early]["time"], index.entries[early]["label"])
    elif not np.isnan(own_label):
        _remember(index, step, HELD, key, -np.inf, own_label, 0)


@compiled()
def _add_label(index: Index, step: Step, key: Any, time: float, label: float) -> None:
    event, early, joined = find(index, WAITING, key), find(index, EARLY, key), find(index, JOINED, key)
    if _near(index, event, time, step):
        _join(index, step, event, time, label)
    elif _near(index, joined, time, step):
        _correct(index, step, joined, time, label)
    elif _near(index, early, time, step):
        _repeat(index, step, early, time, label)
    else:
        if early != NONE:
            _note(step, UNMATCHED, 0, np.nan)
        _note_label(step, STRAY, key, time)
        _remember(index, step, EARLY, key, time, label, 0)


@compiled(nogil=True)
def arrive(index: Index, step: Step, arrivals: Array) -> None:
    for place in range(len(arrivals)):
        own = arrivals[place]
        if own["serial"] == A_LABEL:
            _add_label(index, step, own["id"], own["time"], own["label"])
        elif own["serial"] == A_REPORT:
            _add_report(index, step, own["id"], own["time"], own["label"])
        elif own["id"] == NO_ID:
            _note_event(index, step, READY, own["serial"], own["id"], own["time"], own["label"])
        else:
            _add_event(index, step, own["id"], own["time"], own["label"], own["serial"], np.int64(own["digest"]))  # pyright: ignore[reportArgumentType]


@compiled(nogil=True)
def expire(index: Index, step: Step, limit: float, cap: int, most: int) -> bool:
    """Drop what is older than `limit`, and the oldest beyond `cap`. True if `most` entries were not enough."""
    for kind in (WAITING, EARLY, JOINED, SHOWN):
        order = index.orders[kind]
        while order["size"] > cap or (order["size"] and index.entries[order["oldest"]]["time"] < limit):
            if not most:
                return True
            most -= 1
            if kind == WAITING:
                _end_wait(index, step, order["oldest"], bool(index.entries[order["oldest"]]["time"] >= limit))
                continue
            if kind == EARLY:
                _note(step, UNMATCHED, 0, np.nan)
            elif kind == JOINED:
                _forget(index, step, find(index, CORRECTED, index.entries[order["oldest"]]["id"]))
            _forget(index, step, order["oldest"])
    return False
