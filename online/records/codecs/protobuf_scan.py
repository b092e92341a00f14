"""Finds the values in many Protobuf records of one schema, by compiled loops that follow `protobuf_plan.py`.

Messages and fields go by their rows in the plan. A value becomes a cell, with its spelling as JSON after the records in
`data`. `place` is how far a record has been read, and `end` where the present message ends. A loop gives up on a record
by returning a place beyond that end. See https://protobuf.dev/programming-guides/encoding/.

A cell holds one field of one record: its value's kind, the span of its spelling, and its number. A record is taken if
the scan has read all of it. Any other is left to a slower reader.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.compiled import compiled
from ..wire import as_float, little_endian, varint, zigzag
from .cells import (
    EXACT,
    FLOAT,
    INTRICATE,
    KIND,
    MAX_DEPTH,
    NULL,
    NUMBER,
    TIME_KINDS,
    UNKNOWN,
    Cells,
    Scan,
    Wanted,
    store_cell,
)
from .protobuf_plan import (
    BOOLEAN,
    EIGHT_BYTES,
    ENUM,
    FLOATING,
    MESSAGE,
    NO_DEFAULT,
    NULL_DEFAULT,
    OTHER,
    SIGNED,
    SIZED,
    STRING,
    STRINGS,
    TIMESTAMP,
    UNSIGNED,
    VARINT,
    WIRE_TYPE_BITS,
    ZIGZAG,
    Plan,
    Planner,
)
from .renamed import with_renamed
from .spelling import append_text, has_room, spell_empty_list, spell_symbol, spell_text, spell_truth, spell_whole

_NOT_FOUND = -1
_ONE_INDEX = 2  # a record begins with a zigzag count of message indexes; 0 stands for the first message
_WIRE_TYPE_MASK = (1 << WIRE_TYPE_BITS) - 1
_SECONDS_TAG = (1 << WIRE_TYPE_BITS) | VARINT  # in a Timestamp
_NANOS_TAG = (2 << WIRE_TYPE_BITS) | VARINT
_MAX_SECONDS = EXACT // 2**20  # so that their microseconds are exact as a float
_MICROSECONDS_KIND = TIME_KINDS["timestamp-micros"]
# Where to go on once a nested message is read.
_ENCLOSING = np.dtype([("message", "i8"), ("end", "i8"), ("next_field", "i8")], align=True)


def scan_of(messages: Sequence[Any], well_known: Collection[str], wanted: Wanted) -> Scan:
    """The scan that finds the `wanted` fields. `messages` are the descriptors at the schema's top level."""
    planner = Planner(messages, well_known, wanted)
    plan = planner.plan()
    defaults = planner.defaults

    def scan(found: Cells, records: Array) -> None:
        sent_by = np.full(len(plan.rows), -1)
        enclosing = np.empty(MAX_DEPTH + 2, _ENCLOSING)
        _scan(found, records, plan, sent_by, enclosing)

    def scan_by_message(found: Cells, records: Array) -> None:
        """Scan the records of each top-level message apart, since its defaults decide among a column's names."""
        starts = found.starts[records]
        indexes = np.where(found.data[starts] == _ONE_INDEX, found.data[starts + 1] >> 1, 0)
        for index in np.unique(indexes).tolist():
            scan_and_merge = with_renamed(scan, wanted, defaults.get(index, {}))
            scan_and_merge(found, records[indexes == index])

    return scan_by_message if wanted.renamed else scan


@compiled(allocates=False, nogil=True)
def _scan(found: Cells, records: Array, plan: Plan, sent_by: Array, enclosing: Array) -> None:
    """Fill in the cells of `records`, and mark those that are taken. `sent_by` and `enclosing` are working space."""
    for record in records:
        found.taken[record] = _scan_record(found, record, plan, sent_by, enclosing)


