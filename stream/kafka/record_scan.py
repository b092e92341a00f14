"""Reads the body of a usual record batch into a `RecordBatch`, in compiled code that leaves other threads running.

A record is: its length, a byte of attributes, its time and its offset as differences from the batch's first, its key,
its value, and a count of headers, each a name and a value. Bytes come after their size, which is -1 for a null, and
each number is a zigzag varint. The loops give up on anything unusual, and `batches.py` then takes a slower way.
"""

from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...online.records.byte_column import NONE, copy_bytes, laid_out
from ...online.records.headers import (
    CLOUDEVENT_PREFIX,
    MAX_HEADER_BYTES,
    MOST_HEADERS,
    SCHEMA_NAMES,
    TRACE_NAMES,
    TRACE_PREFIX,
)
from ...online.records.record_batch import (
    FIELDS,
    KEY_SIZE,
    OFFSET,
    PADDING,
    PARTITION,
    START,
    TIMESTAMP,
    TRACES_SIZE,
    VALUE_SIZE,
    RecordBatch,
)
from ...online.records.wire import signed_varint

SMALLEST_RECORD = 7  # bytes: one for each of its fields
_MAX_NUMBER_BYTES = 8  # 56 bits, so that adding the batch's first offset or time cannot overflow
_BROKEN = -(2**62)  # as a number; it is below any that can be read
_GIVE_UP = -1  # as a place

_DROPPED, _TRACE, _UNUSUAL = range(3)  # kinds of headers
_KNOWN_HEADERS = [  # a name, whether a header need only begin with it, and its kind
    *((name, False, _TRACE) for name in TRACE_NAMES),
    (TRACE_PREFIX, True, _TRACE),
    *((name, True, _UNUSUAL) for name in (CLOUDEVENT_PREFIX, *SCHEMA_NAMES)),
]
_KNOWN_NAMES, _KNOWN_EDGES = laid_out([name for name, _, _ in _KNOWN_HEADERS])
_KNOWN_IS_PREFIX = np.array([is_prefix for _, is_prefix, _ in _KNOWN_HEADERS])
_KNOWN_KINDS = np.array([kind for _, _, kind in _KNOWN_HEADERS])
_CAPITAL_A = ord("A")
_CAPITAL_Z = ord("Z")
_TO_LOWER_CASE = ord("a") - ord("A")
_LAST_PRINTABLE = ord("~")


def scanned(body: bytes | memoryview, count: int, topic: str, partition: int) -> RecordBatch | None:
    """The `count` records in `body`, with offsets and timestamps that count from the batch's first.

    None if a header describes a record, or anything is amiss.
    """
    if not 0 <= count <= len(body) // SMALLEST_RECORD:
        return None
    fields = np.zeros((count, FIELDS), np.int64)
    data = np.empty(len(body) + PADDING, np.uint8)
    end = _scan(np.frombuffer(body, np.uint8), fields, data)
    if end == _GIVE_UP:
        return None
    fields[:, PARTITION] = partition
    data[end : end + PADDING] = 0
    topics = np.empty(count, object)
    topics.fill(topic)
    unpacked_headers = np.empty(count, object)
    unpacked_headers.fill([])
    return RecordBatch(fields, data, topics, unpacked_headers)


@compiled(allocates=False, nogil=True)
def _scan(body: Array, fields: Array, data: Array) -> Any:
    """Fill in a `RecordBatch`'s `fields` and `data` from `body`. Returns the bytes of `data` used, or `_GIVE_UP`."""
    place = np.int64(0)
    end = np.int64(0)
    previous_offset = -1
    for record in range(len(fields)):
        length, start = _read_number(body, place)
        timestamp, place = _read_number(body, start + 1)  # after the attributes
        offset, place = _read_number(body, place)
        if timestamp == _BROKEN or offset <= previous_offset:
            return _GIVE_UP
        previous_offset = offset
        fields[record, TIMESTAMP] = timestamp
        fields[record, OFFSET] = offset
        fields[record, START] = end
        for size_field in range(KEY_SIZE, VALUE_SIZE + 1):  # the key, and then the value
            size, place = _read_number(body, place)
            if not NONE <= size < len(body) - place:
                return _GIVE_UP
            fields[record, size_field] = size
            end = copy_bytes(body, place, size, data, end)
            place += max(size, 0)
        data[end] = 0
        end += 1
        place, traces_size = _copy_traces(body, place, data, end)
        if place == _GIVE_UP or place != start + length:
            return _GIVE_UP
        fields[record, TRACES_SIZE] = traces_size
        end += traces_size
    return end if place == len(body) else _GIVE_UP


