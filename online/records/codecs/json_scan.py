"""Finds the values in many JSON objects by compiled loops, which give up on any record that is not plainly right.

A field is known by the hash of its dotted name, which goes on from the hash of its prefix: `user.` for `age` within
`user`. A zero byte follows each record. JSON allows it nowhere, so it ends every loop.

A cell holds one field of one record: its value's kind, the span of its bytes in `data`, and its number. A record is
taken if the scan has read all of it. Any other is left to a slower reader.
"""

from typing import Any, NamedTuple

import numpy as np

from ....model import key_index
from ....model.arrays import Array
from ....model.compiled import compiled
from .cell_hashes import FNV_BASIS, FNV_PRIME, hash_with
from .cells import ABSENT, KIND, MAX_DEPTH, NULL, START, STOP, UNKNOWN, Cells, Scan, Wanted
from .json_values import CLOSE_OBJECT, DOT, OPEN_OBJECT, after_whitespace, byte_at, eight_bytes_at, read_value
from .renamed import with_renamed
from .spelling import BACKSLASH, COMMA, QUOTE, SPACE

_COLON = ord(":")
_BROKEN = -1  # as a place
_BUCKETS_PER_NAME = 4  # at least, so that few names share one

# A record mostly has the names of the one before, in their order, and comparing them is quicker than hashing anew.
_REMEMBERED_NAMES = 256  # a power of two; a record with more fields is only slower
# Where a name was spelt, with its quotes, the hashes of its prefix and of the whole dotted name, and its column.
_REMEMBERED_NAME = np.dtype(
    [("start", "i8"), ("size", "i8"), ("prefix", "u8"), ("hash", "u8"), ("column", "i8")], align=True
)


class _Plan(NamedTuple):
    """A `key_index` from dotted names to columns, and what `Wanted` says of each column."""

    name_hashes: Array
    heads: Array
    links: Array
    columns: Array  # of each name
    whole: Array
    takes_list: Array
    depths: Array


def scan_of(wanted: Wanted) -> Scan:
    """The scan that finds the `wanted` fields in JSON records."""
    plan = _plan_of(wanted)

    def scan(found: Cells, records: Array) -> None:
        prefixes = np.empty(MAX_DEPTH + 1, np.uint64)
        remembered = np.zeros(_REMEMBERED_NAMES, _REMEMBERED_NAME)
        _scan(found, records, plan, prefixes, remembered)

    return with_renamed(scan, wanted, defaults={})


def _plan_of(wanted: Wanted) -> _Plan:
    columns_by_hash = {}
    for name, column in wanted.columns.items():
        try:
            columns_by_hash[_hash_of_name(name.encode())] = column
        except UnicodeEncodeError:  # half a surrogate pair needs an escape, and the scan reads no name with one
            continue
    hashes = np.array(list(columns_by_hash), np.uint64)
    columns = np.array(list(columns_by_hash.values()), np.int64)
    heads, links = key_index.build_index(hashes, len(hashes), _BUCKETS_PER_NAME * len(hashes))
    return _Plan(hashes, heads, links, columns, wanted.whole, wanted.takes_list, wanted.depths)


def _hash_of_name(name: bytes) -> int:
    """FNV-1a, as the compiled scan computes it."""
    hashed = int(FNV_BASIS)
    for byte in name:
        hashed = (hashed ^ byte) * int(FNV_PRIME) % 2**64
    return hashed


@compiled(allocates=False, nogil=True)
def _scan(found: Cells, records: Array, plan: _Plan, prefixes: Array, remembered: Array) -> None:
    """Fill in the cells of `records`, and mark those that are taken. `prefixes` and `remembered` are working space."""
    prefixes[0] = FNV_BASIS
    for record in records:
        found.taken[record] = _scan_record(found, record, plan, prefixes, remembered)


