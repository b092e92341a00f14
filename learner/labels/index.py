"""The join's index: the events, labels and reports that it holds, found by id and time.

Each entry is in two linked lists. Its timeline has the entries of its id in order of time, and says which event a label
belongs to. Its queue has the entries of its kind in order of arrival, and says which one expires next.

An entry costs about 70 bytes. The hash table grows by one bucket at a time (linear hashing) and the arrays grow in
place, so no step takes longer because ten million events wait.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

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
        ("same_bucket", "i4"),
        ("digest", "u4"),  # of an event's features, or 0 if that is not known
        ("kind", "u1"),
        ("timeline", "u1"),
    ]
)
_QUEUE = np.dtype([("oldest", "i8"), ("newest", "i8"), ("size", "i8")])
_ROOM = np.dtype([("used", "i8"), ("free", "i8"), ("buckets", "i8"), ("round", "i8")])


class Index(NamedTuple):
    entries: Array
    buckets: Array  # they hold one entry of each timeline, its cursor: the one that was last looked for
    queues: Array  # one for each kind
    room: Array  # one record. `round` is the power of two whose buckets are being split

    @classmethod
    def empty(cls) -> "Index":
        return cls(np.zeros(1, _ENTRY), np.zeros(1, np.int32), np.zeros(KINDS, _QUEUE), np.array([(1, 0, 1, 1)], _ROOM))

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
        """Call it before adding entries. It may move the arrays, so keep no view of them."""
        needed = int(self.room["used"][0]) + more
        if needed > len(self.entries):
            for array in (self.entries, self.buckets):
                array.resize(needed + min(needed, _GROWTH), refcheck=False)


@compiled(allocates=False)
def latest(index: Index, timeline: int, key: Any, time: float) -> int:
    """The place of the id's last entry at or before `time`, or NONE.

    The search starts from the cursor and moves it, so records that catch up in order cost a step each.
    """
    entries = index.entries
    cursor = place = _cursor(index, timeline, key)
    if cursor == NONE:
        return NONE
    while entries[place]["time"] > time and entries[place]["earlier"] != NONE:
        place = int(entries[place]["earlier"])
    while entries[place]["later"] != NONE and entries[entries[place]["later"]]["time"] <= time:
        place = int(entries[place]["later"])
    if place != cursor:
        _replace_cursor(index, cursor, place)
    return place if entries[place]["time"] <= time else NONE


@compiled(allocates=False)
def following(index: Index, timeline: int, key: Any, earlier: int) -> int:
    """The place of the id's entry after the one at `earlier`, or of its first if that is NONE."""
    if earlier != NONE:
        return int(index.entries[earlier]["later"])
    place = _cursor(index, timeline, key)
    while place != NONE and index.entries[place]["earlier"] != NONE:
        place = int(index.entries[place]["earlier"])
    return place


@compiled(allocates=False)
def add(index: Index, kind: int, key: Any, time: float, label: float) -> int:
    """Adds an entry after those of its id that are no later, and as the newest of its kind. Returns its place."""
    timeline = _TIMELINE_OF_KIND[kind]
    earlier = latest(index, timeline, key, time)
    later = following(index, timeline, key, earlier)
    place = _free_place(index)
    entry = index.entries[place]
    entry["id"] = key
    entry["time"] = time
    entry["label"] = label
    entry["timeline"] = timeline
    entry["earlier"] = earlier
    entry["later"] = later
    if earlier != NONE:
        index.entries[earlier]["later"] = place
    if later != NONE:
        index.entries[later]["earlier"] = place
    if earlier == NONE and later == NONE:
        _put_in_bucket(index, place)
    _enqueue(index, place, kind)
    return place


@compiled(allocates=False)
def change_kind(index: Index, place: int, kind: int) -> None:
    """The entry becomes the newest of that kind, which must be of the same timeline."""
    _dequeue(index, place)
    _enqueue(index, place, kind)


@compiled(allocates=False)
def remove(index: Index, place: int) -> None:
    entry = index.entries[place]
    earlier = int(entry["earlier"])
    later = int(entry["later"])
    if earlier != NONE:
        index.entries[earlier]["later"] = later
    if later != NONE:
        index.entries[later]["earlier"] = earlier
    if _cursor(index, int(entry["timeline"]), entry["id"]) == place:
        _replace_cursor(index, place, later if later != NONE else earlier)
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
    room = index.room[0]
    place = int(room["free"])
    if place != NONE:
        room["free"] = index.entries[place]["newer"]
        return place
    _split_a_bucket(index)
    room["used"] += 1
    return int(room["used"]) - 1


@compiled(allocates=False)
def _bucket(index: Index, key: Any) -> int:
    room = index.room[0]
    bucket = int(np.int64(key & np.uint64(2 * room["round"] - 1)))
    return bucket if bucket < room["buckets"] else bucket - room["round"]


@compiled(allocates=False)
def _cursor(index: Index, timeline: int, key: Any) -> int:
    entries = index.entries
    place = np.int64(index.buckets[_bucket(index, key)])
    while place != NONE and not (entries[place]["id"] == key and entries[place]["timeline"] == timeline):
        place = entries[place]["same_bucket"]
    return int(place)


@compiled(allocates=False)
def _put_in_bucket(index: Index, place: int) -> None:
    bucket = _bucket(index, index.entries[place]["id"])
    index.entries[place]["same_bucket"] = index.buckets[bucket]
    index.buckets[bucket] = place


@compiled(allocates=False)
def _replace_cursor(index: Index, old: int, new: int) -> None:
    """With NONE, the timeline leaves the hash table."""
    entries = index.entries
    bucket = _bucket(index, entries[old]["id"])
    before = index.buckets[bucket]
    if before == old:
        index.buckets[bucket] = entries[old]["same_bucket"]
    else:
        while entries[before]["same_bucket"] != old:
            before = entries[before]["same_bucket"]
        entries[before]["same_bucket"] = entries[old]["same_bucket"]
    if new != NONE:
        _put_in_bucket(index, new)


@compiled(allocates=False)
def _split_a_bucket(index: Index) -> None:
    room = index.room[0]
    bucket = room["buckets"] - room["round"]
    place = np.int64(index.buckets[bucket])
    index.buckets[bucket] = NONE
    room["buckets"] += 1
    if room["buckets"] == 2 * room["round"]:
        room["round"] *= 2
    while place != NONE:
        next_place = index.entries[place]["same_bucket"]
        _put_in_bucket(index, int(place))
        place = next_place
