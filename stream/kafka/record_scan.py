"""Reads the body of a usual record batch into columns, in compiled code that leaves the other threads running."""

from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...online.records import headers
from ...online.records.byte_column import NONE, copy_bytes
from ...online.records.codecs.cells import laid_out
from ...online.records.record_batch import (
    FIELDS,
    KEY_SIZE,
    OFFSET,
    PADDING,
    PARTITION,
    START,
    TIMESTAMP,
    TRACES_SIZE,
    RecordBatch,
)

SMALLEST_RECORD = 7
_BROKEN = -(2**62)
# The whole names of traces come first. From their prefix on, a name need only begin so; and after it they are unusual.
_TRACE_PREFIX = len(headers.TRACE_NAMES)
_NAMES, _NAME_EDGES = laid_out(
    [*headers.TRACE_NAMES, headers.TRACE_PREFIX, headers.CLOUDEVENT_PREFIX, *headers.SCHEMA_NAMES]
)
_DROPPED, _TRACE, _UNUSUAL = range(3)
_MOST_HEADERS, _MAX_HEADER_BYTES = headers.MOST_HEADERS, headers.MAX_HEADER_BYTES
_CAPITAL_A, _CAPITAL_Z = b"AZ"


def scanned(body: bytes | memoryview, count: int, topic: str, partition: int) -> RecordBatch | None:
    """Offsets and timestamps are from the batch's first. None if a header describes a record, or anything is amiss."""
    if not 0 <= count <= len(body) // SMALLEST_RECORD:
        return None
    fields, data = np.zeros((count, FIELDS), np.int64), np.empty(len(body) + PADDING, np.uint8)
    if (end := _scan(np.frombuffer(body, np.uint8), fields, data)) < 0:
        return None
    fields[:, PARTITION], data[end : end + PADDING] = partition, 0
    topics, other_headers = np.empty(count, object), np.empty(count, object)
    topics.fill(topic)
    other_headers.fill([])
    return RecordBatch(fields, data, topics, other_headers)


@compiled(allocates=False)
def _varint(body: Array, place: int) -> tuple[Any, int]:
    bits = 0
    for step in range(min(8, len(body) - place)):
        bits |= np.int64(body[place + step] & 0x7F) << 7 * step
        if body[place + step] < 0x80:
            return (bits >> 1) ^ -(bits & 1), place + step + 1
    return _BROKEN, len(body)


@compiled(allocates=False)
def _kind(name: Array) -> int:
    """As `kept_headers` takes it."""
    for byte in name:
        if byte > 126:
            return _UNUSUAL
    for known in range(len(_NAME_EDGES) - 1):
        start, size = _NAME_EDGES[known], _NAME_EDGES[known + 1] - _NAME_EDGES[known]
        if len(name) == size or (len(name) > size and known >= _TRACE_PREFIX):
            same = True
            for place in range(size):
                same &= name[place] + 32 * (_CAPITAL_A <= name[place] <= _CAPITAL_Z) == _NAMES[start + place]
            if same:
                return _TRACE if known <= _TRACE_PREFIX else _UNUSUAL
    return _DROPPED


@compiled(allocates=False)
def _has(packed: Array, name: Array) -> bool:
    """Whether one of these headers has that name."""
    place = np.int64(0)
    while place < len(packed):
        size, place = _varint(packed, place)
        if size == len(name):
            same = True
            for index in range(size):
                same &= packed[place + index] == name[index]
            if same:
                return True
        size, place = _varint(packed, place + size)
        place += max(size, 0)
    return False


@compiled(allocates=False)
def _copy_traces(body: Array, place: int, data: Array, first: int) -> tuple[int, int]:
    """From a record's count of headers. Returns the place after them or -1, and how many bytes it has written."""
    count, place = _varint(body, place)
    end, kept = first + 1, 0
    for _ in range(count):
        size, name = _varint(body, place)
        if not 0 <= size < len(body) - name:
            return -1, 0
        value_size, value = _varint(body, name + size)
        kind = _kind(body[name : name + size])
        if kind == _UNUSUAL or not NONE <= value_size <= len(body) - value:
            return -1, 0
        start, place = place, value + max(value_size, 0)
        if kind == _TRACE and size + max(value_size, 0) <= _MAX_HEADER_BYTES:
            if kept == _MOST_HEADERS or _has(data[first + 1 : end], body[name : name + size]):
                return -1, 0
            end, kept = copy_bytes(body, start, place - start, data, end), kept + 1
    data[first] = 2 * kept  # as a varint
    return place if count >= 0 else -1, end - first if kept else 0


@compiled(allocates=False, nogil=True)
def _scan(body: Array, fields: Array, data: Array) -> Any:
    """Returns how much of `data` it has filled, or -1."""
    place = end = np.int64(0)
    for record in range(len(fields)):
        length, first = _varint(body, place)
        stamp, place = _varint(body, first + 1)
        offset, place = _varint(body, place)
        if stamp == _BROKEN or offset <= (fields[record - 1, OFFSET] if record else -1):
            return -1
        fields[record, TIMESTAMP], fields[record, OFFSET], fields[record, START] = stamp, offset, end
        for field in range(KEY_SIZE, KEY_SIZE + 2):
            size, place = _varint(body, place)
            if not NONE <= size < len(body) - place:
                return -1
            fields[record, field], size = size, max(size, 0)
            copy_bytes(body, place, size, data, end)
            place, end = place + size, end + size
        data[end] = 0
        place, fields[record, TRACES_SIZE] = _copy_traces(body, place, data, end + 1)
        if place < 0 or place != first + length:
            return -1
        end += 1 + fields[record, TRACES_SIZE]
    return end if place == len(body) else -1
