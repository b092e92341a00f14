"""Which headers are kept of a Kafka record, and their packed form, in which they end a record in a batch.

That form is their count, and then each name and each value after its size, which is -1 for a null. Each number is a
zigzag varint, as in `wire.py`.
"""

import io
from collections.abc import Iterable, Sequence

TRACE_NAMES = ("traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id")
TRACE_PREFIX = "x-b3-"
SCHEMA_NAMES = ("__key_schema_id", "__value_schema_id")
CLOUDEVENT_PREFIX = "ce_"
DATA_BASE64 = "data_base64"  # in place of a structured CloudEvent's `data`, if its producer gave that as bytes
# Together these bound what a record's headers add to its prediction.
MAX_HEADER_BYTES = 8 * 1024  # of a name with its value; a larger header is dropped
MOST_HEADERS = 32  # kept of one record; under 64, since `record_scan.py` writes their count as one byte
Headers = Sequence[tuple[str, bytes | None]]


def describes_record(name: str) -> bool:
    """Whether the header of this name is needed to read its record: a schema's id, or a CloudEvent's attribute."""
    return name.startswith(CLOUDEVENT_PREFIX) or name in SCHEMA_NAMES


def kept_headers(headers: Iterable[tuple[str, bytes | None]]) -> Headers:
    """The headers that reading a record needs, and those of a trace. Of two with one name, the later counts."""
    kept = {}
    for name, value in headers:
        lower_name = name.lower()
        is_needed = lower_name in TRACE_NAMES or lower_name.startswith(TRACE_PREFIX) or describes_record(name)
        if is_needed and len(name) + len(value or b"") <= MAX_HEADER_BYTES:
            kept[name] = value
    return list(kept.items())[:MOST_HEADERS]


def packed_traces(headers: Headers) -> bytes:
    """Of a record's kept headers, those that its prediction carries on, packed."""
    return packed([(name, value) for name, value in headers if not describes_record(name)])


def packed(headers: Headers) -> bytes:
    """The headers in their packed form. It is empty if there are none."""
    if not headers:
        return b""
    parts = [_encoded_number(len(headers))]
    for name, value in headers:
        parts += _with_size(name.encode()), _with_size(value)
    return b"".join(parts)


def unpacked(data: bytes) -> Headers:
    """The headers whose packed form is `data`, which must be sound."""
    stream = io.BytesIO(data)
    headers = []
    for _ in range(_read_number(stream)):
        name = _read_sized(stream) or b""
        value = _read_sized(stream)
        headers.append((name.decode(), value))
    return headers


def _with_size(data: bytes | None) -> bytes:
    return _encoded_number(-1) if data is None else _encoded_number(len(data)) + data


def _encoded_number(number: int) -> bytes:
    """`number` as a zigzag varint."""
    bits = (number << 1) ^ (number >> 63)
    encoded = bytearray()
    while bits >= 0x80:
        encoded.append((bits & 0x7F) | 0x80)
        bits >>= 7
    encoded.append(bits)
    return bytes(encoded)


def _read_sized(stream: io.BytesIO) -> bytes | None:
    size = _read_number(stream)
    return None if size < 0 else stream.read(size)


def _read_number(stream: io.BytesIO) -> int:
    """Read a zigzag varint."""
    bits = 0
    shift = 0
    while True:
        byte = stream.read(1)[0]
        bits |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (bits >> 1) ^ -(bits & 1)
        shift += 7