@compiled(allocates=False, forceinline=True)
def _scan_record(found: Cells, record: int, plan: Plan, sent_by: Array, enclosing: Array) -> bool:
    """Fill in one record's cells. Returns whether all its fields were read, and none came twice.

    `sent_by` [rows] has the last record that sent each field or oneof. `enclosing` is a stack of the outer messages.
    """
    data = found.data
    end = found.ends[record]
    message, place = _read_message_index(data, found.starts[record], end)
    if not 0 <= message < plan.message_count:
        return False
    field = plan.rows[message]["first"]
    depth = 0
    while True:
        if place >= end:
            if not _store_defaults(found, record, plan, message, sent_by, end):
                return False
            if depth == 0:
                return True
            depth -= 1
            message = enclosing[depth]["message"]
            end = enclosing[depth]["end"]
            field = enclosing[depth]["next_field"]
            continue

        tag, place = varint(data, place, end)
        field = _field_with_tag(plan.rows, message, tag, field)
        if field == _NOT_FOUND:
            return False
        row = plan.rows[field]
        if sent_by[row["oneof"]] == record or row["type"] == OTHER:
            return False
        sent_by[row["oneof"]] = record
        bits, place, size = _read_payload(data, place, end, row["tag"] & _WIRE_TYPE_MASK)
        if not 0 <= size <= end - place:
            return False

        if row["type"] == MESSAGE:
            enclosing[depth]["message"] = message
            enclosing[depth]["end"] = end
            enclosing[depth]["next_field"] = field + 1
            depth += 1
            message = field
            end = place + size
            field = row["first"]
        else:
            place = _store_value(found, record, plan, row, bits, place, size, end)
            if place > end:
                return False
            field += 1


@compiled(allocates=False)
def _read_message_index(data: Array, start: int, end: int) -> tuple[Any, int]:
    """Which top-level message a record holds, and where it begins. `_NOT_FOUND` for a nested one, or a long index."""
    if start < end and data[start] == 0:
        return 0, start + 1
    if start + 1 < end and data[start] == _ONE_INDEX:
        bits = np.int64(data[start + 1])
        if bits < 0x80 and not bits & 1:  # a zigzag varint of one byte, and not negative
            return bits >> 1, start + 2
    return _NOT_FOUND, start


@compiled(allocates=False, forceinline=True)
def _field_with_tag(rows: Array, message: int, tag: np.uint64, expected: int) -> int:
    """The field of `message` that has `tag`, or `_NOT_FOUND`. Most come in order, so it looks from `expected` on."""
    first = rows[message]["first"]
    stop = rows[message]["stop"]
    field = expected
    for _ in range(stop - first):
        if field >= stop:
            field = first
        if np.uint64(rows[field]["tag"]) == tag:
            return field
        field += 1
    return _NOT_FOUND


@compiled(allocates=False, forceinline=True)
def _read_payload(data: Array, place: int, end: int, wire_type: int) -> tuple[np.uint64, int, Any]:
    """Read what follows a tag. Returns a number's bits, and the place and size of the bytes that follow any varint.

    The caller must check that those bytes end by `end`.
    """
    if wire_type in (VARINT, SIZED):
        bits, place = varint(data, place, end)
        return bits, place, np.int64(bits) if wire_type == SIZED else 0
    size = 8 if wire_type == EIGHT_BYTES else 4
    bits = little_endian(data, place, size) if size <= end - place else np.uint64(0)
    return bits, place, size


@compiled(allocates=False, forceinline=True)
def _store_defaults(found: Cells, record: int, plan: Plan, message: int, sent_by: Array, end: int) -> bool:
    """Fill in the cells of the fields of `message` that have a default and were not sent. Returns whether it could."""
    for field in range(plan.rows[message]["first"], plan.rows[message]["stop"]):
        row = plan.rows[field]
        if sent_by[field] == record or row["default"] == NO_DEFAULT:
            continue
        if row["column"] == UNKNOWN:
            return False
        if row["default"] == NULL_DEFAULT:
            found.cells[record, row["column"], KIND] = NULL
        elif _store_value(found, record, plan, row, np.uint64(0), end, np.int64(0), end) > end:  # no bits, no bytes
            return False
    return True


