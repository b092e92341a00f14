"""The join's index: the events, labels and reports that it holds, found by id and time.

Each entry is in two linked lists. Its timeline has the entries of its id in order of time, and says which event a label
belongs to. Its queue has the entries of its kind in order of arrival, and says which one expires next.

A `key_index` holds a few entries of each timeline, its cursors: those that were last looked for. A search starts from
the nearest, so arrivals at its end, a producer that catches up and the expiry at its start each cost a few steps.

An entry costs about 70 bytes. The `key_index` grows by a few buckets at a time and the arrays grow in place, so no step
takes longer because ten million events wait.

A place is an entry's row in `entries`, and NONE is no entry. `key` is the hash of an id. A report says in which
position a chosen candidate was shown.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model import key_index
from ...model.arrays import Array
from ...model.compiled import compiled
from ...model.key_index import ABSENT

# An id has up to three timelines.
EVENTS = 0
LABELS = 1
REPORTS = 2

# The kinds of entry. Saved logs hold these numbers.
WAITING = 0  # an event that is not learned yet
EARLY = 1  # a label whose event may still come within the wait
SETTLED = 2  # an event that waits no longer. Its label is the one that was learned, or NaN
MATCHED = 3  # a label that has found its event
SUPERSEDED = 4  # a waiting event whose id has a later event, which shortens its wait
SHOWN = 5  # a report of where a chosen candidate was shown. Its label is the position, or 0 for nowhere
UNMATCHED = 6  # a label whose event did not come within the wait
KINDS = 7
_TIMELINE_OF_KIND = (EVENTS, LABELS, EVENTS, LABELS, EVENTS, REPORTS, LABELS)

NONE = 0  # no entry has this place
_GROWTH = 2**16  # entries; the most spare room that the arrays get at a time
_LONGEST_MOVE = 32  # steps. A search that goes further leaves its cursor where it was, for whoever needed it there
_FORGOTTEN_IDS = 2**20  # slots of 4 bytes

_ENTRY = np.dtype(
    [
        ("id", "u8"),
        ("time", "f8"),
        ("label", "f8"),
        ("event", "i8"),  # an event's serial number in the log of events
        ("record", "i8"),  # the entry's serial number in the log of labels
        ("earlier", "i4"),  # in its timeline
        ("later", "i4"),
        ("older", "i4"),  # in its queue
        ("newer", "i4"),
        ("same_bucket", "i4"),  # a cursor's link in the `key_index`, whose keys are the ids
        ("digest", "u4"),  # of an event's features, or 0 if that is not known
        ("kind", "u1"),
        ("timeline", "u1"),
        ("is_cursor", "u1"),
    ]
)
_QUEUE = np.dtype([("oldest", "i8"), ("newest", "i8"), ("size", "i8")])
_ROOM = np.dtype([("used", "i8"), ("free", "i8")])


class Index(NamedTuple):
    entries: Array
    heads: Array  # of the cursors' `key_index`
    queues: Array  # one for each kind
    room: Array  # one record
    forgotten: Array  # a lossy set of the ids whose events have left the index

    @classmethod
    def empty(cls) -> "Index":
        return cls(
            entries=np.zeros(1, _ENTRY),
            heads=np.full(1, ABSENT, np.int32),
            queues=np.zeros(KINDS, _QUEUE),
            room=np.array([(1, 0)], _ROOM),
            forgotten=np.zeros(_FORGOTTEN_IDS, np.uint32),
        )

    def size(self, kind: int) -> int:
        return int(self.queues["size"][kind])

    def in_order(self, kind: int) -> Array:
        """The entries of that kind, oldest first."""
        places = []
        place = int(self.queues["oldest"][kind])
        newer = self.entries["newer"]
        while place != NONE:
            places.append(place)
            place = int(newer[place])
        return self.entries[places]

    def make_room(self, more: int) -> None:
        """Make room for `more` entries, before they are added. It may move the arrays, so keep no view of them."""
        needed = int(self.room["used"][0]) + more
        if needed > len(self.entries):
            self.entries.resize(needed + min(needed, _GROWTH), refcheck=False)
        buckets = len(self.heads)
        if needed > buckets:  # they get no spare room, which spreads the splitting over the batches
            self.heads.resize(needed, refcheck=False)
            _split_buckets(self, buckets)


@compiled(allocates=False)
def latest(index: Index, timeline: int, key: Any, time: float) -> int:
    """The place of the id's last entry at or before `time`, or NONE. It leaves a cursor there."""
    entries = index.entries
    cursor = place = _nearest_cursor(index, timeline, key, time)
    if cursor == NONE:
        return NONE
    steps = 0
    while entries[place]["time"] > time and entries[place]["earlier"] != NONE:
        place = int(entries[place]["earlier"])
        steps += 1
    while entries[place]["later"] != NONE and entries[entries[place]["later"]]["time"] <= time:
        place = int(entries[place]["later"])
        steps += 1
    if place != cursor:
        if steps <= _LONGEST_MOVE:
            _remove_cursor(index, cursor)
        _add_cursor(index, place)
    return place if entries[place]["time"] <= time else NONE


@compiled(allocates=False)
def following(index: Index, timeline: int, key: Any, time: float, earlier: int) -> int:
    """The place of the id's first entry after `time`, or NONE. `earlier` is what `latest` has just given for it."""
    if earlier != NONE:
        return int(index.entries[earlier]["later"])
    place = _nearest_cursor(index, timeline, key, time)
    while place != NONE and index.entries[place]["earlier"] != NONE:
        place = int(index.entries[place]["earlier"])
    return place


