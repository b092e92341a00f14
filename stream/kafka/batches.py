"""Kafka's record batches, read piece by piece, so that memory does not grow with what their bytes become."""

import gzip
import io
import itertools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import cramjam
import google_crc32c
import lz4.frame
import zstandard
from aiokafka.codec import snappy_decode
from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch

from ...online.records.headers import MAX_HEADER_BYTES, kept_headers
from ...online.records.record import MAX_KEY_BYTES, MAX_RECORD_BYTES
from ...online.records.record_batch import OFFSET, TIMESTAMP, Received, RecordBatch
from .record_scan import scanned

HEAD = struct.Struct(">qiibIhiqqqhii")
_CODEC_BYTE, _MAGIC_BYTE, CHECKED_FROM = 22, 16, 21
_CODEC, _BROKER_TIME, TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20  # bits of the attributes
_QUICK_BYTES = 2 * 2**20  # a batch up to this size is unpacked whole, by compiled code
_PIECE_RECORDS, _PIECE_BYTES = 512, 2**18
_MOST_HEADERS = 1024
_FEWEST_TO_SCAN, _SCANNED_PIECE = 24, 4096  # records
RECORD_OVERHEAD = 256  # about what Python spends on a record beside its bytes
UNREADABLE = (
    *(ValueError, EOFError, OSError, OverflowError, RuntimeError, struct.error),
    *(zlib.error, zstandard.ZstdError, cramjam.DecompressionError, CorruptRecordException),  # pyright: ignore[reportAttributeAccessIssue]
)


Piece = tuple[Sequence[Received], int]  # with the bytes that its keys and values take


class _Head(NamedTuple):
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    checksum: int
    attributes: int
    last_offset_delta: int
    first_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    records: int


def split(data: bytes) -> Iterator["WireBatch | OldBatch"]:
    """The batches of a fetch, which may end with part of one."""
    start = 0
    while (end := start + 12 + int.from_bytes(data[start + 8 : start + 12])) <= len(data):
        batch, start = memoryview(data)[start:end], end
        yield WireBatch(batch) if len(batch) >= HEAD.size and batch[_MAGIC_BYTE] >= 2 else OldBatch(bytes(batch))


class WireBatch:
    def __init__(self, data: memoryview) -> None:
        self.data, self._head = data, (head := _Head._make(HEAD.unpack_from(data)))
        self.base_offset, self.next_offset = head.base_offset, head.base_offset + head.last_offset_delta + 1
        self.producer = head.producer_id if head.attributes & TRANSACTIONAL else None  # if in a transaction
        self.is_control = bool(head.attributes & _CONTROL)

    def is_intact(self) -> bool:
        return google_crc32c.value(self.data[CHECKED_FROM:]) == self._head.checksum

    def pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        """Raises one of `UNREADABLE`. A record may come twice, if the quick way fails after giving it."""
        compressed = self._head.attributes & _CODEC
        body = self._body().read(_QUICK_BYTES + 1) if compressed else self.data[HEAD.size :]
        if (size := len(body)) <= _QUICK_BYTES and (records := self._scanned(body, topic, partition)):
            for start in range(0, len(records), _SCANNED_PIECE):
                yield records[start : start + _SCANNED_PIECE], 0 if start else size
            return
        if size <= _QUICK_BYTES:
            head = bytearray(self.data[: HEAD.size])
            head[_CODEC_BYTE] &= ~_CODEC
            with suppress(*UNREADABLE):  # such as a header's name that is not UTF-8
                batch = DefaultRecordBatch(bytes(head) + body if compressed else bytes(self.data))
                del body
                for piece in _received(topic, partition, batch):
                    yield piece, size
                    size = 0
                return
        yield from self._careful_pieces(topic, partition)

    def _scanned(self, body: bytes | memoryview, topic: str, partition: int) -> RecordBatch | None:
        head = self._head
        usual = head.records >= _FEWEST_TO_SCAN and abs(head.first_timestamp) + abs(head.base_offset) < 2**62
        if not (usual and (records := scanned(body, head.records, topic, partition))):
            return None
        fields = records.fields
        fields[:, OFFSET] += head.base_offset
        fields[:, TIMESTAMP] += head.first_timestamp
        if head.attributes & _BROKER_TIME:
            fields[:, TIMESTAMP] = head.max_timestamp
        return records if fields[-1, OFFSET] < self.next_offset else None

    def _body(self) -> IO[bytes]:
        packed: Any = io.BytesIO(self.data)
        packed.seek(HEAD.size)
        openers: list[Any] = [
            lambda: packed,
            lambda: gzip.GzipFile(fileobj=packed),
            lambda: io.BytesIO(snappy_decode(packed.read())),  # it cannot grow more than 22 times
            lambda: lz4.frame.LZ4FrameFile(packed),
            lambda: io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(packed, read_across_frames=True)),  # pyright: ignore[reportArgumentType]
        ]
        if (codec := self._head.attributes & _CODEC) >= len(openers):
            raise ValueError(f"its compression, number {codec}, is unknown")
        return openers[codec]()

    def _careful_pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        head, body, piece, size = self._head, _Fields(self._body()), [], 0
        for _ in range(head.records):
            end = body.number() + body.place
            body.skip(1)
            timestamp, offset = head.first_timestamp + body.number(), head.base_offset + body.number()
            if not -(2**63) <= timestamp < 2**63:
                raise ValueError("a timestamp is out of range")
            body.dropped = 0
            key, value, dropped = body.sized(MAX_KEY_BYTES), body.sized(MAX_RECORD_BYTES), body.dropped
            named = (
                ((body.sized(MAX_HEADER_BYTES) or b"").decode(errors="replace"), body.sized(MAX_HEADER_BYTES))
                for _ in range(min(body.number(), _MOST_HEADERS))
            )
            headers = kept_headers(named)
            body.skip(end - body.place)
            timestamp = head.max_timestamp if head.attributes & _BROKER_TIME else timestamp
            piece.append(Received(topic, partition, offset, timestamp, key, value, headers, dropped))
            size += len(key or b"") + len(value or b"") + sum(len(name) + len(text or b"") for name, text in headers)
            if len(piece) == _PIECE_RECORDS or size > _PIECE_BYTES:
                yield piece, size
                piece, size = [], 0
        yield piece, size


