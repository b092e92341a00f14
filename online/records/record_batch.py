"""Many Kafka records as a few arrays. One becomes a Python object, a `Received`, only when it is asked for.

The functions at the end take any sequence of records, and are quick for a `RecordBatch`.

`fields` has a row of integers for each record, such as its offset and the sizes of its bytes in `data`. A size or a
timestamp of `NONE`, -1, means that it has none. Traces are the tracing headers that are passed on to its prediction.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ...model.arrays import Array
from .byte_column import NONE, ByteColumn, gather
from .headers import Headers, packed_traces, unpacked

# The columns of `RecordBatch.fields`. A timestamp, a key's size or a value's size is NONE if the record has none.
FIELDS = 8
PARTITION, OFFSET, TIMESTAMP, DROPPED, START, KEY_SIZE, VALUE_SIZE, TRACES_SIZE = range(FIELDS)
_FIELD_NAMED = {"partition": PARTITION, "offset": OFFSET, "timestamp": TIMESTAMP}
PADDING = 8  # zeros at the end of the data, for a scan that reads eight bytes at once
_OBJECTS_AT_ONCE = 512  # records; it trades the memory of an iteration against its calls of NumPy


class Received(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int
    timestamp: int | None
    key: bytes | None
    value: bytes | None
    headers: Headers  # only those that are read or passed on
    dropped_bytes: int = 0  # of a key and a value beyond their limits


class RecordBatch(Sequence[Received]):
    def __init__(self, fields: Array, data: Array, topics: Array, headers: Array) -> None:
        """`fields` is [records, FIELDS]. From a record's START, `data` has its key, value, a zero and packed traces.

        `topics` and `headers` hold an object for each record. Its headers are either there or packed in `data`.
        """
        self.fields = fields
        self.data = data
        self.topics = topics
        self.headers = headers

    @classmethod
    def of(cls, records: Sequence[Any]) -> "RecordBatch":
        """A batch of these records, which are copied unless they are one already."""
        if isinstance(records, RecordBatch):
            return records
        rows = []
        parts = []
        start = 0
        for record in records:
            key = record.key or b""
            value = record.value or b""
            timestamp = NONE if record.timestamp is None else record.timestamp
            key_size = NONE if record.key is None else len(key)
            value_size = NONE if record.value is None else len(value)
            dropped = record.dropped_bytes
            rows.append((record.partition, record.offset, timestamp, dropped, start, key_size, value_size, 0))
            parts += key, value, b"\0"
            start += len(key) + len(value) + 1
        return cls(
            fields=np.array(rows, np.int64).reshape(-1, FIELDS),
            data=np.frombuffer(bytearray().join([*parts, bytes(PADDING)]), np.uint8),
            topics=np.fromiter((record.topic for record in records), object, len(rows)),
            headers=np.fromiter((record.headers for record in records), object, len(rows)),
        )

    @classmethod
    def join(cls, pieces: Iterable[Sequence[Any]]) -> "RecordBatch":
        """One batch of all records in `pieces`. Of several it copies only the bytes in use, so theirs can be freed."""
        batches = _as_batches(pieces)
        if len(batches) < 2:
            return batches[0] if batches else NO_RECORDS
        fields = np.concatenate([batch.fields for batch in batches])
        sizes = np.maximum(fields[:, KEY_SIZE], 0) + np.maximum(fields[:, VALUE_SIZE], 0) + 1 + fields[:, TRACES_SIZE]
        starts = sizes.cumsum() - sizes
        data = np.empty(sizes.sum() + PADDING, np.uint8)
        data[-PADDING:] = 0
        first = 0
        for batch in batches:
            span = slice(first, first + len(batch))
            gather(batch.data, fields[span, START].copy(), sizes[span], data, starts[span])
            first = span.stop
        fields[:, START] = starts
        topics = np.concatenate([batch.topics for batch in batches])
        headers = np.concatenate([batch.headers for batch in batches])
        return cls(fields, data, topics, headers)

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, index: Any) -> Any:
        """One record for an integer. For a slice, a mask or several indexes, a batch that shares this one's bytes."""
        if isinstance(index, int):
            return next(iter(self[[index]]))
        return RecordBatch(self.fields[index], self.data, self.topics[index], self.headers[index])

    def __iter__(self) -> Iterator[Received]:
        for start in range(0, len(self), _OBJECTS_AT_ONCE):
            yield from self[start : start + _OBJECTS_AT_ONCE]._as_objects()

    def _as_objects(self) -> Iterator[Received]:
        partitions, offsets, timestamps, dropped = self.fields[:, :START].T.tolist()
        timestamps = [None if timestamp == NONE else timestamp for timestamp in timestamps]
        values = ByteColumn(self.data, self.value_starts, self.fields[:, VALUE_SIZE])
        headers = self.headers
        if self.fields[:, TRACES_SIZE].any():
            both_forms = zip(self._packed_headers, self.headers, strict=True)
            headers = [unpacked(packed) if packed else pairs for packed, pairs in both_forms]
        return map(Received, self.topics, partitions, offsets, timestamps, self.keys, values, headers, dropped)

    @property
    def value_starts(self) -> Array:
        """Where each record's value begins in `data`."""
        return self.fields[:, START] + np.maximum(self.fields[:, KEY_SIZE], 0)

    @property
    def keys(self) -> ByteColumn:
        return ByteColumn(self.data, self.fields[:, START], self.fields[:, KEY_SIZE])

    @property
    def traces(self) -> ByteColumn:
        """Each record's trace headers, packed as its prediction will carry them."""
        headers = self.headers.tolist()
        if not any(headers):
            return self._packed_headers
        both_forms = zip(self._packed_headers, headers, strict=True)
        return ByteColumn.of([packed or packed_traces(pairs) for packed, pairs in both_forms])

    @property
    def _packed_headers(self) -> ByteColumn:
        """The headers that are in `data`, after each value and its zero."""
        starts = self.value_starts + np.maximum(self.fields[:, VALUE_SIZE], 0) + 1
        return ByteColumn(self.data, starts, self.fields[:, TRACES_SIZE])


