"""The headers that are kept of a record, and their form in a Kafka batch."""

import io
from collections.abc import Iterable, Sequence

TRACE_NAMES, TRACE_PREFIX = ("traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id"), "x-b3-"
SCHEMA_NAMES, CLOUDEVENT_PREFIX = ("__key_schema_id", "__value_schema_id"), "ce_"
DATA_BASE64 = "data_base64"  # in place of a structured CloudEvent's `data`, if its producer gave that as bytes
MAX_HEADER_BYTES, MOST_HEADERS = 8 * 1024, 32
Headers = Sequence[tuple[str, bytes | None]]


def describes_record(name: str) -> bool:
    """Whether reading the record needs it: a schema's id, or a binary CloudEvent's attribute."""
    return name.startswith(CLOUDEVENT_PREFIX) or name in SCHEMA_NAMES


def kept_headers(headers: Iterable[tuple[str, bytes | None]]) -> Headers:
    """Those that reading a record needs, and those of a trace, which its prediction keeps."""
    kept = {
        name: value
        for name, value in headers
        if (name.lower() in TRACE_NAMES or name.lower().startswith(TRACE_PREFIX) or describes_record(name))
        and len(name) + len(value or b"") <= MAX_HEADER_BYTES
    }
    return list(kept.items())[:MOST_HEADERS]


def packed_traces(headers: Headers) -> bytes:
    """Those that a prediction keeps."""
    return packed([pair for pair in headers if not describes_record(pair[0])])


def packed(headers: Headers) -> bytes:
    """As they end a record: their count, and then each name and value after its size. Empty if there are none."""
    parts = (part for name, value in headers for part in (name.encode(), value))
    sized = (_varint(-1) if part is None else _varint(len(part)) + part for part in parts)
    return _varint(len(headers)) + b"".join(sized) if headers else b""


def unpacked(data: bytes) -> Headers:
    stream = io.BytesIO(data)

    def number(shift: int = 0) -> int:
        byte = stream.read(1)[0]
        bits = (byte & 0x7F) << shift | (number(shift + 7) if byte >= 0x80 else 0)
        return bits if shift else (bits >> 1) ^ -(bits & 1)

    def sized() -> bytes | None:
        return None if (size := number()) < 0 else stream.read(size)

    return [((sized() or b"").decode(), sized()) for _ in range(number())]


def _varint(number: int) -> bytes:
    bits, text = (number << 1) ^ (number >> 63), bytearray()
    while bits >= 0x80:
        text.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*text, bits])
