"""The formats of predictions and dead letters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from ..model.data.schema import Schema
from ..online.codecs.json import MAX_KEY_BYTES, MAX_RECORD_BYTES
from ..online.intake import Answers

TRACE_HEADERS = frozenset({"traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id"})
_MAX_HEADER_BYTES = 8 * 1024
_encode = msgspec.json.Encoder().encode
Headers = list[tuple[str, bytes | None]]


class Outgoing(NamedTuple):
    """Messages as columns. Each goes to its source's partition, so that a key's order is kept."""

    partitions: list[int]
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: list[Headers]


class Source(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int


class Prediction(msgspec.Struct, omit_defaults=True, gc=False):
    id: Any
    prediction: float | str
    model_version: int
    source: Source
    probabilities: dict[str, float] | None = None


def predictions(schema: Schema, answered: Answers, version: int) -> Outgoing:
    records, ids, predicted = answered.records, answered.ids, answered.predictions
    keys = [record.key for record in records]
    ids = [key.decode(errors="backslashreplace") if i is None and key else i for i, key in zip(ids, keys, strict=True)]
    if schema.task == "multiclass":
        answers = [schema.classes[index] for index in predicted.argmax(axis=1).tolist()]
        shares = [dict(zip(schema.classes, row, strict=True)) for row in predicted.tolist()]
    else:
        answers, shares = predicted[:, 0].tolist(), [None] * len(keys)
    sources = [Source(record.topic, record.partition, record.offset) for record in records]
    messages = list(map(Prediction, ids, answers, [version] * len(keys), sources, shares))
    try:
        values: list[bytes | None] = list(map(_encode, messages))
    except UnicodeEncodeError:  # JSON lets an id hold half a surrogate pair, and UTF-8 does not
        values = [_encode(_with_escaped_id(message)) for message in messages]
    headers = [_trace_headers(record.headers) if record.headers else [] for record in records]
    return Outgoing([record.partition for record in records], keys, values, headers)


def _with_escaped_id(message: Prediction) -> Prediction:
    if isinstance(message.id, str):
        message.id = message.id.encode(errors="backslashreplace").decode()
    return message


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
