"""Finds a key's row. Each bucket is a chain of rows, so that one key can leave without moving the others.

`heads` holds the first row of each chain, and `links` the next row after each. Both follow from the keys, so a
version does not hold them.
"""

import numpy as np

from ...arrays import Array, with_room
from ...compiled import compiled
from ...double_buffer import cache_of

ABSENT = -1


def build_index(keys: Array, size: int) -> tuple[Array, Array]:
    """The heads and the links of the first `size` keys, with room for the rest."""
    heads, links = np.full(1 << len(keys).bit_length(), ABSENT, np.int32), np.empty(len(keys), np.int32)
    _link_all(keys, heads, links, size)
    return heads, links


def index_of(keys: Array, size: int) -> tuple[Array, Array]:
    """As `build_index`. For keys that a delta has changed, it mends the index of their earlier state."""
    if (cache := cache_of(keys)) is None:
        return build_index(keys, size)
    known, count, heads, links = cache.get("index") or (keys[:0], 0, keys[:0], keys[:0])
    if count <= size <= len(known) and count:
        _relink(known, heads, links, count, keys[:size])
    else:
        known = with_room(keys, len(keys) + 1)
        heads, links = build_index(known, size)
    cache["index"] = known, size, heads, links
    return heads, links


@compiled(inline="always")
def _bucket(heads: Array, key: np.uint64) -> int:
    return int(np.int64(key & np.uint64(len(heads) - 1)))


@compiled(inline="always")
def link(keys: Array, heads: Array, links: Array, row: int) -> None:
    bucket = _bucket(heads, keys[row])
    links[row], heads[bucket] = heads[bucket], row


@compiled()
def unlink(keys: Array, heads: Array, links: Array, row: int) -> None:
    bucket = _bucket(heads, keys[row])
    before = heads[bucket]
    if before == row:
        heads[bucket] = links[row]
        return
    while links[before] != row:
        before = links[before]
    links[before] = links[row]


@compiled(inline="always")
def find(keys: Array, heads: Array, links: Array, key: np.uint64) -> int:
    row = heads[_bucket(heads, key)]
    while row != ABSENT and keys[row] != key:
        row = links[row]
    return int(row)


@compiled(nogil=True)
def find_all(keys: Array, heads: Array, links: Array, wanted: Array) -> Array:
    rows = np.empty(len(wanted), np.int64)
    for place, key in enumerate(wanted):
        rows[place] = find(keys, heads, links, key)
    return rows


@compiled(nogil=True)
def _link_all(keys: Array, heads: Array, links: Array, size: int) -> None:
    for row in range(size):
        link(keys, heads, links, row)


@compiled(nogil=True)
def _relink(known: Array, heads: Array, links: Array, count: int, keys: Array) -> None:
    for row in range(len(keys)):
        if row >= count or known[row] != keys[row]:
            if row < count:
                unlink(known, heads, links, row)
            known[row] = keys[row]
            link(known, heads, links, row)