NO_RECORDS = RecordBatch.of([])


def _as_batches(pieces: Iterable[Sequence[Any]]) -> list[RecordBatch]:
    """The pieces that are not empty, in order, as batches. Neighbours that are none yet become one together."""
    batches: list[RecordBatch] = []
    for are_batches, neighbours in itertools.groupby(filter(len, pieces), lambda piece: isinstance(piece, RecordBatch)):
        if are_batches:
            batches.extend(map(RecordBatch.of, neighbours))
        else:
            batches.append(RecordBatch.of(list(itertools.chain.from_iterable(neighbours))))
    return batches


def marked(records: Sequence[Any], marks: Array) -> Sequence[Any]:
    """Those of `records` whose mark is true."""
    if isinstance(records, RecordBatch):
        return records[marks]
    return list(itertools.compress(records, marks))


def numbers_of(records: Sequence[Any], name: str) -> Array:
    """The `partition`, `offset` or `timestamp` of each record. A missing timestamp gives 0."""
    if not isinstance(records, RecordBatch):
        return np.array([getattr(record, name) or 0 for record in records], np.int64)
    numbers = records.fields[:, _FIELD_NAMED[name]]
    return np.where(numbers == NONE, 0, numbers)


def topics_of(records: Sequence[Any]) -> Array:
    if isinstance(records, RecordBatch):
        return records.topics
    return np.array([record.topic for record in records], object)


def has_keys(records: Sequence[Any]) -> bool:
    """Whether any record has a key that is not empty."""
    if isinstance(records, RecordBatch):
        return bool(records.fields[:, KEY_SIZE].max(initial=0))
    return any(record.key for record in records)