@compiled(allocates=False)
def had_an_event(index: Index, key: Any) -> bool:
    """Whether an event with this id has been removed. One may be missed, once a million others have been."""
    return index.forgotten[key % np.uint64(_FORGOTTEN_IDS)] == _tag(key)


@compiled(allocates=False)
def _tag(key: Any) -> Any:
    """What stands for an id in the set of forgotten ones: its high 32 bits, made odd."""
    return np.uint32(key >> np.uint64(32)) | np.uint32(1)  # 0 is an empty slot


@compiled(allocates=False)
def add(index: Index, kind: int, key: Any, time: float, label: float) -> int:
    """Adds an entry after those of its id that are no later, and as the newest of its kind. Returns its place."""
    timeline = _TIMELINE_OF_KIND[kind]
    earlier = latest(index, timeline, key, time)
    later = following(index, timeline, key, time, earlier)
    place = _free_place(index)
    entry = index.entries[place]
    entry["id"] = key
    entry["time"] = time
    entry["label"] = label
    entry["timeline"] = timeline
    entry["is_cursor"] = False
    entry["earlier"] = earlier
    entry["later"] = later
    if earlier != NONE:
        index.entries[earlier]["later"] = place
    if later != NONE:
        index.entries[later]["earlier"] = place
    if earlier == NONE and later == NONE:
        _add_cursor(index, place)
    _enqueue(index, place, kind)
    return place


@compiled(allocates=False)
def change_kind(index: Index, place: int, kind: int) -> None:
    """The entry becomes the newest of that kind, which must be of the same timeline."""
    _dequeue(index, place)
    _enqueue(index, place, kind)


@compiled(allocates=False)
def remove(index: Index, place: int) -> None:
    """Unlink an entry from its timeline and its queue, and free its place. An event's id is noted as forgotten."""
    entry = index.entries[place]
    earlier = int(entry["earlier"])
    later = int(entry["later"])
    if earlier != NONE:
        index.entries[earlier]["later"] = later
    if later != NONE:
        index.entries[later]["earlier"] = earlier
    if entry["is_cursor"]:
        _remove_cursor(index, place)
        _add_cursor(index, later if later != NONE else earlier)
    if entry["timeline"] == EVENTS:
        index.forgotten[entry["id"] % np.uint64(_FORGOTTEN_IDS)] = _tag(entry["id"])
    _dequeue(index, place)
    entry["newer"] = index.room[0]["free"]
    index.room[0]["free"] = place


@compiled(allocates=False)
def _enqueue(index: Index, place: int, kind: int) -> None:
    entry = index.entries[place]
    queue = index.queues[kind]
    entry["kind"] = kind
    entry["older"] = queue["newest"]
    entry["newer"] = NONE
    if queue["newest"] == NONE:
        queue["oldest"] = place
    else:
        index.entries[queue["newest"]]["newer"] = place
    queue["newest"] = place
    queue["size"] += 1


@compiled(allocates=False)
def _dequeue(index: Index, place: int) -> None:
    entry = index.entries[place]
    queue = index.queues[entry["kind"]]
    if entry["older"] == NONE:
        queue["oldest"] = entry["newer"]
    else:
        index.entries[entry["older"]]["newer"] = entry["newer"]
    if entry["newer"] == NONE:
        queue["newest"] = entry["older"]
    else:
        index.entries[entry["newer"]]["older"] = entry["older"]
    queue["size"] -= 1


@compiled(allocates=False)
def _free_place(index: Index) -> int:
    """A place for a new entry: one that was freed, or else the next unused one."""
    room = index.room[0]
    place = int(room["free"])
    if place != NONE:
        room["free"] = index.entries[place]["newer"]
        return place
    room["used"] += 1
    return int(room["used"]) - 1


@compiled(allocates=False)
def _nearest_cursor(index: Index, timeline: int, key: Any, time: float) -> int:
    """The place of the cursor nearest to `time` in that timeline of the id, or NONE if the timeline is empty."""
    entries = index.entries
    ids = entries["id"]
    links = entries["same_bucket"]
    nearest = NONE
    place = key_index.find(ids, index.heads, links, key)
    while place != ABSENT:
        entry = entries[place]
        is_of_timeline = entry["timeline"] == timeline
        if is_of_timeline and (nearest == NONE or abs(entry["time"] - time) < abs(entries[nearest]["time"] - time)):
            nearest = place
        place = key_index.find_next(ids, links, place)
    return int(nearest)


@compiled(allocates=False)
def _add_cursor(index: Index, place: int) -> None:
    entries = index.entries
    if place != NONE and not entries[place]["is_cursor"]:
        entries[place]["is_cursor"] = True
        key_index.link(entries["id"], index.heads, entries["same_bucket"], place)


@compiled(allocates=False)
def _remove_cursor(index: Index, place: int) -> None:
    entries = index.entries
    entries[place]["is_cursor"] = False
    key_index.unlink(entries["id"], index.heads, entries["same_bucket"], place)


@compiled(allocates=False)
def _split_buckets(index: Index, old_buckets: int) -> None:
    key_index.split_buckets(index.entries["id"], index.heads, index.entries["same_bucket"], old_buckets)
