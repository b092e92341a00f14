"""How a record names its schema in a registry, by Confluent's wire format.

The id stands before the key or the value, as a zero and a number of four bytes. Or it is in a header, where it may also
be a one and a GUID.
"""

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ....model.arrays import Array
from ..headers import describes_record
from ..record import Record
from ..record_batch import KEY_SIZE, START, VALUE_SIZE, RecordBatch

Side = Literal["key", "value"]
_NUMBER_BYTES = 5  # with the zero before it
_GUID_BYTES = 17  # with the one before it
_CODE_BYTES = {b"\0": _NUMBER_BYTES, b"\1": _GUID_BYTES}  # by the first of them
_BYTE_WEIGHTS = 256 ** np.arange(_NUMBER_BYTES)[::-1]  # big-endian
_BINARY_KEY_BYTES = (8, 16)  # Java's Long and a UUID, which may begin with a zero by chance


class SchemaId(NamedTuple):
    """The same number is another schema in another context of the registry, which the topic decides."""

    topic: str
    side: Side
    code: bytes  # as the record has it, with the zero or the one
    doubtful: bool  # it is an id only if the topic's keys have a subject

    def is_well_formed(self) -> bool:
        """Whether it is a whole GUID, or a number that fits Java's int."""
        if len(self.code) != _CODE_BYTES.get(self.code[:1]):
            return False
        return len(self.code) == _GUID_BYTES or int.from_bytes(self.code) < 2**31

    def shown(self) -> str:
        """The number, or the GUID in hexadecimal, for a message."""
        return self.code[1:_GUID_BYTES].hex() if self.code[0] else str(int.from_bytes(self.code))


def framing_of(record: Record, side: Side) -> tuple[SchemaId | None, bytes]:
    """The id of the schema of a record's key or value, if it names one, and the bytes that the schema describes."""
    data = (record.key if side == "key" else record.value) or b""
    header = dict(record.headers).get(f"__{side}_schema_id") if record.headers else None
    if header:
        size = _CODE_BYTES.get(header[:1], len(header))
        # Protobuf's message indexes follow the id, in the header too.
        return SchemaId(record.topic, side, header[:size], False), header[size:] + data
    if len(data) < _NUMBER_BYTES or data[0] != 0:
        return None, data
    doubtful = side == "key" and len(data) in _BINARY_KEY_BYTES
    return SchemaId(record.topic, side, data[:_NUMBER_BYTES], doubtful), data[_NUMBER_BYTES:]


def schema_ids_in(records: Sequence[Record]) -> set[SchemaId]:
    """All ids that these records' keys and values name."""
    if isinstance(records, RecordBatch) and len(records):
        records = _one_of_each_framing(records)
    by_beginning = {_beginning_of(record): record for record in records}
    ids = set()
    for record in by_beginning.values():
        for side in ("key", "value"):
            schema_id, _ = framing_of(record, side)
            if schema_id:
                ids.add(schema_id)
    return ids


def schema_numbers(records: RecordBatch, side: Side) -> Array:
    """The schema's number that each record's key or value begins with, or -1."""
    starts = records.value_starts if side == "value" else records.fields[:, START]
    sizes = records.fields[:, VALUE_SIZE if side == "value" else KEY_SIZE]
    first_bytes = records.data[starts[:, None] + np.arange(_NUMBER_BYTES)].astype(np.int64)
    is_framed = (sizes >= _NUMBER_BYTES) & (first_bytes[:, 0] == 0)
    return np.where(is_framed, first_bytes @ _BYTE_WEIGHTS, -1)


def with_describing_headers(records: RecordBatch) -> Array:
    """For each record, whether one of its headers is needed to read it."""
    all_headers = records.headers.tolist()
    if not any(all_headers):
        return np.zeros(len(records), bool)
    return np.array([any(describes_record(name) for name, _ in headers) for headers in all_headers])


def _beginning_of(record: Record) -> Hashable:
    """All of a record that decides which schemas it names. Records that agree in it need only one look."""
    key = record.key
    key_start = (key[:_NUMBER_BYTES], len(key)) if key and key[0] == 0 else None
    value_start = record.value[:_NUMBER_BYTES] if record.value else None
    headers = tuple(dict(record.headers).items()) if record.headers else ()
    return record.topic, key_start, value_start, headers


def _one_of_each_framing(records: RecordBatch) -> RecordBatch:
    """A few of the records that together name every schema that any does. Most of a batch has one schema."""
    value_numbers = schema_numbers(records, "value")
    key_numbers = schema_numbers(records, "key")
    doubtful = (key_numbers >= 0) & np.isin(records.fields[:, KEY_SIZE], _BINARY_KEY_BYTES)
    key_framings = 2 * key_numbers + doubtful  # one number for each pair of the two
    chosen = with_describing_headers(records)
    for topic in set(records.topics.tolist()):
        places = np.flatnonzero(records.topics == topic)
        for framings in (value_numbers, key_framings):
            _, firsts = np.unique(framings[places], return_index=True)
            chosen[places[firsts]] = True
    return records[chosen]
