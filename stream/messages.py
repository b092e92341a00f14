"""Predictions and dead letters as Kafka records."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..online.answers import Answers
from ..online.codecs.codec import Codec
from ..online.records import MAX_KEY_BYTES, MAX_RECORD_BYTES

TRACE_HEADERS = frozenset({"traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id"})
_MAX_HEADER_BYTES = 8 * 1024
Headers = list[tuple[str, bytes | None]]


class Outgoing(NamedTuple):
    """Messages as columns. Each goes to its source's partition, so that a key's order is kept."""

    partitions: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: list[Headers]


def predictions(answers: Answers, codec: type[Codec]) -> Outgoing:
    records, values = answers.records, codec.encode_predictions(answers.messages())
    headers = [_trace_headers(record.headers) if record.headers else [] for record in records]
    return Outgoing([record.partition for record in records], [record.key for record in records], [*values], headers)


def _trace_headers(headers: Headers) -> Headers:
    kept = {
        name: value
        for name, value in headers
        if (name.lower() in TRACE_HEADERS or name.lower().startswith("x-b3-"))
        and len(name) + len(value or b"") <= _MAX_HEADER_BYTES
    }
    return list(kept.items())[:16]


def dead_letters(rejected: Sequence[tuple[Any, str]]) -> Outgoing:
    """Each keeps its key and bytes, cut if they would not fit a broker's default limit."""
    letters = Outgoing([], [], [], [])
    for record, reason in rejected:
        key, value = record.key, record.value
        notes = {"reason": reason[:1000], "topic": record.topic, "partition": record.partition, "offset": record.offset}
        if len(value or b"") > MAX_RECORD_BYTES or len(key or b"") > MAX_KEY_BYTES:
            notes["truncated-from-bytes"] = len(value or b"") + len(key or b"")
        headers = [(f"deepgbm-{name}", str(note).encode(errors="backslashreplace")) for name, note in notes.items()]
        letters.partitions.append(record.partition)
        letters.keys.append(key and key[:MAX_KEY_BYTES])
        letters.values.append(value and value[:MAX_RECORD_BYTES])
        letters.headers.append([*headers, *_trace_headers(record.headers)])
    return letters
