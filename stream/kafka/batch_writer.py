"""Writes a record batch in compiled code, and gives it to aiokafka's producer in place of that one's builder.

After the batch's head, a record is: its length, a byte of attributes, its time and its offset as differences from the
first record's, its key and its value each after its size, and its headers. Each number is a zigzag varint.
"""

import struct
from typing import Any

import google_crc32c
import numpy as np

from ...model.arrays import Array
from ...model.compiled import compiled
from ...online.records.byte_column import ByteColumn, Spans, copy_bytes
from ...online.records.wire import signed_varint_size, write_signed_varint
from .batch_head import CHECKED_FROM, CHECKSUM_AT, COUNTED_FROM, HEAD, MAGIC, TRANSACTIONAL, Head
from .record_scan import SMALLEST_RECORD

_HEAD_BYTES = HEAD.size
_UNSET = -1


class OutgoingBatch:
    """It has the methods that aiokafka's producer calls on a `BatchBuilder`."""

    def __init__(
        self, times: Array, columns: list[ByteColumn], places: Array, most_bytes: int, transactional: bool
    ) -> None:
        """Write as many of the messages at `places` as fit in `most_bytes`, and at least one.

        `columns` are all messages' keys, values and packed headers, and `times` their timestamps.
        """
        if any(len(column) != len(times) for column in columns):  # the compiled loop checks no bounds
            raise ValueError("the messages' keys, values, headers and times differ in number")
        keys, values, headers = (column.spans for column in columns)
        self._data, self._count, self._latest_time = _write(times, keys, values, headers, places, most_bytes)
        self._first_time = int(times[places[0]])
        self._attributes = TRANSACTIONAL if transactional else 0
        self._set_producer_state(producer_id=_UNSET, epoch=_UNSET, base_sequence=0)

    def record_count(self) -> int:
        return self._count

    def size(self) -> int:
        return len(self._data)

    def close(self) -> None:
        """The producer calls it when a transaction ends. This batch takes no more records anyway."""

    def closed(self) -> bool:
        return True

    def _set_producer_state(self, producer_id: int, epoch: int, base_sequence: int) -> None:
        self._producer_id = producer_id
        self._producer_epoch = epoch
        self._base_sequence = base_sequence

    def _build(self) -> bytes:
        """Fill in the head and its checksum, and return the bytes to send."""
        data = self._data.data
        head = Head(
            base_offset=0,
            length=len(data) - COUNTED_FROM,
            leader_epoch=_UNSET,
            magic=MAGIC,
            checksum=0,
            attributes=self._attributes,
            last_offset_delta=self._count - 1,
            first_timestamp=self._first_time,
            max_timestamp=self._latest_time,
            producer_id=self._producer_id,
            producer_epoch=self._producer_epoch,
            base_sequence=self._base_sequence,
            record_count=self._count,
        )
        HEAD.pack_into(data, 0, *head)
        struct.pack_into(">I", data, CHECKSUM_AT, google_crc32c.value(data[CHECKED_FROM:]))
        return data.tobytes()


def compile_writer() -> None:
    """Write one empty message, so that the loops are compiled now rather than while an event waits."""
    zero = np.zeros(1, np.int64)
    OutgoingBatch(times=zero, columns=[ByteColumn.of([None])] * 3, places=zero, most_bytes=0, transactional=False)


@compiled(nogil=True)
def _write(
    times: Array, keys: Spans, values: Spans, headers: Spans, places: Array, most_bytes: int
) -> tuple[Array, Any, Any]:
    """Write the messages at `places` as records: as many as fit in `most_bytes`, and at least one.

    Returns the batch with room for its head, its count of records, and their latest time.
    """
    most_records = min(len(places), 1 + max(most_bytes, 0) // SMALLEST_RECORD)
    lengths = np.empty(most_records, np.int64)
    first_time = times[places[0]]
    latest_time = first_time
    batch_bytes = _HEAD_BYTES
    count = np.int64(0)
    for message in places[:most_records]:
        length = 1 + signed_varint_size(times[message] - first_time) + signed_varint_size(count)
        length += _bytes_with_size(keys.sizes[message]) + _bytes_with_size(values.sizes[message])
        length += max(headers.sizes[message], 1)
        if count and batch_bytes + _bytes_with_size(length) > most_bytes:
            break
        lengths[count] = length
        batch_bytes += _bytes_with_size(length)
        latest_time = max(latest_time, times[message])
        count += 1

    data = np.empty(batch_bytes, np.uint8)
    end = np.int64(_HEAD_BYTES)
    for record in range(count):
        message = places[record]
        end = write_signed_varint(data, end, lengths[record])
        data[end] = 0  # no attributes
        end = write_signed_varint(data, end + 1, times[message] - first_time)
        end = write_signed_varint(data, end, record)
        end = _write_with_size(keys, message, data, end)
        end = _write_with_size(values, message, data, end)
        end = _write_headers(headers, message, data, end)
    return data, count, latest_time


@compiled(allocates=False)
def _bytes_with_size(size: int) -> int:
    """The room for `size` bytes and the varint before them. A null has the size -1, and only the varint."""
    return signed_varint_size(size) + max(size, 0)


@compiled(allocates=False, forceinline=True)
def _write_with_size(column: Spans, message: int, data: Array, end: int) -> int:
    """Write a message's key or value at `end`, after its size. Returns the new end."""
    size = column.sizes[message]
    end = write_signed_varint(data, end, size)
    return copy_bytes(column.data, column.starts[message], size, data, end)


@compiled(allocates=False, forceinline=True)
def _write_headers(headers: Spans, message: int, data: Array, end: int) -> int:
    """Write a message's packed headers at `end`, or a count of zero if it has none. Returns the new end."""
    size = headers.sizes[message]
    if size > 0:
        return copy_bytes(headers.data, headers.starts[message], size, data, end)
    data[end] = 0
    return end + 1