@compiled(allocates=False, forceinline=True)
def _store_value(
    found: Cells, record: int, plan: Plan, row: Any, bits: np.uint64, place: int, size: int, end: int
) -> int:
    """Fill in a field's cell, from its `bits` or its `size` bytes at `place`. Returns the place after the value."""
    data = found.data
    value_type = row["type"]
    start = found.used[0]
    if row["column"] == UNKNOWN or not has_room(data, start + len(plan.symbols.data), size):
        return end + 1
    whole = zigzag(bits) if value_type == ZIGZAG else np.int64(bits)
    if not _is_in_range(whole, value_type == UNSIGNED, row["bits"]):
        return end + 1

    kind = NUMBER
    number = np.nan
    stop = start
    after = place + size
    if value_type in (SIGNED, UNSIGNED, ZIGZAG):
        stop = spell_whole(data, start, whole)
        number = float(whole)
    elif value_type == FLOATING:
        kind = FLOAT
        number = as_float(bits, size)
    elif value_type == STRING:
        stop, kind = spell_text(data, start, data, place, size)
    elif value_type == BOOLEAN:
        stop = spell_truth(data, start, whole != 0)
        number = 1.0 if whole else 0.0
    elif value_type == STRINGS:
        kind = INTRICATE
        stop, after = _spell_strings(data, start, place, size, end, row["tag"])
        if after > end:
            return end + 1
    elif value_type == TIMESTAMP:
        kind = _MICROSECONDS_KIND
        number = _read_timestamp(data, place, after)
        if np.isnan(number):
            return end + 1
    elif value_type == ENUM:
        symbol = _symbol_numbered(plan.symbol_numbers, row, whole)
        if symbol == _NOT_FOUND:
            return end + 1
        stop, kind = spell_symbol(data, start, plan.symbols, symbol)
    else:
        return end + 1
    store_cell(found, record, row["column"], kind, number, stop)
    return after


@compiled(allocates=False)
def _is_in_range(whole: int, unsigned: bool, bits: int) -> bool:
    """Whether `whole` fits a type of 32 or 64 bits. A uint64 from 2**63 on has become negative, and is refused."""
    if unsigned:
        return whole >= 0 and (bits == 64 or whole < 2**32)
    return bits == 64 or -(2**31) <= whole < 2**31


@compiled(allocates=False)
def _symbol_numbered(symbol_numbers: Array, row: Any, number: int) -> int:
    """The first symbol of the enum in `row` that is sent as `number`, or `_NOT_FOUND`."""
    for symbol in range(row["first"], row["stop"]):
        if symbol_numbers[symbol] == number:
            return symbol
    return _NOT_FOUND


@compiled(allocates=False)
def _read_timestamp(data: Array, place: int, end: int) -> float:
    """A `google.protobuf.Timestamp` in microseconds since 1970. NaN if it is unusual or out of range."""
    seconds = np.int64(0)
    if place < end and data[place] == _SECONDS_TAG:
        bits, place = varint(data, place + 1, end)
        seconds = np.int64(bits)
    nanos = np.int64(0)
    if place < end and data[place] == _NANOS_TAG:
        bits, place = varint(data, place + 1, end)
        nanos = np.int64(bits)
    if place == end and -_MAX_SECONDS < seconds < _MAX_SECONDS and 0 <= nanos < 10**9:
        return float(seconds * 10**6 + nanos // 1000)
    return np.nan


@compiled(allocates=False)
def _spell_strings(data: Array, start: int, place: int, size: Any, end: int, tag: int) -> tuple[int, int]:
    """Spell a repeated string as a JSON list at `start`: the `size` bytes at `place`, and those that follow with `tag`.

    Returns where the list stops, and the place after the last string.
    """
    stop = spell_empty_list(data, start)
    while 0 <= size <= end - place and has_room(data, stop, size):
        stop = append_text(data, stop, place, size)
        place += size
        next_tag, after_tag = varint(data, place, end)
        if next_tag != np.uint64(tag):
            return stop, place
        bits, place = varint(data, after_tag, end)
        size = np.int64(bits)
    return stop, end + 1
