"""Finds each record's codec, by its first bytes or its headers, and the schema that they name."""

import json
import re
import time
from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np

from ....model.arrays import Array
from ..headers import describes_record
from ..record import Record
from ..record_batch import KEY_SIZE, START, VALUE_SIZE, RecordBatch
from ..settings import RegistrySettings
from . import CODECS, codec_named
from .cells import Scanner, compile_now
from .codec import Fields, Outputs, Read, Write
from .logical_types import unwrapped

Side = Literal["key", "value"]
_ID_BYTES = {b"\0": 5, b"\1": 17}  # a zero and a number, or a one and a GUID
_PLAIN_KEYS = re.compile(rb'(?:\n(?![{"])[ -~]*+)*+')
_BINARY_KEY_BYTES = 8, 16  # Java's Long and a UUID, which may begin with a zero by chance
_REMEMBERED_UNKNOWN = 10_000
_UNKNOWN_SECONDS = 60.0
_SECOND_LOOK_SECONDS = 0.5  # a registry's replica may be a moment behind


class SchemaId(NamedTuple):
    """The same number is another schema in another context of the registry, which the topic decides."""

    topic: str
    side: Side
    code: bytes
    doubtful: bool  # it is an id only if the topic's keys have a subject


def _framing(record: Record, side: Side) -> tuple[SchemaId | None, bytes]:
    """The schema's id, if there is one, and the bytes that it describes."""
    data = (record.key if side == "key" else record.value) or b""
    if record.headers and (header := dict(record.headers).get(f"__{side}_schema_id")):
        size = _ID_BYTES.get(header[:1], len(header))
        return SchemaId(record.topic, side, header[:size], False), header[size:] + data
    if len(data) < 5 or data[0]:
        return None, data
    return SchemaId(record.topic, side, data[:5], side == "key" and len(data) in _BINARY_KEY_BYTES), data[5:]


def _beginning(record: Record) -> Hashable:
    key = record.key and not record.key[0] and (record.key[:5], len(record.key))
    return record.topic, record.value and record.value[:5], key, tuple(record.headers and dict(record.headers).items())


def schema_numbers(records: RecordBatch, side: Side) -> Array:
    """The id that each one's bytes begin with, or -1."""
    starts, sizes = (records.value_starts, VALUE_SIZE) if side == "value" else (records.fields[:, START], KEY_SIZE)
    first = records.data[starts[:, None] + np.arange(5)].astype(np.int64)
    return np.where((records.fields[:, sizes] >= 5) & (first[:, 0] == 0), first @ 256 ** np.arange(4, -1, -1), -1)


def with_describing_headers(records: RecordBatch) -> Array:
    if not any(headers := records.headers.tolist()):
        return np.zeros(len(records), bool)
    return np.array([any(describes_record(name) for name, _ in own) for own in headers])


def _samples(records: Sequence[Record]) -> Sequence[Record]:
    """At least one that begins in each way. Most of a batch has one schema."""
    if not (isinstance(records, RecordBatch) and len(records)):
        return records
    keys, wanted = schema_numbers(records, "key"), with_describing_headers(records)
    ways = schema_numbers(records, "value"), keys, (keys >= 0) & np.isin(records.fields[:, KEY_SIZE], _BINARY_KEY_BYTES)
    for topic in set(records.topics.tolist()):
        own = np.flatnonzero(records.topics == topic)
        wanted[own[np.unique(ways[0][own], return_index=True)[1]]] = True
        wanted[own[np.unique(2 * ways[1][own] + ways[2][own], return_index=True)[1]]] = True
    return records[wanted]


