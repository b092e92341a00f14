"""Writes a record batch in compiled code, and gives it to aiokafka's producer as that one's own builder would."""

import struct
from typing import Any

import google_crc32c
import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...online.records.byte_column import ByteColumn, copy_bytes
from .batches import CHECKED_FROM, HEAD, TRANSACTIONAL
from .record_scan import SMALLEST_RECORD

_HEAD_BYTES = HEAD.size
_MAGIC, _UNCOUNTED = 2, 12  # a batch's length leaves out its first bytes
_ColumnArrays = tuple[Array, Array, Array]


class OutgoingBatch:
    def __init__(
        self, times: Array, columns: list[ByteColumn], places: Array, most_bytes: int, transactional: bool
    ) -> None:
        """With as many of the messages at `places` as fit, and at least one. `columns` are keys, values and headers."""
        if any(len(own) != len(times) for own in columns):  # the compiled loop checks no bounds
            raise ValueError("the messages' keys, values, headers and times differ in number")
        self._data, self._count, latest = _write(times, *(own.arrays for own in columns), places, most_bytes)
        self._about = TRANSACTIONAL * transactional, self._count - 1, times[places[0]], latest
        self._producer = -1, -1, 0

    def record_count(self) -> int:
        return self._count

    def size(self) -> int:
        return len(self._data)

    def close(self) -> None:
        """The producer calls it when a transaction ends."""

    def closed(self) -> bool:
        return True

    def _set_producer_state(self, producer_id: int, epoch: int, base_sequence: int) -> None:
        self._producer = producer_id, epoch, base_sequence

    def _build(self) -> bytes:
        data = self._data.data
        HEAD.pack_into(data, 0, 0, len(data) - _UNCOUNTED, -1, _MAGIC, 0, *self._about, *self._producer, self._count)
        struct.pack_into(">I", data, CHECKED_FROM - 4, google_crc32c.value(data[CHECKED_FROM:]))
        return data.tobytes()


def compile_writer() -> None:
    """Now, rather than while an event waits."""
    OutgoingBatch(np.zeros(1, np.int64), [ByteColumn.of([None])] * 3, np.zeros(1, np.int64), 0, False)


@compiled(allocates=False)
def _write_varint(data: Array, place: int, number: int) -> int:
    """Returns the place after it."""
    bits = np.uint64((number << 1) ^ (number >> 63))
    while bits >= np.uint64(0x80):
        data[place], bits, place = bits | np.uint64(0x80), bits >> np.uint64(7), place + 1
    data[place] = bits
    return place + 1


@compiled(allocates=False)
def _varint_size(number: int) -> int:
    bits, size = np.uint64((number << 1) ^ (number >> 63)), 1
    while bits >= np.uint64(0x80):
        bits, size = bits >> np.uint64(7), size + 1
    return size


@compiled(nogil=True)
def _write(
    times: Array, keys: _ColumnArrays, values: _ColumnArrays, headers: _ColumnArrays, places: Array, most_bytes: int
) -> tuple[Array, Any, Any]:
    """The batch with room for its head, its count of records, and their latest time."""
    lengths = np.empty(min(len(places), 1 + max(most_bytes, 0) // SMALLEST_RECORD), np.int64)
    first_time = times[places[0]]
    end, count, latest = _HEAD_BYTES, np.int64(0), first_time
    for place in places[: len(lengths)]:
        length = 1 + _varint_size(times[place] - first_time) + _varint_size(count) + max(headers[2][place], 1)
        for size in (keys[2][place], values[2][place]):
            length += _varint_size(size) + max(size, 0)
        if count and end + _varint_size(length) + length > most_bytes:
            break
        lengths[count], end, count, latest = (
            length,
            end + _varint_size(length) + length,
            count + 1,
            max(latest, times[place]),
        )
    data, end = np.empty(end, np.uint8), np.int64(_HEAD_BYTES)
    for record in range(count):
        place, end = places[record], _write_varint(data, end, lengths[record])
        data[end] = 0  # no attributes
        end = _write_varint(data, _write_varint(data, end + 1, times[place] - first_time), record)
        end = copy_bytes(keys[0], keys[1][place], keys[2][place], data, _write_varint(data, end, keys[2][place]))
        end = copy_bytes(
            values[0], values[1][place], values[2][place], data, _write_varint(data, end, values[2][place])
        )
        data[end] = 0  # the count of headers, unless they have their own
        end = max(copy_bytes(headers[0], headers[1][place], headers[2][place], data, end), end + 1)
    return data, count, latest
