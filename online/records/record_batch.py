"""Many records as a few arrays. One becomes a Python object only when it is asked for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from ...model.arrays import Array
from .byte_column import NONE, ByteColumn, gather
from .headers import Headers, packed_traces, unpacked

PARTITION, OFFSET, TIMESTAMP, DROPPED, START, KEY_SIZE, VALUE_SIZE, TRACES_SIZE = range(FIELDS := 8)
PADDING = 8  # zeros at the end, for a reader that looks ahead
_NUMBERS = {"partition": PARTITION, "offset": OFFSET, "timestamp": TIMESTAMP}
_AT_ONCE = 512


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
        """From its start, `data` has a record's key, its value, a zero and its packed trace headers.

        `topics` and `headers` hold objects. A record has its headers in one of the two places.
        """
        self.fields, self.data, self.topics, self.headers = fields, data, topics, headers

    @classmethod
    def of(cls, records: Sequence[Any]) -> "RecordBatch":
        if isinstance(records, RecordBatch):
            return records
        rows, parts, start = [], [], 0
        for r in records:
            key, value = r.key or b"", r.value or b""
            sizes = NONE if r.key is None else len(key), NONE if r.value is None else len(value), 0
            rows.append(
                (r.partition, r.offset, NONE if r.timestamp is None else r.timestamp, r.dropped_bytes, start, *sizes)
            )
            parts += key, value, b"\0"
            start += len(key) + len(value) + 1
        topics, headers = (
            np.fromiter((getattr(r, name) for r in records), object, len(rows)) for name in ("topic", "headers")
        )
        data = np.frombuffer(bytearray().join([*parts, bytes(PADDING)]), np.uint8)
        return cls(np.array(rows, np.int64).reshape(-1, FIELDS), data, topics, headers)

    @classmethod
    def join(cls, pieces: Iterable[Sequence[Any]]) -> "RecordBatch":
        """It holds only its own records' bytes, unless it is the only piece."""
        whole: list[RecordBatch] = []
        for in_columns, run in itertools.groupby(filter(len, pieces), lambda piece: isinstance(piece, RecordBatch)):
            alike = [*run]
            whole += map(cls.of, alike if in_columns else [[*itertools.chain.from_iterable(alike)]])
        if len(whole) < 2:
            return whole[0] if whole else NO_RECORDS
        fields, topics, headers = (
            np.concatenate([getattr(own, name) for own in whole]) for name in ("fields", "topics", "headers")
        )
        sizes = np.maximum(fields[:, KEY_SIZE], 0) + np.maximum(fields[:, VALUE_SIZE], 0) + fields[:, TRACES_SIZE] + 1
        starts, first = sizes.cumsum() - sizes, 0
        data = np.empty(sizes.sum() + PADDING, np.uint8)
        data[-PADDING:] = 0
        for own in whole:
            span = slice(first, first := first + len(own))
            gather(own.data, fields[span, START].copy(), sizes[span], data, starts[span])
        fields[:, START] = starts
        return cls(fields, data, topics, headers)

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, index: Any) -> Any:
        """Takes what an array does."""
        if isinstance(index, int):
            return next(iter(self[[index]]))
        return RecordBatch(self.fields[index], self.data, self.topics[index], self.headers[index])

    def __iter__(self) -> Iterator[Received]:
        for some in (self[start : start + _AT_ONCE] for start in range(0, len(self), _AT_ONCE)):
            partitions, offsets, stamps, dropped = some.fields[:, :START].T.tolist()
            stamps = [None if stamp == NONE else stamp for stamp in stamps]
            values, headers = ByteColumn(some.data, some.value_starts, some.fields[:, VALUE_SIZE]), some.headers
            if some.fields[:, TRACES_SIZE].any():
                headers = [unpacked(own) if own else given for own, given in zip(some._packed, headers, strict=True)]
            yield from map(Received, some.topics, partitions, offsets, stamps, some.keys, values, headers, dropped)

    @property
    def value_starts(self) -> Array:
        return self.fields[:, START] + np.maximum(self.fields[:, KEY_SIZE], 0)

    @property
    def keys(self) -> ByteColumn:
        return ByteColumn(self.data, self.fields[:, START], self.fields[:, KEY_SIZE])

    @property
    def traces(self) -> ByteColumn:
        """The packed headers that each one's prediction keeps."""
        if not any(headers := self.headers.tolist()):
            return self._packed
        return ByteColumn.of([own or packed_traces(given) for own, given in zip(self._packed, headers, strict=True)])

    @property
    def _packed(self) -> ByteColumn:
        starts = self.value_starts + np.maximum(self.fields[:, VALUE_SIZE], 0) + 1
        return ByteColumn(self.data, starts, self.fields[:, TRACES_SIZE])


NO_RECORDS = RecordBatch.of([])


def marked(records: Sequence[Any], marks: Array) -> Sequence[Any]:
    return records[marks] if isinstance(records, RecordBatch) else [*itertools.compress(records, marks)]


def numbers_of(records: Sequence[Any], name: str) -> Array:
    """The `partition`, `offset` or `timestamp` of each. No timestamp is 0."""
    if not isinstance(records, RecordBatch):
        return np.array([getattr(record, name) or 0 for record in records], np.int64)
    numbers = records.fields[:, _NUMBERS[name]]
    return np.where(numbers == NONE, 0, numbers)


def topics_of(records: Sequence[Any]) -> Array:
    return records.topics if isinstance(records, RecordBatch) else np.array([own.topic for own in records], object)


def has_keys(records: Sequence[Any]) -> bool:
    if isinstance(records, RecordBatch):
        return bool(records.fields[:, KEY_SIZE].max(initial=0))
    return any(record.key for record in records)
