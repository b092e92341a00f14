"""Predictions, choices and dead letters as Kafka records."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ..online.records.answers import Answers, Request
from ..online.records.codecs.codec import Write
from ..online.records.headers import packed
from ..online.records.record import MAX_KEY_BYTES, MAX_RECORD_BYTES
from ..online.records.record_batch import PARTITION, RecordBatch
from .kafka.partitioning import key_hashes

_KEY_CHARACTERS = 1024
MOST_KEY_BYTES = 6 * _KEY_CHARACTERS  # of `event_key`
_NOTES_BYTES = 512  # a dead letter's headers, but for the reason's text


class Outgoing(NamedTuple):
    """Messages as columns. Each goes to its source's partition, so that a key's order is kept."""

    partitions: Any  # a list or an array of them
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[bytes | None] = ()  # packed, if any message has some


def predictions(answers: Answers, write: Write) -> Outgoing:
    records = RecordBatch.of(answers.records)
    return Outgoing(records.fields[:, PARTITION], records.keys, write(answers), records.traces)


def choices(requests: Sequence[Request]) -> Outgoing:
    records = RecordBatch.of([request.record for request in requests])
    values = [msgspec.json.encode(request.answer) for request in requests]
    return Outgoing(records.fields[:, PARTITION], records.keys, values, records.traces)


def chosen_events(requests: Sequence[Request]) -> Outgoing:
    """Each is keyed by its id, as the server's are."""
    keys = [event_key(own.id) for request in requests for own in request.answer.chosen]
    return Outgoing(key_hashes(keys), keys, [event for request in requests for event in request.events])


def event_key(name: Any) -> bytes:
    """An event without an id is joined by its key."""
    return str(name)[:_KEY_CHARACTERS].encode(errors="backslashreplace")


def keyed(messages: Outgoing, sources: Iterable[Any]) -> Outgoing:
    """For a compacted topic, which refuses a record without a key. Its source's place is one that no other has."""
    places = (f"{source.topic}/{source.partition}/{source.offset}".encode() for source in sources)
    return messages._replace(keys=[p if key is None else key for key, p in zip(messages.keys, places, strict=True)])


def dead_letters(rejected: Sequence[tuple[Any, str]], largest: int) -> Outgoing:
    """Each keeps its key and bytes, cut to their limits and so that the whole takes at most `largest` bytes."""
    letters, quarter = [], (largest - _NOTES_BYTES) // 4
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
        own = ((f"deepgbm-{name}", str(note).encode()) for name, note in notes.items())
        letters.append((record.partition, key, value, packed([("deepgbm-reason", why), *own, *traces])))
    return Outgoing(*zip(*letters, strict=True)) if letters else Outgoing([], [], [])
