"""The join's index: what is known of each id, found by hash and kept in order of arrival.

An entry costs about 50 bytes. The hash table grows by one bucket at a time (linear hashing) and the arrays grow
in place, so no step takes longer because ten million events wait.
"""

from typing import Any, NamedTuple

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled

# The kinds of entry. Saved logs hold these numbers.
WAITING = 0  # an event
EARLY = 1  # a label without an event
JOINED = 2  # an event that has its label, by which a repeat of either is known
HELD = 3  # the label of an event that sits out its wait
CORRECTED = 4  # the latest label of a joined event, if that is not its first
SHOWN = 5  # where a caller has shown a chosen candidate. Its label is the position, or 0 for nowhere
KINDS = 6
NONE = 0  # no entry has this place
_GROWTH = 2**16

_LINKS = [(name, "i4") for name in ("older", "newer", "same_bucket")]
# `delay` is that of a JOINED entry's label. Several learners may hand on an older label after it.
ARRIVAL = np.dtype([("id", "u8"), ("time", "f8"), ("label", "f8"), ("serial", "i8"), ("digest", "u4"), ("delay", "f4")])
_ENTRY = np.dtype([*ARRIVAL.descr, *_LINKS, ("kind", "u1")])
_ORDER = np.dtype([(name, "i8") for name in ("oldest", "newest", "size")])
_ROOM = np.dtype([(name, "i8") for name in ("used", "free", "buckets", "round")])


class Index(NamedTuple):
    entries: Array
    buckets: Array
    orders: Array  # for each kind, the ends of its list
    room: Array  # one record. `round` is the power of two whose buckets are being split

    @classmethod
    def empty(cls) -> "Index":
        return cls(np.zeros(1, _ENTRY), np.zeros(1, np.int32), np.zeros(KINDS, _ORDER), np.array([(1, 0, 1, 1)], _ROOM))

    def size(self, kind: int) -> int:
        return int(self.orders["size"][kind])

    def in_order(self, kind: int) -> Array:
        """The entries of that kind, oldest first."""
        places, place, newer = [], int(self.orders["oldest"][kind]), self.entries["newer"]
        while place != NONE:
            places.append(place)
            place = int(newer[place])
        return self.entries[places]

    def make_room(self, more: int) -> None:
        """Call it before adding entries. It may move the arrays, so keep no view of them."""
        if (needed := int(self.room["used"][0]) + more) > len(self.entries):
            for array in (self.entries, self.buckets):
                array.resize(needed + min(needed, _GROWTH), refcheck=False)


@compiled(inline="always")
def _bucket(index: Index, key: Any) -> int:
    room = index.room[0]
    bucket = int(np.int64(key & np.uint64(2 * room["round"] - 1)))
    return bucket if bucket < room["buckets"] else bucket - room["round"]


@compiled()
def find(index: Index, kind: int, key: Any) -> int:
    entries, place = index.entries, index.buckets[_bucket(index, key)]
    while place != NONE and not (entries[place]["id"] == key and entries[place]["kind"] == kind):
        place = entries[place]["same_bucket"]
    return int(place)


@compiled()
def add(index: Index, kind: int, key: Any, time: float, label: float, serial: int, digest: int) -> int:
    """As the newest of its kind, which has no entry for `key` yet."""
    entries, room, order = index.entries, index.room[0], index.orders[kind]
    place = room["free"]
    if place == NONE:
        place, room["used"] = room["used"], room["used"] + 1
        _split_a_bucket(index)
    else:
        room["free"] = entries[place]["newer"]
    entry, bucket = entries[place], _bucket(index, key)
    entry["id"], entry["time"], entry["label"], entry["serial"], entry["kind"] = key, time, label, serial, kind
    entry["digest"], entry["same_bucket"], index.buckets[bucket] = digest, index.buckets[bucket], place
    entry["older"], entry["newer"] = order["newest"], NONE
    if order["newest"] == NONE:
        order["oldest"] = place
    else:
        entries[order["newest"]]["newer"] = place
    order["newest"], order["size"] = place, order["size"] + 1
    return place


@compiled()
def _split_a_bucket(index: Index) -> None:
    entries, buckets, room = index.entries, index.buckets, index.room[0]
    old = room["buckets"] - room["round"]
    place, buckets[old] = buckets[old], NONE
    room["buckets"] += 1
    if room["buckets"] == 2 * room["round"]:
        room["round"] *= 2
    while place != NONE:
        following, bucket = entries[place]["same_bucket"], _bucket(index, entries[place]["id"])
        entries[place]["same_bucket"], buckets[bucket] = buckets[bucket], place
        place = following


@compiled()
def remove(index: Index, place: int) -> None:
    """The entry's id, time, label and serial number can be read until the next `add`."""
    entries, entry = index.entries, index.entries[place]
    order, bucket = index.orders[entry["kind"]], _bucket(index, entry["id"])
    before = index.buckets[bucket]
    if before == place:
        index.buckets[bucket] = entry["same_bucket"]
    else:
        while entries[before]["same_bucket"] != place:
            before = entries[before]["same_bucket"]
        entries[before]["same_bucket"] = entry["same_bucket"]
    if entry["older"] == NONE:
        order["oldest"] = entry["newer"]
    else:
        entries[entry["older"]]["newer"] = entry["newer"]
    if entry["newer"] == NONE:
        order["newest"] = entry["older"]
    else:
        entries[entry["newer"]]["older"] = entry["older"]
    order["size"] -= 1
    entry["newer"], index.room[0]["free"] = index.room[0]["free"], place


@compiled(nogil=True)
def add_all(index: Index, kinds: Array, arrivals: Array) -> None:
    for place in range(len(arrivals)):
        own, kind = arrivals[place], np.int64(kinds[place])
        added = add(index, kind, own["id"], own["time"], own["label"], own["serial"], np.int64(own["digest"]))  # pyright: ignore[reportArgumentType]
        index.entries[added]["delay"] = own["delay"]
