"""Kafka's record batches, read piece by piece, so that memory does not grow with what their bytes become.

A batch is read in the quickest of three ways that takes it: our compiled scan, aiokafka's compiled reader, or a stream
in Python. The first two need the whole body decompressed, so a large one always takes the third.

A batch is a head of fixed fields, and then a body with the records, which may be compressed. A piece is some of its
records, with the bytes of memory to count for them.
"""

import gzip
import io
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import cramjam
import google_crc32c
import lz4.frame
import zstandard
from aiokafka.codec import snappy_decode
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch

from ...online.records.headers import kept_headers
from ...online.records.record_batch import OFFSET, TIMESTAMP, Received, RecordBatch
from .batch_head import (
    BROKER_TIME,
    CHECKED_FROM,
    COMPRESSION,
    COMPRESSION_AT,
    CONTROL,
    COUNTED_FROM,
    HEAD,
    LENGTH_AT,
    MAGIC,
    MAGIC_AT,
    TRANSACTIONAL,
    Head,
    batch_end,
)
from .record_scan import scanned
from .record_stream import RecordStream

_MAX_WHOLE_BYTES = 2 * 2**20  # a body up to this size is decompressed whole; it trades memory against speed
_FEWEST_TO_SCAN = 24  # records; it trades the scan's fixed cost against a Python object for each record
# A partition's turn can end only between pieces. Smaller ones hold it closer to its share, and cost more calls.
_SCANNED_PIECE_RECORDS = 4096
_PIECE_RECORDS = 512  # where each is a Python object
_PIECE_BYTES = 2**18  # where they are read from a stream
RECORD_OVERHEAD = 256  # bytes: about what Python spends on a record beside its key and value
_UNCOMPRESSED, _GZIP, _SNAPPY, _LZ4, _ZSTD = range(5)  # Kafka's numbers
UNREADABLE = (
    ValueError,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    struct.error,
    zlib.error,
    zstandard.ZstdError,
    cramjam.DecompressionError,  # pyright: ignore[reportAttributeAccessIssue]
    CorruptRecordException,
)

# Some records, and the bytes to count for them. A body that is decompressed whole counts with its first piece.
Piece = tuple[Sequence[Received], int]


def split(data: bytes) -> Iterator["WireBatch | OldBatch"]:
    """The whole batches of a fetch, which may end with part of one."""
    start = 0
    end = batch_end(data, start)
    while end <= len(data):
        batch = memoryview(data)[start:end]
        if len(batch) >= HEAD.size and batch[MAGIC_AT] >= MAGIC:
            yield WireBatch(batch)
        else:
            yield OldBatch(bytes(batch))
        start = end
        end = batch_end(data, start)