@compiled(allocates=False, forceinline=True)
def _read_number(body: Array, place: int) -> tuple[Any, int]:
    """The varint at `place` and the place after it. If it is too long or cut off: `_BROKEN`, and the body's end."""
    limit = min(place + _MAX_NUMBER_BYTES, len(body))
    number, place = signed_varint(body, place, limit)
    if place > limit:
        return _BROKEN, len(body)
    return number, place


@compiled(allocates=False, forceinline=True)
def _copy_traces(body: Array, place: int, data: Array, first: int) -> tuple[int, int]:
    """Read a record's headers at `place`, and copy those of a trace to `first` in `data`, after their count.

    Returns the place after the headers or `_GIVE_UP`, and the size of the copy, which is 0 if there is no trace.
    """
    count, place = _read_number(body, place)
    if count < 0:
        return _GIVE_UP, 0
    end = first + 1  # the count takes one byte
    kept = 0
    for _ in range(count):
        header_start = place
        name_size, name_start = _read_number(body, header_start)
        if not 0 <= name_size < len(body) - name_start:
            return _GIVE_UP, 0
        name = body[name_start : name_start + name_size]
        kind = _header_kind(name)
        value_size, value_start = _read_number(body, name_start + name_size)
        if kind == _UNUSUAL or not NONE <= value_size <= len(body) - value_start:
            return _GIVE_UP, 0
        value_size = max(value_size, 0)
        place = value_start + value_size
        if kind == _TRACE and name_size + value_size <= MAX_HEADER_BYTES:
            if kept == MOST_HEADERS or _has_header(data[first + 1 : end], name):
                return _GIVE_UP, 0
            end = copy_bytes(body, header_start, place - header_start, data, end)
            kept += 1
    data[first] = 2 * kept  # as a zigzag varint
    return place, end - first if kept else 0


@compiled(allocates=False, forceinline=True)
def _header_kind(name: Array) -> int:
    """Whether the header of this name is part of a trace, is dropped, or is unusual and left to `kept_headers`."""
    for byte in name:
        if byte > _LAST_PRINTABLE:
            return _UNUSUAL
    for known in range(len(_KNOWN_KINDS)):
        start = _KNOWN_EDGES[known]
        size = _KNOWN_EDGES[known + 1] - start
        if len(name) == size or (len(name) > size and _KNOWN_IS_PREFIX[known]):
            same = True
            for index in range(size):
                same &= _lower_case(name[index]) == _KNOWN_NAMES[start + index]
            if same:
                return _KNOWN_KINDS[known]
    return _DROPPED


@compiled(allocates=False)
def _lower_case(byte: int) -> int:
    return byte + _TO_LOWER_CASE if _CAPITAL_A <= byte <= _CAPITAL_Z else byte


@compiled(allocates=False, forceinline=True)
def _has_header(headers: Array, name: Array) -> bool:
    """Whether one of these packed headers, which are checked already and lack their count, has that name."""
    place = np.int64(0)
    while place < len(headers):
        name_size, place = _read_number(headers, place)
        if name_size == len(name):
            same = True
            for index in range(name_size):
                same &= headers[place + index] == name[index]
            if same:
                return True
        value_size, place = _read_number(headers, place + name_size)
        place += max(value_size, 0)
    return False