@compiled(allocates=False, forceinline=True)
def _scan_record(found: Cells, record: int, plan: _Plan, prefixes: Array, remembered: Array) -> bool:
    """Fill in one record's cells. Returns whether it is an object of known fields, each once, and not all null.

    `prefixes` has the hash of the dotted prefix at each depth, and `remembered` the names of earlier records.
    """
    data = found.data
    place = after_whitespace(data, found.starts[record])
    if byte_at(data, place) != OPEN_OBJECT:
        return False
    depth = 0
    position = 0  # of the field in the record
    has_value = False
    while True:  # `place` is at the brace or the comma before a field
        position = (position + 1) & (_REMEMBERED_NAMES - 1)
        name = remembered[position]
        start = _read_name(data, after_whitespace(data, place + 1), prefixes[depth], plan, name)
        if start == _BROKEN:
            return False
        column = name["column"]
        if byte_at(data, start) == OPEN_OBJECT and (column == UNKNOWN or not plan.whole[column]) and depth < MAX_DEPTH:
            depth += 1
            prefixes[depth] = hash_with(name["hash"], DOT)
            place = start
            continue
        if column == UNKNOWN or found.cells[record, column, KIND] != ABSENT or depth < plan.depths[column]:
            return False

        kind, stop, number = read_value(data, start, plan.takes_list[column])
        if kind == ABSENT:
            return False
        found.cells[record, column, KIND] = kind
        found.cells[record, column, START] = start
        found.cells[record, column, STOP] = stop
        found.numbers[record, column] = number
        has_value |= kind != NULL

        place = after_whitespace(data, stop)
        while byte_at(data, place) == CLOSE_OBJECT:
            place = after_whitespace(data, place + 1)
            if depth == 0:
                return has_value and place == found.ends[record]
            depth -= 1
        if byte_at(data, place) != COMMA:
            return False


@compiled(allocates=False, forceinline=True)
def _read_name(data: Array, place: int, prefix: np.uint64, plan: _Plan, name: Any) -> int:
    """Read a field's name and its colon. Returns where its value starts, or `_BROKEN`, also for a name with an escape.

    `name` is the one that an earlier record had at this position. If this one differs, it is overwritten.
    """
    if byte_at(data, place) != QUOTE:
        return _BROKEN
    if not (name["prefix"] == prefix and _same_bytes(data, place, name["start"], name["size"])):
        stop, hashed = _hash_plain_bytes(data, place + 1, prefix)
        if byte_at(data, stop) != QUOTE:
            return _BROKEN
        name["start"] = place
        name["size"] = stop + 1 - place
        name["prefix"] = prefix
        name["hash"] = hashed
        name["column"] = _column_of(plan, hashed)
    place = after_whitespace(data, place + name["size"])
    if byte_at(data, place) != _COLON:
        return _BROKEN
    return after_whitespace(data, place + 1)


@compiled(allocates=False)
def _hash_plain_bytes(data: Array, place: int, hashed: np.uint64) -> tuple[int, np.uint64]:
    """Go on hashing up to the first quote, backslash or control character. Returns its place, and the hash."""
    while True:
        byte = byte_at(data, place)
        if byte < SPACE or byte in (QUOTE, BACKSLASH):
            return place, hashed
        hashed = hash_with(hashed, byte)
        place += 1


@compiled(allocates=False)
def _same_bytes(data: Array, place: int, other: int, size: int) -> bool:
    """Whether the `size` bytes at `place` equal those at `other`, compared eight at once. False if `size` is 0."""
    while size > 8 and eight_bytes_at(data, place) == eight_bytes_at(data, other):
        place += 8
        other += 8
        size -= 8
    differences = eight_bytes_at(data, place) ^ eight_bytes_at(data, other)
    return 0 < size <= 8 and differences << (64 - 8 * size) == 0  # the shift drops the bytes beyond `size`


@compiled(allocates=False, forceinline=True)
def _column_of(plan: _Plan, name_hash: np.uint64) -> int:
    """The column of the field whose dotted name has this hash, or `UNKNOWN`."""
    row = key_index.find(plan.name_hashes, plan.heads, plan.links, name_hash)
    return UNKNOWN if row == key_index.ABSENT else int(plan.columns[row])