class WireBatch:
    """A batch in the format of Kafka 0.11 and later, as it was fetched."""

    def __init__(self, data: memoryview) -> None:
        head = Head._make(HEAD.unpack_from(data))
        self._head = head
        self.data = data
        self.base_offset = head.base_offset
        self.next_offset = head.base_offset + head.last_offset_delta + 1
        self.producer = head.producer_id if head.attributes & TRANSACTIONAL else None  # only in a transaction
        self.is_control = bool(head.attributes & CONTROL)

    def is_intact(self) -> bool:
        return google_crc32c.value(self.data[CHECKED_FROM:]) == self._head.checksum

    def pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        """The batch's records, by the quickest way that takes them. Raises one of `UNREADABLE`.

        A record may come twice, if a quick way fails after giving it.
        """
        compressed = self._head.attributes & COMPRESSION
        body = self._open_body().read(_MAX_WHOLE_BYTES + 1) if compressed else self.data[HEAD.size :]
        uncounted_bytes = len(body)
        if len(body) <= _MAX_WHOLE_BYTES:
            if records := self._scanned(body, topic, partition):
                for start in range(0, len(records), _SCANNED_PIECE_RECORDS):
                    yield records[start : start + _SCANNED_PIECE_RECORDS], uncounted_bytes
                    uncounted_bytes = 0
                return
            with suppress(*UNREADABLE):  # such as a header's name that is not UTF-8
                batch = DefaultRecordBatch(self._head_without_compression() + body)
                del body  # it would stay in memory while the pieces wait for their turn
                for piece in _received_in_pieces(topic, partition, batch):
                    yield piece, uncounted_bytes
                    uncounted_bytes = 0
                return
        yield from self._streamed_pieces(topic, partition)

    def _head_without_compression(self) -> bytes:
        """The head's bytes, changed to say that the body is not compressed."""
        head = bytearray(self.data[: HEAD.size])
        head[COMPRESSION_AT] &= ~COMPRESSION
        return bytes(head)

    def _scanned(self, body: bytes | memoryview, topic: str, partition: int) -> RecordBatch | None:
        """The records in the decompressed `body`, by the compiled scan. None if they are few, or unusual."""
        head = self._head
        may_overflow = abs(head.first_timestamp) + abs(head.base_offset) >= 2**62
        if head.record_count < _FEWEST_TO_SCAN or may_overflow:
            return None
        records = scanned(body, head.record_count, topic, partition)
        if not records:
            return None
        fields = records.fields
        fields[:, OFFSET] += head.base_offset
        fields[:, TIMESTAMP] += head.first_timestamp
        if head.attributes & BROKER_TIME:
            fields[:, TIMESTAMP] = head.max_timestamp
        return records if fields[-1, OFFSET] < self.next_offset else None

    def _open_body(self) -> IO[bytes]:
        """A stream of the bytes after the head, decompressed."""
        packed = io.BytesIO(self.data)
        packed.seek(HEAD.size)
        return _decompressing(packed, self._head.attributes & COMPRESSION)

    def _streamed_pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        """The batch's records by the slow way, which never holds more than a piece."""
        piece: list[Received] = []
        size = 0
        for record in RecordStream(self._open_body(), self._head, topic, partition):
            piece.append(record)
            size += len(record.key or b"") + len(record.value or b"")
            size += sum(len(name) + len(value or b"") for name, value in record.headers)
            if len(piece) == _PIECE_RECORDS or size > _PIECE_BYTES:
                yield piece, size
                piece = []
                size = 0
        yield piece, size


class OldBatch:
    """A message from before Kafka 0.11, or bytes that are too few for a batch."""

    producer = None
    is_control = False

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.base_offset = int.from_bytes(data[:LENGTH_AT], signed=True)
        self.next_offset = self.base_offset + 1  # a compressed one has the offset of its last message

    def is_intact(self) -> bool:
        checksum = int.from_bytes(self.data[COUNTED_FROM:MAGIC_AT])
        return len(self.data) > MAGIC_AT and zlib.crc32(self.data[MAGIC_AT:]) == checksum

    def pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        """The message's records, by aiokafka's reader. Raises one of `UNREADABLE`."""
        batch = LegacyRecordBatch(self.data, self.data[MAGIC_AT])
        for piece in _received_in_pieces(topic, partition, batch):
            yield piece, sum(len(record.value or b"") for record in piece)


def _decompressing(packed: Any, compression: int) -> Any:
    """A stream of what the stream `packed` holds in the compression that has this number in Kafka."""
    if compression == _UNCOMPRESSED:
        return packed
    if compression == _GZIP:
        return gzip.GzipFile(fileobj=packed)
    if compression == _SNAPPY:
        return io.BytesIO(snappy_decode(packed.read()))  # it cannot grow more than 22 times
    if compression == _LZ4:
        return lz4.frame.LZ4FrameFile(packed)
    if compression == _ZSTD:
        reader: Any = zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)
        return io.BufferedReader(reader)
    raise ValueError(f"its compression, number {compression}, is unknown")


def _received_in_pieces(topic: str, partition: int, batch: Iterable[Any]) -> Iterator[list[Received]]:
    """The records of one of aiokafka's batches as ours, a piece at a time."""

    def received() -> Iterator[Received]:
        for record in batch:
            headers = record.headers and kept_headers(record.headers)
            yield Received(topic, partition, record.offset, record.timestamp, record.key, record.value, headers)

    records = received()
    while piece := list(itertools.islice(records, _PIECE_RECORDS)):
        yield piece
