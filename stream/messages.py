"""Predictions, choices and dead letters as Kafka records."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ..online.records.answers import Answers, Request
from ..online.records.codecs.codec import Write
from ..online.records.record import MAX_KEY_BYTES, MAX_RECORD_BYTES, describes_record
from ..online.records.record_batch import numbers_of, objects_of
from .kafka.partitioning import key_hashes

TRACE_HEADERS = frozenset({"traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id"})
MAX_HEADER_BYTES = 8 * 1024
_MOST_HEADERS, _KEY_CHARACTERS = 32, 1024
MOST_KEY_BYTES = 6 * _KEY_CHARACTERS  # of `event_key`
_NOTES_BYTES = 512  # a dead letter's headers, but for the reason's text
Headers = list[tuple[str, bytes | None]]


class Outgoing(NamedTuple):
    """Messages as columns. Each goes to its source's partition, so that a key's order is kept."""

    partitions: Any  # a list or an array of them
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: list[Headers]


def predictions(answers: Answers, write: Write) -> Outgoing:
    records, partitions = answers.records, numbers_of(answers.records, "partition")
    if any(headers := objects_of(records, "headers")):
        headers = [[pair for pair in own if not describes_record(pair[0])] for own in headers]
    return Outgoing(partitions, objects_of(records, "key"), [*write(answers.messages())], headers)


def choices(requests: Sequence[Request]) -> Outgoing:
    records = [request.record for request in requests]
    headers = [[pair for pair in record.headers if not describes_record(pair[0])] for record in records]
    values: list[bytes | None] = [msgspec.json.encode(request.answer) for request in requests]
    return Outgoing([record.partition for record in records], [record.key for record in records], values, headers)


def chosen_events(requests: Sequence[Request]) -> Outgoing:
    """Each is keyed by its id, as the server's are."""
    keys: list[Any] = [event_key(own.id) for request in requests for own in request.answer.chosen]
    values: list[bytes | None] = [event for request in requests for event in request.events]
    return Outgoing(key_hashes(keys), keys, values, [[]] * len(keys))


def event_key(name: Any) -> bytes:
    """An event without an id is joined by its key."""
    return str(name)[:_KEY_CHARACTERS].encode(errors="backslashreplace")


def keyed(messages: Outgoing, sources: Iterable[Any]) -> Outgoing:
    """For a compacted topic, which refuses a record without a key. Its source's place is one that no other has."""
    places = (f"{source.topic}/{source.partition}/{source.offset}".encode() for source in sources)
    return messages._replace(keys=[p if key is None else key for key, p in zip(messages.keys, places, strict=True)])


def kept_headers(headers: Iterable[tuple[str, bytes | None]]) -> Headers:
    """Those that reading a record needs, and those of a trace, which its prediction keeps."""
    kept = {
        name: value
        for name, value in headers
        if (name.lower() in TRACE_HEADERS or name.lower().startswith("x-b3-") or describes_record(name))
        and len(name) + len(value or b"") <= MAX_HEADER_BYTES
    }
    return list(kept.items())[:_MOST_HEADERS]


def dead_letters(rejected: Sequence[tuple[Any, str]], largest: int) -> Outgoing:
    """Each keeps its key and bytes, cut to their limits and so that the whole takes at most `largest` bytes."""
    letters, quarter = Outgoing([], [], [], []), (largest - _NOTES_BYTES) // 4
    for record, reason in rejected:
        why = reason[:1000].encode(errors="backslashreplace")[:quarter].decode(errors="ignore").encode()
        key = record.key and record.key[: min(MAX_KEY_BYTES, quarter)]
        traced = sum(len(name.encode()) + len(value or b"") + 6 for name, value in record.headers)
        traces, traced = (record.headers, traced) if traced <= quarter else ([], 0)
        room = largest - _NOTES_BYTES - len(why) - len(key or b"") - traced
        value = record.value and record.value[: min(MAX_RECORD_BYTES, room)]
        notes = {"topic": record.topic, "partition": record.partition, "offset": record.offset}
        if (key, value) != (record.key, record.value):
            notes["truncated-from-bytes"] = len(record.value or b"") + len(record.key or b"") + record.dropped_bytes
        letters.partitions.append(record.partition)
        letters.keys.append(key)
        letters.values.append(value)
        own = ((f"deepgbm-{name}", str(note).encode()) for name, note in notes.items())
        letters.headers.append([("deepgbm-reason", why), *own, *traces])
    return letters
