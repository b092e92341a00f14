"""Reads a batch's records one by one from a stream, keeping only so much of each. It is the slow way, for any batch.

A record is: its length, a byte of attributes, its time and its offset as differences from the batch's first, its key,
its value, and a count of headers, each a name and a value. Bytes come after their size, which is -1 for a null, and
each number is a zigzag varint.
"""

from collections.abc import Iterator
from typing import IO

from ...online.records.headers import MAX_HEADER_BYTES, kept_headers
from ...online.records.record import MAX_KEY_BYTES, MAX_RECORD_BYTES
from ...online.records.record_batch import Received
from ...online.records.wire import MAX_VARINT_BYTES
from .batch_head import BROKER_TIME, Head

_MAX_READ_HEADERS = 1024  # of a record; the rest are skipped, which bounds the time that one record takes
_SKIPPED_AT_ONCE = 2**18  # bytes; it trades memory against the number of reads


class RecordStream:
    def __init__(self, body: IO[bytes], head: Head, topic: str, partition: int) -> None:
        self._body = body
        self._head = head
        self._topic = topic
        self._partition = partition
        self._place = 0  # how many bytes have been read

    def __iter__(self) -> Iterator[Received]:
        """Raises `ValueError` or `EOFError` at a broken record."""
        for _ in range(self._head.record_count):
            yield self._read_record()

    def _read_record(self) -> Received:
        head = self._head
        length = self._read_number()
        end = self._place + length
        self._skip(1)  # the attributes
        timestamp = head.first_timestamp + self._read_number()
        offset = head.base_offset + self._read_number()
        if not -(2**63) <= timestamp < 2**63:
            raise ValueError("a timestamp is out of range")
        if head.attributes & BROKER_TIME:
            timestamp = head.max_timestamp
        key, dropped_of_key = self._read_sized(MAX_KEY_BYTES)
        value, dropped_of_value = self._read_sized(MAX_RECORD_BYTES)
        headers = kept_headers(self._read_headers())
        self._skip(end - self._place)
        dropped = dropped_of_key + dropped_of_value
        return Received(self._topic, self._partition, offset, timestamp, key, value, headers, dropped)

    def _read_headers(self) -> Iterator[tuple[str, bytes | None]]:
        for _ in range(min(self._read_number(), _MAX_READ_HEADERS)):
            name, _ = self._read_sized(MAX_HEADER_BYTES)
            value, _ = self._read_sized(MAX_HEADER_BYTES)
            yield (name or b"").decode(errors="replace"), value

    def _read_sized(self, limit: int) -> tuple[bytes | None, int]:
        """Read a size and its bytes. Returns those that are kept, and how many are dropped.

        One byte beyond `limit` is kept, so that what was too large still is.
        """
        size = self._read_number()
        if size < 0:
            return None, 0
        data = self._take(min(size, limit + 1))
        dropped = size - len(data)
        self._skip(dropped)
        return data, dropped

    def _read_number(self) -> int:
        """Read a zigzag varint."""
        bits = 0
        for index in range(MAX_VARINT_BYTES):
            byte = self._take(1)[0]
            bits |= (byte & 0x7F) << (7 * index)
            if byte < 0x80:
                return (bits >> 1) ^ -(bits & 1)
        raise ValueError("a number does not end")

    def _skip(self, count: int) -> None:
        """Pass over `count` bytes, without holding them all."""
        if count < 0:
            raise ValueError("a record is longer than it says")
        for start in range(0, count, _SKIPPED_AT_ONCE):
            self._take(min(_SKIPPED_AT_ONCE, count - start))

    def _take(self, count: int) -> bytes:
        data = self._body.read(count)
        if len(data) < count:
            raise EOFError("it ends within a record")
        self._place += count
        return data
