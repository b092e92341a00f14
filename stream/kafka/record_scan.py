"""Reads the body of a usual record batch into columns, in compiled code that leaves the other threads running."""

from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...online.records.record_batch import (
    FIELDS,
    KEY_SIZE,
    NONE,
    OFFSET,
    PADDING,
    PARTITION,
    START,
    TIMESTAMP,
    RecordBatch,
    copy_bytes,
)

_SMALLEST_RECORD = 7
_BROKEN = -(2**62)


def scanned(body: bytes | memoryview, count: int, topic: str, partition: int) -> RecordBatch | None:
    """Offsets and timestamps are from the batch's first. None if a record has headers, or anything is amiss."""
    if not 0 <= count <= len(body) // _SMALLEST_RECORD:
        return None
    fields, data = np.zeros((count, FIELDS), np.int64), np.empty(len(body) + PADDING, np.uint8)
    if (end := _scan(np.frombuffer(body, np.uint8), fields, data)) < 0:
        return None
    fields[:, PARTITION], data[end : end + PADDING] = partition, 0
    topics, headers = np.empty(count, object), np.empty(count, object)
    topics.fill(topic)
    headers.fill([])
    return RecordBatch(fields, data, topics, headers)


@compiled(allocates=False)
def _varint(body: Array, place: int) -> tuple[Any, int]:
    bits = 0
    for step in range(min(8, len(body) - place)):
        bits |= np.int64(body[place + step] & 0x7F) << 7 * step
        if body[place + step] < 0x80:
            return (bits >> 1) ^ -(bits & 1), place + step + 1
    return _BROKEN, len(body)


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
        if place >= len(body) or body[place] or place + 1 != first + length:
            return -1
        data[end] = 0
        place, end = place + 1, end + 1
    return end if place == len(body) else -1