class OldBatch:
    """A message from before Kafka 0.11, or bytes that are too few for a batch."""

    producer, is_control = None, False

    def __init__(self, data: bytes) -> None:
        self.data, self.base_offset = data, int.from_bytes(data[:8], signed=True)
        self.next_offset = self.base_offset + 1  # a compressed one has the offset of its last message

    def is_intact(self) -> bool:
        data = self.data
        return len(data) > _MAGIC_BYTE and zlib.crc32(data[_MAGIC_BYTE:]) == int.from_bytes(data[12:_MAGIC_BYTE])

    def pieces(self, topic: str, partition: int) -> Iterator[Piece]:
        for piece in _received(topic, partition, LegacyRecordBatch(self.data, self.data[_MAGIC_BYTE])):
            yield piece, sum(len(record.value or b"") for record in piece)


def _received(topic: str, partition: int, batch: Iterable[Any]) -> Iterator[list[Received]]:
    records = (
        Received(topic, partition, r.offset, r.timestamp, r.key, r.value, r.headers and kept_headers(r.headers))
        for r in batch
    )
    while piece := list(itertools.islice(records, _PIECE_RECORDS)):
        yield piece


class _Fields:
    """The fields of records, from a stream."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.place = self.dropped = 0

    def _take(self, count: int) -> bytes:
        if len(data := self._stream.read(count)) < count:
            raise EOFError("it ends within a record")
        self.place += count
        return data

    def skip(self, count: int) -> None:
        if count < 0:
            raise ValueError("a record is longer than it says")
        for start in range(0, count, _PIECE_BYTES):
            self._take(min(_PIECE_BYTES, count - start))

    def number(self) -> int:
        bits = 0
        for shift in range(0, 70, 7):
            bits |= ((byte := self._take(1)[0]) & 0x7F) << shift
            if byte < 0x80:
                return (bits >> 1) ^ -(bits & 1)
        raise ValueError("a number does not end")

    def sized(self, limit: int) -> bytes | None:
        """One byte beyond `limit` is kept, so that it is still too large."""
        if (length := self.number()) < 0:
            return None
        data = self._take(min(length, limit + 1))
        self.skip(length - len(data))
        self.dropped += length - len(data)
        return data
