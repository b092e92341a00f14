"""A hash table from a 64-bit key to its row, by separate chaining.

The caller keeps the keys, one in each row of an array. The index is two more arrays:

    heads  int32 [buckets]  the first row in each bucket's chain, or ABSENT
    links  int32 [rows]     the row that follows each row in its chain, or ABSENT

A key's bucket is its low bits, so keys must be hashes already, or else consecutive numbers. Chains let one key leave
without moving the others. The index follows from the keys, so a saved version does not hold it.

There may be any number of buckets, as in linear hashing (Litwin, 1980). So an index that is too large to build again
without a pause can grow by a few buckets at a time, with `split_buckets`.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array, with_room
from .compiled import compiled
from .double_buffer import cache_of

ABSENT = -1  # in place of a row


class _CachedIndex(NamedTuple):
    """An index that is kept beside a double buffer, with its own copy of the keys that it was made for."""

    keys: Array  # with spare rows
    size: int  # how many of them are in use
    heads: Array
    links: Array


def build_index(keys: Array, size: int, min_buckets: int = 0) -> tuple[Array, Array]:
    """The heads and the links of the first `size` keys, with room for the other rows of `keys`."""
    buckets = 1 << max(len(keys), min_buckets).bit_length()
    heads = np.full(buckets, ABSENT, np.int32)
    links = np.empty(len(keys), np.int32)
    _link_all(keys, heads, links, size)
    return heads, links


def index_of(keys: Array, size: int) -> tuple[Array, Array]:
    """The heads and the links of the first `size` keys. It is quick where only a few have changed since last time.

    That is so in a process that follows a learner's changes, whose keys lie in a double buffer. The index of the
    buffer's earlier state is then mended, and not built again.
    """
    cache = cache_of(keys)
    if cache is None:
        return build_index(keys, size)
    cached: _CachedIndex | None = cache.get("index")
    if cached is not None and 0 < cached.size <= size <= len(cached.keys):
        _relink(cached.keys, cached.heads, cached.links, cached.size, keys[:size])
        cached = cached._replace(size=size)
    else:
        copied_keys = with_room(keys, len(keys) + 1)  # asking for one more row gives a copy, with room to grow
        cached = _CachedIndex(copied_keys, size, *build_index(copied_keys, size))
    cache["index"] = cached
    return cached.heads, cached.links


@compiled(inline="always")
def _mask_for(highest: int) -> int:
    """The lowest number of the form 2**n - 1 that is at least `highest`, which must be below 2**32."""
    mask = highest | (highest >> 1)
    mask |= mask >> 2
    mask |= mask >> 4
    mask |= mask >> 8
    return mask | (mask >> 16)


@compiled(inline="always")
def _bucket(heads: Array, key: np.uint64) -> int:
    """The key's low bits, or one bit fewer if there is no such bucket."""
    mask = _mask_for(len(heads) - 1)
    bucket = int(np.int64(key & np.uint64(mask)))
    return bucket if bucket < len(heads) else bucket & (mask >> 1)


@compiled(inline="always")
def link(keys: Array, heads: Array, links: Array, row: int) -> None:
    """Add `row`, whose key is already in `keys`, at the front of its chain."""
    bucket = _bucket(heads, keys[row])
    links[row] = heads[bucket]
    heads[bucket] = row


@compiled(inline="always")
def _link_last(keys: Array, heads: Array, links: Array, row: int) -> None:
    """Add `row` at the end of its key's chain, behind the earlier keys, which tend to be looked up more often."""
    bucket = _bucket(heads, keys[row])
    links[row] = ABSENT
    last = heads[bucket]
    if last == ABSENT:
        heads[bucket] = row
    else:
        while links[last] != ABSENT:
            last = links[last]
        links[last] = row


@compiled(allocates=False)
def unlink(keys: Array, heads: Array, links: Array, row: int) -> None:
    """Take `row` out of its chain. Call it before the row's key is overwritten."""
    bucket = _bucket(heads, keys[row])
    previous = heads[bucket]
    if previous == row:
        heads[bucket] = links[row]
        return
    while links[previous] != row:
        previous = links[previous]
    links[previous] = links[row]


@compiled(inline="always")
def find(keys: Array, heads: Array, links: Array, key: np.uint64) -> int:
    """The row of `key`, or ABSENT."""
    return _search(keys, links, heads[_bucket(heads, key)], key)


@compiled(inline="always")
def find_next(keys: Array, links: Array, row: int) -> int:
    """A further row with the same key as `row`, or ABSENT. Starting from `find`, it gives each of them once."""
    return _search(keys, links, links[row], keys[row])


@compiled(inline="always")
def _search(keys: Array, links: Array, first_row: int, key: np.uint64) -> int:
    """The first row with `key` in the chain that goes on from `first_row`, or ABSENT."""
    row = first_row
    # An unsigned index spares numba its check for a negative one.
    while row != ABSENT and keys[np.uint32(row)] != key:
        row = links[np.uint32(row)]
    return int(row)


@compiled(nogil=True)
def find_all(keys: Array, heads: Array, links: Array, wanted: Array) -> Array:
    """int64 [n]: the row of each of the `wanted` keys, or ABSENT."""
    rows = np.empty(len(wanted), np.int64)
    for place in range(len(wanted)):
        rows[place] = find(keys, heads, links, wanted[place])
    return rows


@compiled(allocates=False)
def find_or_add_all(keys: Array, heads: Array, links: Array, size: int, wanted: Array, rows: Array) -> int:
    """Write the row of each `wanted` key into `rows`. A new key takes the next row after the `size` in use.

    `keys` and `links` must have room for all of `wanted`. Returns the new size.
    """
    for place in range(len(wanted)):
        row = find(keys, heads, links, wanted[place])
        if row == ABSENT:
            row = size
            keys[row] = wanted[place]
            _link_last(keys, heads, links, row)
            size += 1
        rows[place] = row
    return size


@compiled(allocates=False)
def split_buckets(keys: Array, heads: Array, links: Array, old_buckets: int) -> None:
    """Mend an index whose `heads` have been lengthened from `old_buckets`, which is at least 1.

    Each new bucket takes its keys from one earlier bucket, so the cost goes by how many were added.
    """
    for bucket in range(old_buckets, len(heads)):
        split = bucket & (_mask_for(bucket) >> 1)
        row = heads[split]
        heads[split] = ABSENT
        heads[bucket] = ABSENT
        while row != ABSENT:
            next_row = links[row]
            link(keys, heads[: bucket + 1], links, row)
            row = next_row


@compiled(nogil=True)
def _link_all(keys: Array, heads: Array, links: Array, size: int) -> None:
    """Fill an empty index. The earliest keys tend to be the commonest, so they end at the front of their chains."""
    for row in range(size - 1, -1, -1):
        link(keys, heads, links, row)


@compiled(nogil=True)
def _relink(keys: Array, heads: Array, links: Array, size: int, new_keys: Array) -> None:
    """Turn `keys`, of which `size` are in use, and their index into those of `new_keys`. Equal rows are left alone."""
    for row in range(len(new_keys)):
        if row < size:
            if keys[row] == new_keys[row]:
                continue
            unlink(keys, heads, links, row)
        keys[row] = new_keys[row]
        link(keys, heads, links, row)