class Formats:
    def __init__(self, settings: RegistrySettings | None = None) -> None:
        self._default, *others = CODECS
        self._recognised = [codec for codec in others if not codec.schema_type]
        self._readers: dict[SchemaId, Read] = {}
        self.scanners: dict[SchemaId, Scanner] = {}  # for values
        self._unknown: dict[SchemaId, tuple[float, str]] = {}  # when the registry was asked, and why it is unusable
        self._plain_keys: dict[str, float] = {}  # topics whose keys have no subject, and when the registry said so
        self._writers: dict[tuple[str, str, Outputs], Write] = {}
        self.registry = None
        if settings and settings.schema_registry:
            from .registry import Registry

            self.registry = Registry(settings)

    def unresolved(self, records: Sequence[Record]) -> set[SchemaId]:
        """What `resolve` must be given before these records are read."""
        if not self.registry:
            return set()
        unlike = {_beginning(record): record for record in _samples(records)}
        named = {_framing(record, side)[0] for record in unlike.values() for side in ("key", "value")}
        stale = time.monotonic() - _UNKNOWN_SECONDS
        return {
            own
            for own in named - self._readers.keys()
            if own and any(own.code[1:]) and self._unknown.get(own, (stale,))[0] <= stale
            if not (own.doubtful and self._plain_keys.get(own.topic, stale) > stale)
        }

    def resolve(self, ids: Collection[SchemaId]) -> None:
        """It asks the registry, and raises `RegistryError` if that does not say."""
        if len(self._unknown) > _REMEMBERED_UNKNOWN:
            self._unknown.clear()
        for topic in {own.topic for own in ids if own.doubtful}:
            if self.registry and not self.registry.has_subject(f"{topic}-key"):
                self._plain_keys[topic] = time.monotonic()
                ids = [own for own in ids if not (own.doubtful and own.topic == topic)]
        for pause in (0, _SECOND_LOOK_SECONDS):
            if wanted := [own for own in ids if own not in self._readers]:
                time.sleep(pause)
            for own in wanted:
                try:
                    self._readers[own] = self._reader(own)
                except ValueError as error:
                    if pause:
                        self._unknown[own] = time.monotonic(), str(error)

    def _reader(self, named: SchemaId) -> Read:
        assert self.registry
        if len(named.code) != _ID_BYTES.get(named.code[:1]) or (not named.code[0] and named.code[1] >= 128):
            raise ValueError("no registry has such an id")
        schema = self.registry.schema(named.code[1:], f"{named.topic}-{named.side}")
        for codec in CODECS:
            if codec.schema_type == schema.schema_type:
                read = codec.reader(schema)
                if named.side == "value" and (scanner := codec.scanner(schema)):
                    compile_now(scanner)
                    self.scanners[named] = scanner
                return read
        raise ValueError(f"its type, {schema.schema_type}, is not read")

    def read(self, record: Record, side: Side = "value") -> Fields:
        """Raises `ValueError` with the reason. A record that is a bare value has it under the empty name."""
        named, data = _framing(record, side)
        if named and (reader := self._readers.get(named)):
            return reader(data)
        if named and (self.registry or data[:1] != b"{" or data != record.value):  # JSON with a header needs none
            if not self.registry:
                raise ValueError("it is in a schema registry's framing; give --schema-registry")
            _, why = self._unknown.get(named, (0, "the registry has no such schema"))
            shown = named.code[1:17].hex() if named.code[0] else int.from_bytes(named.code)
            raise ValueError(f"cannot use its schema, id {shown}: {why}")
        return next((codec for codec in self._recognised if codec.recognises(data)), self._default).read(data)

    def ids_in_keys(self, records: Sequence[Record], column: str | None) -> list[Any]:
        """As `id_in_key`, and None for a record without a key."""
        records = RecordBatch.of(records)
        lines = b"\n" + records.keys.lines()
        plain = _PLAIN_KEYS.fullmatch(lines) and lines.count(b"\n") == 1 + len(records)
        if plain and not with_describing_headers(records).any():
            return [text or None for text in lines.decode().split("\n")[1:-1]]
        ids: list[Any] = [key.decode("latin-1") if key else None for key in records.keys]
        odd = [bool(own) and (not (own.isascii() and own.isprintable()) or own[0] in '{"') for own in ids]
        places = np.flatnonzero(
            np.array(odd, bool) | with_describing_headers(records) & (records.fields[:, KEY_SIZE] > 0)
        )
        for place, record in zip(places.tolist(), records[places], strict=True):
            ids[place] = self.id_in_key(record, column)
        return ids

    def id_in_key(self, record: Record, column: str | None) -> Any:
        """A key is the id, or an object that has it under the id's name or as its only field."""
        key = record.key or b""
        with suppress(ValueError):
            if _framing(record, "key")[0] in self._readers or key[:1] == b"{":
                fields = unwrapped(self.read(record, "key"))
                found = fields[column] if column in fields else next(iter(fields.values())) if len(fields) == 1 else []
                if not isinstance(found, list | dict):
                    return found
            elif key[:1] == b'"':
                return json.loads(key)
        with suppress(UnicodeDecodeError):
            if min(key, default=32) >= 32:
                return key.decode()
        # As Java's IntegerSerializer and LongSerializer write a number.
        return int.from_bytes(key, signed=True) if len(key) in (4, 8) else key.decode(errors="backslashreplace")

    def has_writer(self, name: str, topic: str, outputs: Outputs) -> bool:
        return (name, topic, outputs) in self._writers or not codec_named(name).schema_type

    def writer(self, name: str, topic: str, outputs: Outputs) -> Write:
        """The first call may ask the registry."""
        if (key := (name, topic, outputs)) not in self._writers:
            self._writers[key] = codec_named(name).writer(self.registry, f"{topic}-value", outputs)
        return self._writers[key]
