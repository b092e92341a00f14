"""Predictions, choices and dead letters as Kafka records. A message's source is the record that it answers.

A choice answers a request, which lists candidates to choose from. A dead letter is a copy of a rejected record, with
the reason. Traces are a record's tracing headers, which its answer carries on.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from ..online.records.answers import Answers, Request
from ..online.records.codecs.codec import Write
from ..online.records.headers import packed
from ..online.records.record import MAX_KEY_BYTES, MAX_RECORD_BYTES
from ..online.records.record_batch import PARTITION, RecordBatch
from .kafka.partitioning import key_hashes

_KEY_CHARACTERS = 1024  # of an id, in its record's key
_REASON_CHARACTERS = 1000  # of a dead letter's reason
_HEADER_FRAMING_BYTES = 6  # allowed for the two lengths in a header
MOST_KEY_BYTES = 6 * _KEY_CHARACTERS  # of `event_key`
_NOTES_BYTES = 512  # a dead letter's headers, but for the reason's text


class Outgoing(NamedTuple):
    """Messages as columns. Each goes to its source's partition, so that a key's order is kept."""

    partitions: Any  # a list or an array of them
    keys: Sequence[bytes | None]
    values: Sequence[bytes | None]
    headers: Sequence[bytes | None] = ()  # packed, if any message has some


def predictions(answers: Answers, write: Write) -> Outgoing:
    """A message for each prediction, encoded by `write`, with its source's partition, key and traces."""
    records = RecordBatch.of(answers.records)
    return Outgoing(records.fields[:, PARTITION], records.keys, write(answers), records.traces)


def choices(requests: Sequence[Request]) -> Outgoing:
    """The answers to requests to choose among candidates."""
    records = RecordBatch.of([request.record for request in requests])
    values = [msgspec.json.encode(request.answer) for request in requests]
    return Outgoing(records.fields[:, PARTITION], records.keys, values, records.traces)


def chosen_events(requests: Sequence[Request]) -> Outgoing:
    """The chosen candidates as events. Each is keyed by its id, as the server's are."""
    keys = [event_key(candidate.id) for request in requests for candidate in request.answer.chosen]
    return Outgoing(key_hashes(keys), keys, [event for request in requests for event in request.events])


def event_key(name: Any) -> bytes:
    """The record key for an event with the id `name`. An event without an id column is joined by its key."""
    return str(name)[:_KEY_CHARACTERS].encode(errors="backslashreplace")


def keyed(messages: Outgoing, sources: Iterable[Any]) -> Outgoing:
    """The messages for a compacted topic, which needs keys. One without gets its source's place, which is unique."""
    keys = []
    for key, source in zip(messages.keys, sources, strict=True):
        if key is None:
            key = f"{source.topic}/{source.partition}/{source.offset}".encode()
        keys.append(key)
    return messages._replace(keys=keys)


def dead_letters(rejected: Sequence[tuple[Any, str]], largest: int) -> Outgoing:
    """A message of at most `largest` bytes for each rejected record and its reason."""
    if not rejected:
        return Outgoing([], [], [])
    letters = [_dead_letter(record, reason, largest) for record, reason in rejected]
    return Outgoing(*zip(*letters, strict=True))


def _dead_letter(record: Any, reason: str, largest: int) -> tuple[int, bytes | None, bytes | None, bytes | None]:
    """The partition, key, value and headers of a copy of `record`, cut to `largest` bytes, with notes on its source.

    The reason, the key and the record's headers may each take a quarter of the room. The value gets what is left.
    """
    quarter = (largest - _NOTES_BYTES) // 4
    why = reason[:_REASON_CHARACTERS].encode(errors="backslashreplace")[:quarter]
    why = why.decode(errors="ignore").encode()  # the cut may have split a character
    key = record.key and record.key[: min(MAX_KEY_BYTES, quarter)]
    traces = record.headers
    trace_bytes = sum(len(name.encode()) + len(value or b"") + _HEADER_FRAMING_BYTES for name, value in traces)
    if trace_bytes > quarter:
        traces = []
        trace_bytes = 0
    room = largest - _NOTES_BYTES - len(why) - len(key or b"") - trace_bytes
    value = record.value and record.value[: min(MAX_RECORD_BYTES, room)]
    notes = {"topic": record.topic, "partition": record.partition, "offset": record.offset}
    if (key, value) != (record.key, record.value):
        notes["truncated-from-bytes"] = len(record.value or b"") + len(record.key or b"") + record.dropped_bytes
    note_headers = [(f"deepgbm-{name}", str(note).encode()) for name, note in notes.items()]
    return record.partition, key, value, packed([("deepgbm-reason", why), *note_headers, *traces])
